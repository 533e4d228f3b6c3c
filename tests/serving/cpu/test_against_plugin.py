"""The backend cpu is held to the logprobs that Intel's own plugin gave."""

import pytest
import torch
from safetensors.torch import load_file

from kiln.serving.cpu.settings import TARGET_VARIABLE
from support.plugin_logprobs import CASES, CHUNK, KEPT_TOKENS, NEW_TOKENS, PROMPTS, RECORDING, make_clipping_bundle
from support.tiny_models import SHAPE

pytestmark = pytest.mark.slow
QUICK = ("llama-gaudi2", "llama-gaudi3", "qwen3_moe-gaudi2", "deepseek_v3-gaudi2")


def errors(serve, bundle, case, target):
    """In prefill and in decode, the distance from the recording, relative to how logprobs vary within a position."""
    recorded, everything = load_file(RECORDING), SHAPE["vocab_size"]
    scoring = [{"prompt": prompt, "max_tokens": 1, "prompt_logprobs": everything} for prompt in PROMPTS]
    following = [
        {"prompt": prompt, "max_tokens": NEW_TOKENS, "logprobs": everything, "trace_decode_token_ids": tokens}
        for prompt, tokens in zip(PROMPTS, recorded[f"{case}.tokens"].tolist(), strict=True)
    ]
    requests = [request | {"detokenize": False, "ignore_eos": True} for request in scoring + following]
    engine = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 1, "enable_prefix_caching": False}
    served, found = serve(bundle, requests, env={TARGET_VARIABLE: target}, enable_trace_replay=True, **engine), []
    for part, field in (("prefill", "prompt_logprobs"), ("decode", "logprobs")):
        own = torch.tensor([[row[token] for token in KEPT_TOKENS] for one in served.rounds[0] for row in one[field]])
        expected = recorded[f"{case}.{part}"].float()
        # Not the worst position, because a near tie in a router sends the odd token to other experts.
        found.append(((own - expected).square().mean(1).sqrt() / expected.std(1)).quantile(0.8).item())
    return found


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.extended) for c in CASES])
def test_it_rounds_where_the_plugin_does(serve, tmp_path, case):
    assert max(errors(serve, make_clipping_bundle(case, tmp_path), case, case.split("-")[1])) < 0.08


def test_the_other_generations_range_does_not_pass(serve, tmp_path):
    assert min(errors(serve, make_clipping_bundle("llama-gaudi2", tmp_path), "llama-gaudi2", "gaudi3")) > 0.16

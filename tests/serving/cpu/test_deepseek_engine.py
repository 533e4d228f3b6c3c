"""DeepSeek inside vLLM, which now decides the batches, the pages and what a cached prefix spares."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.core.bundle.compressed.weights import write_dequantized
from kiln.core.disk.ledger import Ledger
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import make_bundle, random_samples
from support.deepseek_models import COMMON
from support.deepseek_runs import run_network

pytestmark = pytest.mark.slow

VOCABULARY = COMMON["vocab_size"]
LONG, SHORT, OTHER = random_samples((270, 3, 40))
FLOAT32 = {"dtype": "float32", "max_model_len": 320, "max_logprobs": VOCABULARY, "max_num_batched_tokens": 100}


def request(prompt, max_tokens):
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    return {"prompt": prompt, "max_tokens": max_tokens, "logprobs": VOCABULARY, **greedy}


# Prompts in chunks beside decoding. Then two that start from the first one's pages, and go separate ways.
ROUNDS = (
    [request(SHORT, 8), request(LONG, 3), request(OTHER, 5)],
    [request(LONG, 3), request(LONG[:256] + OTHER[:9], 3)],
)


def answers_of(served):
    return [answer for answers in served.rounds for answer in answers]


def texts_of(served):
    return [answer["prompt"] + answer["tokens"][:-1] for answer in answers_of(served)]


def differences(served, logits):
    """At every token generated: the largest difference from the logprobs of one cold pass over the same text."""
    rows = [row for answer in answers_of(served) for row in answer["logprobs"]]
    ours = torch.tensor([[row[token] for token in range(VOCABULARY)] for row in rows])
    cold = [whole[-len(answer["tokens"]) :] for whole, answer in zip(logits, answers_of(served), strict=True)]
    return (ours - torch.cat(cold).log_softmax(-1)).abs().amax(1)


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.extended)])
def test_v4_matches_transformers_in_mixed_batches_and_from_a_cached_prefix(serve, deepseek, tp, pp):
    folder = deepseek.source("v4").folder if tp == 1 else deepseek.bundle("v4", "gaudi3", tp, pp)
    served = serve(folder, *ROUNDS, **FLOAT32, tensor_parallel_size=tp, pipeline_parallel_size=pp)
    assert [answer["cached_tokens"] for answer in served.rounds[1]] == [256, 256]
    expected = [deepseek.reference()(torch.tensor([text]), use_cache=False).logits[0] for text in texts_of(served)]
    assert differences(served, expected).max() < 2e-4


def test_v41_in_two_stages_and_from_a_cached_prefix_equals_one_cold_pass(serve, deepseek):
    served = serve(deepseek.bundle("v41", "gaudi3", 1, 2), *ROUNDS, **FLOAT32, pipeline_parallel_size=2)
    assert [answer["cached_tokens"] for answer in served.rounds[1]] == [256, 256]
    assert differences(served, run_network(deepseek.source("v41").folder, texts_of(served))).max() < 2e-4


def test_v3_is_served_from_its_own_blocks_with_an_fp8_latent_cache(serve, deepseek, tmp_path):
    published = deepseek.v3()
    bundle = make_bundle(published.folder, tmp_path / "bundle", preset="dynamic", kv_cache="fp8")
    (tmp_path / "bf16").mkdir()
    write_dequantized(Checkpoint(published.folder), Ledger(tmp_path / "bf16", ""))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path / "bf16", dtype=torch.float32)
    served = serve(bundle)
    assert 0.02 < served.error_against(reference) < 0.2 and served.replayed

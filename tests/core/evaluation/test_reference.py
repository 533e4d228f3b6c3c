"""transformers' whole model plays the engine."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.quality import Scores
from kiln.core.evaluation.reference import Probe, choose_probes, measure_engine
from kiln.core.evaluation.suite import Answers, Suite
from kiln.core.recipe import Gate
from support.bundles import random_samples
from support.tiny_models import LONG_ROPE, family_cases, save_tiny_model


def decide(folder, limit=256, slip=0.0, **faults):
    """`slip` is added to the last logprob of the first text."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager", **faults)
    probes = []
    for tokens in random_samples((64, 50, 64, 40)):
        logprobs = model(torch.tensor([tokens])).logits[0, :-1].detach().float().log_softmax(-1)
        served = logprobs[range(len(tokens) - 1), tokens[1:]].tolist()
        served[-1] += 0 if probes else slip
        probes += [Probe("prompts", tokens, served), Probe("decoding", tokens, served[-16:])]
    errors = measure_engine(folder, probes, limit)
    return judge(Findings(engine_errors={part: error.ratio for part, error in errors.items()}), Gate())


@pytest.mark.parametrize("family", family_cases())
def test_bf16s_own_rounding_passes(tiny_source, family):
    decision = decide(tiny_source(family))
    assert len(decision.checks) == 2 and decision.verdict == "pass", decision.reasons


@pytest.mark.parametrize(
    ("family", "fault"),
    [("qwen2_moe", {"norm_topk_prob": True}), ("mistral", {"sliding_window": None}), ("llama", {"hidden_act": "gelu"})],
)
def test_other_arithmetic_fails(tiny_source, family, fault):
    decision = decide(tiny_source(family), **fault)
    assert decision.verdict == "fail" and decision.reasons[0].startswith("this engine computes this model wrongly: ")


@pytest.mark.parametrize(
    ("family", "slip", "verdict"), [("gpt_oss", -3.0, "pass"), ("gpt_oss", torch.nan, "fail"), ("llama", -3.0, "fail")]
)
def test_one_token_may_go_to_other_experts(tiny_source, family, slip, verdict):
    assert decide(tiny_source(family), slip=slip).verdict == verdict


def test_longrope_takes_its_long_factors_everywhere_under_a_long_limit_as_vllm_does(tmp_path):
    folder, rope = save_tiny_model(tmp_path, "phi3", **LONG_ROPE), LONG_ROPE["rope_parameters"]
    long = {"rope_parameters": rope | {"short_factor": rope["long_factor"]}}
    assert [decide(folder, limit, **long).verdict for limit in (256, 257)] == ["fail", "pass"]
    assert [decide(folder, limit).verdict for limit in (256, 257)] == ["pass", "fail"]


def test_each_probe_gets_its_own_logprobs(monkeypatch):
    monkeypatch.setattr("kiln.core.evaluation.reference.SAMPLE_TOKENS", 3)
    suite = Suite([[1, 2, 3, 4], [5, 6]], [], [[1, 2], [5]], 2, 1)
    continued = [Continuation("", ["8", "9"], [{"8": -0.8}, {"9": -0.9, "1": -2.0}]), Continuation("text alone")]
    assert choose_probes(suite, Answers(Scores([-2.0, -3.0, -4.0, -6.0], []), None, continued)) == [
        Probe("prompts", [1, 2, 3], [-2.0, -3.0]),
        Probe("prompts", [5, 6], [-6.0]),
        Probe("decoding", [1, 2, 8, 9], [-0.8, -0.9]),
    ]

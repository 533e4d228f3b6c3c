import pytest
import torch

from kiln.core.calibration.convergence import EXPERT_TOKENS, StopRule, has_settled, widen_rare_experts
from kiln.core.calibration.rounds import SETTLING_TOKENS, MeasureSettings, plan_rounds
from kiln.core.calibration.statistics import Statistics
from kiln.core.host.precision import multiplies_in_bf16
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.recipe import Recipe, changed
from support.bundles import measure_samples, random_samples
from support.tiny_models import LLAMA_405B

RULE = StopRule("gaudi3", 0.01)


def after_two_rounds(before, after, counts=None):
    history = {"layer": torch.tensor([before, after], dtype=torch.float32)}
    return Statistics({}, {"experts/tokens": torch.tensor(counts)} if counts else {}, history, [4, 8])


@pytest.mark.parametrize(("before", "after", "settled"), [(111, 114, True), (100, 300, False), (0, 1e-9, False)])
def test_a_scale_moves_only_if_its_range_really_grows(before, after, settled):
    assert has_settled(after_two_rounds([5, before], [5, after]), RULE, 4) == settled


def test_one_round_alone_has_not_settled():
    assert not has_settled(after_two_rounds([5], [5]), RULE, 8)


@pytest.mark.parametrize(("fewest", "settled"), [(EXPERT_TOKENS, True), (EXPERT_TOKENS - 1, False), (3, True)])
def test_an_expert_is_waited_for_unless_it_is_rare(fewest, settled):
    assert has_settled(after_two_rounds([5], [5], [900, 900, fewest]), RULE, 4) == settled


def test_a_rare_expert_gets_the_widest_range():
    statistics = after_two_rounds([5], [5], [900, 3])
    statistics.maxima["experts/inner"] = torch.tensor([[1.0, 8], [2, 0]])
    widen_rare_experts(statistics)
    assert statistics.maxima["experts/inner"].tolist() == [[1, 8], [8, 8]]


@pytest.mark.parametrize(
    ("keys", "stops"),
    [({}, True), ({"data.samples": 512}, False), ({"data.samples": 9, "measure.stop_when_settled": True}, True)],
)
def test_a_count_that_is_given_is_measured_whole(keys, stops):
    assert changed(Recipe(model="m"), keys).stops_when_settled == stops


def test_rounds_go_by_the_tokens_that_differ_and_by_what_a_kill_would_lose(tiny_source):
    def sizes(samples, architecture, stop):
        return [sum(map(len, batches)) for batches in plan_rounds(samples, MeasureSettings(stop=stop), architecture)]

    small, texts = Checkpoint(tiny_source()).architecture, random_samples([1024] * 40)
    assert sizes(texts, small, RULE) == [SETTLING_TOKENS // 1024] * 5
    assert sizes(texts, small, None) == [40]
    assert sizes([texts[0][:768] + text[768:] for text in texts], small, RULE) == [29, 11]
    assert sizes(texts, Architecture(LLAMA_405B), None) == [10] * 4


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("GenuineIntel avx512_bf16 amx_bf16", True),
        ("GenuineIntel avx512_bf16", False),
        ("AuthenticAMD avx512_bf16", True),
        ("AuthenticAMD avx2", False),
    ],
)
def test_bf16_is_taken_where_it_is_faster(tmp_path, cpuinfo, expected):
    (path := tmp_path / "cpuinfo").write_text(cpuinfo)
    assert [multiplies_in_bf16(choice, 4096, path) for choice in ("auto", "bf16", "float32")] == [expected, True, False]


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_ranges_in_bf16_are_near_those_in_float32(tiny_source, family):
    narrow, wide = (measure_samples(Checkpoint(tiny_source(family)), bf16=bf16).maxima for bf16 in (True, False))
    ratios = torch.stack([narrow[key].max() / wide[key].max() for key in wide])
    assert 0 < (ratios - 1).abs().max() < 0.15 and (ratios - 1).abs().median() < 0.01

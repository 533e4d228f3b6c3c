import math

import pytest

from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.tuning.layer import LayerTuner
from kiln.core.quantization.tuning.overrides import Overrides
from kiln.core.quantization.tuning.tuned_ranges import tuned_ranges
from support.edits import editing_tensors


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_ranges_follow_the_factors_that_tuning_applied(make_case, own_source, tmp_path, monkeypatch, family):
    with editing_tensors(source := own_source(family)) as tensors:
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][[3, 17]] = 64
    applied, tune_group = {}, LayerTuner._tune_group

    def watched(self, group, evidence, producer, matrix=None):
        if (factors := tune_group(self, group, evidence, producer, matrix)) is not None:
            block, _, expert = group.node.partition(".w2_list.")
            measured = case.maxima[f"{block}/inner"][int(expert)] if expert else case.maxima[f"{block}/input"]
            applied[group.node, "input"] = float((factors * measured).max())
        return factors

    monkeypatch.setattr(LayerTuner, "_tune_group", watched)
    case, folder = make_case(source), tmp_path / "tuned"
    folder.mkdir()
    report, groups = case.tune(folder), fused_groups(case.checkpoint, case.scheme)
    ranges = tuned_ranges(groups, Overrides(folder), report, case.maxima)
    assert ranges == pytest.approx(applied, rel=0.03) and any("down" in node or "w2" in node for node, _ in ranges)
    assert all(map(math.isnan, tuned_ranges(groups, Overrides(folder), report, {}).values()))

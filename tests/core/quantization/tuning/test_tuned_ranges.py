import math

import pytest

from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.tuning.groups import GroupTuner
from kiln.core.quantization.tuning.overrides import Overrides
from kiln.core.quantization.tuning.tuned_ranges import tuned_ranges
from support.edits import editing_tensors


@pytest.mark.parametrize("family", ["phi3", "qwen3_moe"])
def test_ranges_follow_the_smoothing_that_tuning_applied(make_case, own_source, tmp_path, monkeypatch, family):
    with editing_tensors(source := own_source(family)) as tensors:
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][[3, 17]] = 64
    applied, run = {}, GroupTuner._run

    def watched(self, tasks):
        for name, smoothing in (found := run(self, tasks)).items():
            applied[name, "input"] = float((smoothing * case.channels[name]).max())
        return found

    monkeypatch.setattr(GroupTuner, "_run", watched)
    case, folder = make_case(source), tmp_path / "tuned"
    folder.mkdir()
    report, groups = case.tune(folder), fused_groups(case.checkpoint, case.scheme)
    ranges = tuned_ranges(groups, Overrides(folder), report, case.channels)
    assert ranges == pytest.approx(applied, rel=0.03) and any("down" in name for name, _ in ranges)
    assert all(map(math.isnan, tuned_ranges(groups, Overrides(folder), report, {}).values()))

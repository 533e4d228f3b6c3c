import json
import re

import pytest
import torch

from kiln.core.errors import InputError
from support.edits import all_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages")]

WEIGHT = "model.layers.0.mlp.up_proj.weight"


def contents(outcome):
    return outcome, all_tensors(outcome.bundle), json.loads((outcome.bundle / "config.json").read_text())


@pytest.fixture
def make(prepare):
    """Keywords are the keys of the recipe's `quantization`."""
    return lambda **keys: contents(prepare(**{f"quantization__{key}": value for key, value in keys.items()}))


def test_tuned_has_the_run_time_form_of_intel_with_other_weights(make):
    (_, intel, intel_config), (outcome, tuned, config) = make(), make(preset="tuned")
    assert config == intel_config
    assert {name: (t.dtype, t.shape) for name, t in tuned.items()} == {
        name: (t.dtype, t.shape) for name, t in intel.items()
    }
    assert not torch.equal(tuned[WEIGHT].float(), intel[WEIGHT].float())
    assert list(outcome.stages)[-4:] == ["scales", "tune", "prepare", "verify"]
    again = make(preset="tuned")[0].stages
    assert again["tune"].cached and again["prepare"].cached


def test_dynamic_has_row_scales_and_no_input_scales(make):
    _, tensors, config = make(preset="dynamic")
    assert config["quantization_config"]["config_groups"]["group_0"]["input_activations"]["strategy"] == "token"
    assert tensors[f"{WEIGHT}_scale"].shape == (128, 1)
    assert not any(name.endswith("input_scale") for name in tensors)
    with pytest.raises(InputError, match="preset dynamic needs"):
        make(preset="dynamic", scale_method="maxabs_hw")


def test_a_budget_keeps_whole_groups_in_bf16(make, run_release, mlflow):
    keys = {"quantization__preset": "tuned", "quantization__keep_share": 0.3}
    outcome, tensors, config = contents(run_release(until="prepare", **keys))
    matrices = {name.removesuffix(".weight"): t for name, t in tensors.items() if name.endswith("_proj.weight")}
    kept = {name for name, tensor in matrices.items() if tensor.dtype == torch.bfloat16}
    assert 0 < sum(matrices[name].numel() for name in kept) <= 0.3 * sum(t.numel() for t in matrices.values())
    assert set(config["quantization_config"]["ignore"]) == kept | {"lm_head"}
    for one, other in (("q_proj", "v_proj"), ("v_proj", "k_proj"), ("gate_proj", "up_proj"), ("up_proj", "gate_proj")):
        assert {name.replace(one, other) for name in kept} <= kept
    listed = {file.path for file in mlflow.list_artifacts(outcome.mlflow_run_id, "sensitivity")}
    assert listed >= {"sensitivity/sensitivity.csv", "sensitivity/sensitivity.png", "sensitivity/kept.json"}
    assert make(preset="tuned", keep_share=0.5)[0].stages["sensitivity"].cached


def test_a_limit_of_kl_that_the_budget_cannot_meet_is_refused_with_one_that_it_can(make):
    with pytest.raises(InputError, match="above the limit") as caught:
        make(keep_share=0.2, max_kl=1e-9)
    outcome, _, _ = make(keep_share=0.2, max_kl=float(re.search(r"--max-kl to (\S+),", str(caught.value))[1]))
    assert outcome.stages["sensitivity"].cached

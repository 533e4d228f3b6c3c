"""The 13 methods against INC's own results, and against scales recorded on cards."""

import json

import pytest
import torch

from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.numerics.scale_rules import SCALE_FLOOR
from kiln.core.numerics.tensor_scales import row_scales
from support.shared import GOLDEN, needs_golden

pytestmark = needs_golden


def floored(expected):
    return [max(scale, SCALE_FLOOR) for scale in torch.tensor(expected, dtype=torch.float64).flatten().tolist()]


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize("name", SCALE_METHODS)
def test_method_equals_inc(name, target):
    golden = json.loads((GOLDEN / "scales" / f"{target}.json").read_text())
    method, device, expected = SCALE_METHODS[name], DEVICES[target], golden["methods"][name]["device"]

    if method.dynamic:
        tokens = torch.tensor(golden["tokens"]).bfloat16()
        # At run time INC scales a token as it does a weight's row, with the same back-off.
        assert row_scales(tokens, device).flatten().tolist() == floored(expected["token_scales"])
    else:
        scales = [method.activation_scale(maxabs, device) for maxabs in golden["maxabs"]]
        assert scales == floored(expected["activation_scale"])
    if "weight_scale" in expected:
        scales = [
            method.weight_scale(torch.tensor([[maxabs]]).bfloat16(), device).item() for maxabs in golden["maxabs"]
        ]
        assert scales == floored(expected["weight_scale"])
    for case, matrix in golden["matrices"].items():
        scales = method.weight_scale(torch.tensor(matrix).bfloat16(), device)
        assert scales.flatten().tolist() == floored(expected["matrix_scale"][case]), case


def test_maxabs_hw_equals_the_cards():
    rows = json.loads((GOLDEN / "real" / "recorded_scales.json").read_text())["rows"]
    method = SCALE_METHODS["maxabs_hw"]
    rules = {"activation": method.activation_scale, "weight": method.weight_scale_from_maxabs}
    assert [rules[tensor](maxabs, DEVICES[target]) for target, tensor, maxabs, _ in rows] == [row[3] for row in rows]

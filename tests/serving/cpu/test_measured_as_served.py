"""Kiln's own pass computes what vLLM serves from a folder, where transformers would read its config otherwise."""

from types import SimpleNamespace

import pytest
import torch

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.checkpoint.source import locate_model
from kiln.core.models.importing import import_model
from support.edits import editing_json
from support.tiny_models import LONG_ROPE, WINDOWED, save_tiny_model

pytestmark = pytest.mark.slow
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LONG_FROM_128 = {
    "original_max_position_embeddings": 128,
    "rope_parameters": LONG_ROPE["rope_parameters"] | {"original_max_position_embeddings": 128},
}
BIASED = {"attention_bias": True}
# The family, the config that it is made with, the keys that are then set, and the end of the tensors that are dropped.
CASES = {
    "a window in Llama": ("llama", {}, {"sliding_window": 16}, None),
    "full and sliding layers in turn": ("mistral", {}, WINDOWED, None),
    "YaRN": ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 256}, {}, None),
    "LongRoPE's long factors": ("llama", LONG_FROM_128, {}, None),
    "LongRoPE's short factors": ("llama", LONG_ROPE, {}, None),
    "bias": ("llama", BIASED, {"attention_bias": False, "bias": True}, None),
    "qkv_bias": ("llama", BIASED, {"attention_bias": False, "qkv_bias": True}, "o_proj.bias"),
}


def own_pass(checkpoint):
    model = LayerwiseModel(checkpoint, torch.device("cpu"))

    def run(text):
        batch, hidden = model.embed(text.tolist())
        for index in range(len(checkpoint.architecture.layers)):
            hidden = model.run_layer(model.load_layer(index), index, batch, hidden)
        return SimpleNamespace(
            logits=model.final_norm(hidden) @ checkpoint.tensors.read(checkpoint.head_weight).float().T
        )

    return run


@pytest.mark.parametrize("case", CASES)
def test_it_differs_by_bf16_rounding_alone(case, serve, models, tmp_path):
    family, made_with, keys, dropped = CASES[case]
    folder = save_tiny_model(tmp_path / "model", family, **made_with)
    models.edit(folder, lambda name, one: torch.randn_like(one) if name.endswith("bias") else one)
    models.edit(folder, lambda name, one: None if dropped and name.endswith(dropped) else one)
    with editing_json(folder / "config.json") as config:
        config |= keys
    model, _ = import_model(locate_model(str(folder)), tmp_path / "cache")
    assert serve(folder).error_against(own_pass(model.served_at(256).checkpoint)) < 0.02

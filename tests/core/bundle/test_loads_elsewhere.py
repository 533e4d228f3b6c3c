"""A bundle in other people's loaders: transformers, Gaudi's compressed-tensors, and vllm-gaudi's load step."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.core.numerics.devices import DEVICES
from kiln.core.quantization.transformers_support import granite_experts
from kiln.serving.deployments import describe_model
from kiln.serving.launch import build_launch
from support.bundles import make_bundle, random_samples
from support.edits import all_tensors, editing_tensors
from support.tiny_models import FAMILIES

FP8 = torch.float8_e4m3fn
GAUDI_PINS = Path(sys.prefix) / "gaudi-pins"  # `make test` installs them
PARSE = """
import json, sys
import compressed_tensors
from compressed_tensors.quantization import QuantizationConfig
assert compressed_tensors.__version__ == "0.17.0"
for path in sys.argv[1:]:
    config = json.load(open(path))["quantization_config"]
    inputs = QuantizationConfig.model_validate(config).config_groups["group_0"].input_activations
    print(getattr(inputs.strategy, "value", inputs.strategy))
"""


@pytest.mark.parametrize(
    ("family", "wishes"),
    [(family, {}) for family in FAMILIES]
    + [(family, {"scale_method": "maxabs_pcs_pow2"}) for family in ("llama", "qwen3_moe")]
    + [("llama", {"block_names": ("layers.0.mlp.gate_up",)}), ("granitemoe", {"block_names": ("layers.0.*experts",)})],
)
def test_transformers_loads_it_and_follows_the_original(tiny_source, tmp_path, family, wishes):
    bundle, tokens = (
        make_bundle(tiny_source(family), tmp_path / "bundle", **wishes),
        torch.tensor(random_samples((40,))),
    )
    with granite_experts():
        model, loading = AutoModelForCausalLM.from_pretrained(bundle, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    with torch.no_grad():
        ours, original = (
            m(tokens).logits.float() for m in (model, AutoModelForCausalLM.from_pretrained(tiny_source(family)))
        )
    assert 0 < (ours - original).norm() / original.norm() < 0.25


@pytest.mark.skipif(not GAUDI_PINS.is_dir(), reason="compressed-tensors 0.17.0 is installed by `make test`")
def test_the_config_parses_with_the_compressed_tensors_that_gaudi_pins(tiny_source, tmp_path):
    static = make_bundle(tiny_source("qwen2_moe"), tmp_path / "static")
    dynamic = make_bundle(tiny_source(), tmp_path / "dynamic", "gaudi3", scale_method="maxabs_pcs_pow2")
    command = [sys.executable, "-P", "-c", PARSE, static / "config.json", dynamic / "config.json"]
    parsed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(GAUDI_PINS)}, capture_output=True, text=True)
    assert parsed.stdout.split() == ["tensor", "token"], parsed.stderr


def load_as_vllm_gaudi(tensors, target, env):
    """What the plugin does to a compressed-tensors checkpoint, by generation and environment."""
    adjusting = (env.get("VLLM_SCALE_ADJUSTMENT") or "true") == "true"
    halves = target == "gaudi2" and adjusting
    cache_factor = 448 / 240 if halves else 240 / 448 if target == "gaudi3" and not adjusting else 1
    loaded = {}
    for name, tensor in tensors.items():
        if tensor.dtype == FP8:
            tensor = (tensor.float() / 2).to(FP8) if halves else tensor
        elif name.endswith(("weight_scale", "input_scale")):
            tensor = tensor * (2 if halves else 1)
            if env.get("HPU_ALIGNED_SCALE"):
                tensor = (tensor * 448 / 240).log2().div(4).ceil().mul(4).exp2()
        elif name.endswith("_scale"):
            tensor = tensor * cache_factor
        loaded[name] = tensor.float()
    return loaded


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize("inherited", [{}, {"VLLM_SCALE_ADJUSTMENT": "false"}, {"HPU_ALIGNED_SCALE": "true"}])
def test_loading_on_a_gaudi_changes_nothing(own_source, tmp_path, target, inherited):
    source, device = own_source("qwen2_moe"), DEVICES[target]
    with editing_tensors(source) as tensors:
        tensors["model.layers.1.self_attn.k_proj.weight"][0, 0] = 5000  # beyond every aligned scale of Gaudi 2
    bundle = make_bundle(source, tmp_path / "bundle", target)
    stored = all_tensors(bundle)
    launch = build_launch(describe_model(bundle, "model", None, [], check_files=True), "hpu", 8000)

    loaded = load_as_vllm_gaudi(stored, target, inherited | launch.env)
    assert all(torch.equal(loaded[name], tensor.float()) for name, tensor in stored.items())
    assert max(loaded[name].abs().max() for name in stored if stored[name].dtype == FP8) <= device.fp8_max
    assert {float(loaded[name]) for name in stored if name.endswith("_scale")} <= set(device.aligned_scales)

    wrong = {"VLLM_SCALE_ADJUSTMENT": "true" if target == "gaudi2" else "false"}
    assert any(
        not torch.equal(tensor, loaded[name]) for name, tensor in load_as_vllm_gaudi(stored, target, wrong).items()
    )

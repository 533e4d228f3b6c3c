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
from kiln.serving.describe import describe_model
from kiln.serving.launch import build_launch
from support.bundles import FOUR_BITS, make_bundle, mixed, random_samples
from support.edits import all_tensors, editing_tensors
from support.tiny_models import family_cases

FP8 = torch.float8_e4m3fn
GAUDI_PINS = Path(sys.prefix) / "gaudi-pins"  # `make test` installs them
VLLM_GAUDI = os.environ.get("KILN_TEST_VLLM_GAUDI")
LOAD_STEP = Path(__file__).parents[2] / "support" / "vllm_gaudi_load.py"
PARSE = """
import json, sys
import compressed_tensors
from compressed_tensors.quantization import QuantizationConfig
assert compressed_tensors.__version__ == "0.17.0"
for path in sys.argv[1:]:
    config = json.load(open(path))["quantization_config"]
    for group in QuantizationConfig.model_validate(config).config_groups.values():
        rounded = group.input_activations or group.weights
        print(getattr(rounded.strategy, "value", rounded.strategy))
"""


@pytest.mark.parametrize(
    ("family", "settings"),
    family_cases({})
    + [(family, {"scale_method": "maxabs_pcs_pow2"}) for family in ("llama", "qwen3_moe")]
    + [("llama", {"block_names": ("layers.0.mlp.gate_up",)}), ("granitemoe", {"block_names": ("layers.0.*experts",)})],
)
def test_transformers_loads_it_and_follows_the_original(tiny_source, tmp_path, family, settings):
    bundle, tokens = (
        make_bundle(tiny_source(family), tmp_path / "bundle", **settings),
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
    command.append(make_bundle(tiny_source(), tmp_path / "mix", edit=mixed, **FOUR_BITS) / "config.json")
    parsed = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(GAUDI_PINS)}, capture_output=True, text=True)
    assert (found := parsed.stdout.split())[:2] == ["tensor", "token"] and set(found[2:]) == {"group", "tensor"}, (
        parsed.stderr
    )


@pytest.fixture(params=DEVICES)
def for_a_gaudi(request, own_source, tmp_path):
    """The target, a bundle's FP8 weights and scales, and the variables that its server gets."""
    source = own_source("granitemoe")
    with editing_tensors(source) as tensors:
        tensors["model.layers.1.self_attn.k_proj.weight"][0, 0] = 5000  # beyond every aligned scale of Gaudi 2
    bundle = make_bundle(source, tmp_path / "bundle", request.param, kv_cache="fp8")
    stored = {name: t for name, t in all_tensors(bundle).items() if t.dtype == FP8 or name.endswith("_scale")}
    launch = build_launch(describe_model(bundle, "model", None, [], check_files=True), "hpu", 8000)
    return request.param, stored, launch.env


def test_a_bundle_fits_its_gaudi_as_stored_and_the_plugin_is_told_so(for_a_gaudi):
    target, stored, env = for_a_gaudi
    assert max(t.float().abs().max() for t in stored.values() if t.dtype == FP8) <= DEVICES[target].fp8_max
    assert {float(t) for t in stored.values() if t.dtype != FP8} <= set(DEVICES[target].aligned_scales)
    assert env["VLLM_SCALE_ADJUSTMENT"] == {"gaudi2": "false", "gaudi3": None}[target]  # None unsets it
    assert env["HPU_ALIGNED_SCALE"] is None


@pytest.mark.extended
@pytest.mark.skipif(not VLLM_GAUDI, reason="KILN_TEST_VLLM_GAUDI names no checkout of vllm-gaudi 0.26.0")
def test_vllm_gaudis_own_load_step_changes_nothing(for_a_gaudi, tmp_path):
    target, stored, env = for_a_gaudi
    torch.save(stored, tmp_path / "stored.pt")

    def changed_under(variables):
        variables = {name: value for name, value in (os.environ | variables).items() if value is not None}
        files = tmp_path / "stored.pt", tmp_path / "loaded.pt"
        subprocess.run([sys.executable, "-P", LOAD_STEP, VLLM_GAUDI, target, *files], env=variables, check=True)
        loaded = torch.load(files[1])
        return [name for name, tensor in stored.items() if not torch.equal(loaded[name], tensor.float())]

    inherited = {"VLLM_SCALE_ADJUSTMENT": "true" if target == "gaudi2" else "false", "HPU_ALIGNED_SCALE": "true"}
    assert changed_under(inherited | env) == []
    assert changed_under(inherited)  # so Kiln's variables are what keeps it whole

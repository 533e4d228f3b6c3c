"""What stock vLLM would load only in part, it refuses. Kiln's plugin loads all of it."""

import subprocess
import sys

import pytest

from kiln.core.bundle.manifest import read_manifest

pytestmark = pytest.mark.slow
CACHE_METHOD = """
import json, sys
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors as stock
for bundle in sys.argv[1:]:
    config = json.load(open(f"{bundle}/config.json"))["quantization_config"]
    stock.CompressedTensorsKVCacheMethod(stock.CompressedTensorsConfig.from_config(config))
    print("accepted", flush=True)
"""


def test_vllms_own_granite_refuses_experts_that_it_would_skip(serve, models):
    stock = {"GraniteMoeForCausalLM": "vllm.model_executor.models.granitemoe:GraniteMoeForCausalLM"}
    with pytest.raises(RuntimeError, match=r"no module or parameter named '\S*these_experts_load_only_in"):
        serve(models.bundle("granitemoe"), model_class_overrides=stock)
    assert "vllm" not in read_manifest(models.bundle("granitemoe")).loaded_by


@pytest.mark.extended
def test_vllms_own_cache_method_refuses_latent_scales_that_it_would_drop(models):
    bundles = [models.bundle(family) for family in ("llama", "deepseek_v3")]
    ended = subprocess.run([sys.executable, "-P", "-c", CACHE_METHOD, *bundles], capture_output=True, text=True)
    assert ended.stdout.count("accepted") == 1 and "found symmetric: None" in ended.stderr
    assert "vllm" not in read_manifest(bundles[1]).loaded_by


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_a_bundles_fp8_cache_is_used_unless_bf16_is_named(serve, models, family):
    own, bf16 = (serve(models.bundle(family), kv_cache_dtype=name).logprobs() for name in ("auto", "bfloat16"))
    assert own[:5].equal(bf16[:5]) == (family == "llama")  # only latent attention rounds a prompt's own tokens
    assert not own[5].equal(bf16[5])

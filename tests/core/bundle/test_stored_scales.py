import pytest
import torch

from kiln.core.bundle.compressed.stored_scales import read_stored_scales
from kiln.core.bundle.manifest import read_manifest
from support.bundles import make_bundle
from support.edits import all_tensors


@pytest.mark.parametrize("family", ["phi3", "qwen2_moe", "granitemoe", "published blocks"])
def test_every_scale_of_a_bundle_is_read_with_its_weights_range(tiny_source, deepseek, tmp_path, family):
    is_published = family == "published blocks"
    source = deepseek.v3().folder if is_published else tiny_source(family)
    bundle = make_bundle(source, tmp_path / "bundle", preset="dynamic" if is_published else "intel", kv_cache="fp8")
    scales, tensors = read_stored_scales(bundle, read_manifest(bundle), {}), all_tensors(bundle)
    # The published model has a third layer for speculation, which is only copied.
    held = {name: tensor for name, tensor in tensors.items() if name.endswith("_scale") and "layers.2." not in name}
    torch.testing.assert_close(scales.tensors, held, rtol=0, atol=0)

    module = "model.layers.1.self_attn.o_proj"
    weight, scale = tensors[f"{module}.weight"].float(), held[f"{module}.weight_scale"]
    if is_published:
        scale = torch.kron(scale, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
    row = [row for row in scales.rows if row.module.endswith(".o_proj") and row.quantity == "weight"][1]
    assert row.maxabs == float((weight * scale).abs().max())

"""Bundles with 4-bit weights, alone and mixed with FP8 and BF16."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from kiln.core.bundle.compressed.rank_files import read_rank_files
from kiln.core.bundle.kinds import kind_for, kind_of
from kiln.core.bundle.manifest import read_manifest
from kiln.core.bundle.shares import count_shares
from kiln.core.bundle.verify import find_problems
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.errors import InputError
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.rank_shares import Layout
from kiln.core.planning.model import plan_model
from kiln.core.progress import no_progress
from kiln.core.quantization.formats.int4 import Int4
from kiln.core.quantization.transformers_support import granite_experts
from kiln.core.recipe import Quantization, Serving
from kiln.serving.describe import describe_model
from kiln.tasks.locating import locate
from support.bundles import FOUR_BITS, make_bundle, mixed, random_samples
from support.edits import all_tensors, editing_tensors
from support.simulation import last_hidden

DOWN = "model.layers.0.mlp.down_proj"


@given(seed=st.integers(0, 1000), size=st.sampled_from([1e-3, 1.0, 300.0]), group=st.sampled_from([8, 32]))
def test_the_scales_lose_less_than_the_plain_rule_and_fit_bf16(seed, size, group):
    weight, form = size * torch.randn(48, 64, generator=torch.Generator().manual_seed(seed)), Int4(group)
    weight[0] = 0
    scale, _ = form.scales(["any"], weight, {})
    plain = weight.unflatten(1, (-1, group)).abs().amax(-1).clamp_min(1e-9) / 7.5
    assert torch.equal(scale, scale.bfloat16().float()) and scale.all() and not form.nearest(weight, scale)[0].any()
    assert (form.nearest(weight, scale) - weight).norm() < (form.nearest(weight, plain) - weight).norm()


@pytest.mark.parametrize(
    ("family", "edit"), [("llama", None), ("llama", mixed), ("phi3", mixed), ("qwen3_moe", None), ("granitemoe", None)]
)
def test_transformers_reads_the_weights_that_kiln_does(tiny_source, tmp_path, family, edit):
    bundle = make_bundle(tiny_source(family), tmp_path / "bundle", edit=edit, **FOUR_BITS)
    assert not find_problems(bundle) and not (bundle / "inc").exists()
    assert not [name for name in all_tensors(bundle) if "g_idx" in name or "zero_point" in name]
    shares, tokens = count_shares(bundle), random_samples((40,))
    assert 0 < shares.int4 <= 1 and bool(shares.fp8) == bool(edit)
    with granite_experts():
        model, loading = AutoModelForCausalLM.from_pretrained(bundle, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    ours, original = (LayerwiseModel(Checkpoint(one), torch.device("cpu")) for one in (bundle, tiny_source(family)))
    with torch.no_grad():
        theirs = model(torch.tensor(tokens)).logits[0].float()
        ours, original = (one.logits(last_hidden(one, tokens)) for one in (ours, original))
    gap, loss = ((ours - other).norm(dim=1).median() for other in (theirs, original))
    assert gap < (0.8 if edit else 0.25) * loss  # transformers computes in BF16, and rounds the inputs of FP8


@pytest.mark.parametrize(("tp", "group", "sizes"), [(1, 48, "64, 32, 16, 8"), (2, 64, "32, 16, 8")])
def test_a_group_that_does_not_divide_a_rank_is_refused_with_those_that_do(tiny_source, tp, group, sizes):
    config, architecture = Quantization(preset="w4a16", group_size=group), Checkpoint(tiny_source()).architecture
    kind = kind_for(architecture, config)
    with pytest.raises(InputError, match=f"--group-size do: {sizes}"):
        kind.check_loads(kind.scheme(config, "gaudi2", architecture), architecture, Serving(tp=tp))


def test_nor_is_it_served_on_ranks_that_would_cut_its_groups(tiny_source, tmp_path):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", preset="w4a16", group_size=64)
    with pytest.raises(InputError, match="Use fewer ranks"):
        describe_model(bundle, "model", 2, [], check_files=False)


@pytest.mark.parametrize(
    ("weights", "whole", "is_read"),
    [
        *(({"actorder": order}, {}, True) for order in (None, False, "weight", "static", "STATIC")),
        *(({"actorder": order}, {}, False) for order in (True, "group", "GROUP", "dynamic")),
        ({"symmetric": False}, {}, False),
        ({}, {"format": "int-quantized"}, False),
        ({}, {"format": "marlin-24"}, False),
        ({}, {"transform_config": {"config_groups": {}}}, False),
    ],
)
def test_four_bits_from_elsewhere_are_read_only_where_they_mean_the_same(
    tiny_source, tmp_path, weights, whole, is_read
):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", **FOUR_BITS)
    before, config = Checkpoint(bundle).tensors.read(f"{DOWN}.weight"), json.loads((bundle / "config.json").read_text())
    config["quantization_config"] |= whole
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= weights
    (bundle / "config.json").write_text(json.dumps(config))
    if is_read:
        assert torch.equal(Checkpoint(bundle).tensors.read(f"{DOWN}.weight"), before)
    else:
        with pytest.raises(InputError, match="without g_idx"):
            Checkpoint(bundle)


def test_it_is_no_source_for_another_bundle(tiny_source, tmp_path):
    (bundle := make_bundle(tiny_source(), tmp_path / "bundle", **FOUR_BITS)).joinpath("manifest.json").unlink()
    with pytest.raises(InputError, match="already quantized"):
        plan_model(locate(str(bundle), None))


@pytest.mark.parametrize(
    ("leaf", "change", "complaint"),
    [
        ("weight_scale", lambda scale: scale * torch.nan, "holds 0, NaN"),
        ("weight_scale", lambda scale: scale[:, :1].clone(), "a scale for each group of 16"),
        ("weight_shape", lambda shape: shape + 1, "is not what"),
        ("weight_packed", None, "weight_packed is missing"),
    ],
)
def test_verify_finds_what_would_load_wrongly(tiny_source, tmp_path, leaf, change, complaint):
    manifest = read_manifest(bundle := make_bundle(tiny_source(), tmp_path / "bundle", **FOUR_BITS))
    with editing_tensors(bundle) as tensors:
        tensor = tensors.pop(f"{DOWN}.{leaf}")
        tensors |= {f"{DOWN}.{leaf}": change(tensor)} if change else {}
    (problem,) = kind_of(manifest).find_problems(bundle, manifest, no_progress)
    assert complaint in problem


def test_each_rank_gets_its_words_and_its_groups(tiny_source, tmp_path):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", tp=2, rank_files=True, **FOUR_BITS)
    whole, own = all_tensors(bundle), dict(read_rank_files(bundle, Layout(2), 0, 1))
    shares = json.loads((bundle / "ranks" / "pp0-tp1" / "shares.json").read_text())["shares"]
    for name in (f"{DOWN}.weight_packed", f"{DOWN}.weight_scale"):
        width = whole[name].shape[1]
        assert shares[name]["runs"] == [[width // 2, width]]
        assert torch.equal(own[name][:, width // 2 :], whole[name][:, width // 2 :])

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.drift.fit import Tally, measure_fit
from kiln.core.drift.judgement import judge_drift
from kiln.core.recipe import Schedule
from kiln.kernels.fp8 import to_fp8
from support.bundles import make_bundle, random_samples
from support.edits import editing_tensors
from support.resident_layers import resident_layers

DOWN = "model.layers.1.mlp.down_proj"


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1), st.integers(-8, 4))
def test_the_counts_are_those_of_the_real_rounding(values, exponent):
    values, scale, tally = torch.tensor(values), 2.0**exponent, Tally(0)
    tally.count(values, scale, 240)
    assert tally.underflowed == ((to_fp8(values, scale, 240.0).float() == 0) & (values != 0)).sum()
    assert (tally.clipped > 0) == (tally.headroom < 1)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_bundle_fits_its_own_calibration_with_the_headroom_it_was_given(tiny_source, tmp_path, family):
    fit = measure_fit(
        make_bundle(tiny_source(family), tmp_path / "bundle", scale_method="maxabs_arbitrary"), random_samples()
    )
    assert len(fit.modules) == 2 * 7 and all(3 < tally.headroom < 5.5 for tally in fit.modules.values())
    assert [sum(counts) for counts in fit.expert_tokens.values()] == (
        [2 * fit.tokens] * 2 if family == "granitemoe" else []
    )
    assert judge_drift(fit, fit, Schedule()).reasons == []


@pytest.mark.parametrize("family", ["llama", "granitemoe", "deepseek_v3"])
def test_a_real_card_counts_what_the_cpu_does(real_card, tiny_source, tmp_path, family):
    bundle = make_bundle(tiny_source(family), tmp_path / "bundle")
    on_card, on_cpu = (measure_fit(bundle, random_samples(), device) for device in (real_card, "cpu"))
    headroom = [{name: tally.headroom for name, tally in fit.modules.items()} for fit in (on_card, on_cpu)]
    assert headroom[0] == pytest.approx(headroom[1], rel=0.1)
    assert judge_drift(on_card, on_cpu, Schedule()).reasons == []


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "deepseek_v3"])
def test_a_layer_is_freed_before_the_next_is_loaded(tiny_source, tmp_path, family):
    bundle = make_bundle(tiny_source(family), tmp_path / "bundle")
    with resident_layers() as held:
        measure_fit(bundle, random_samples())
    assert held == [0, 0]


def test_latent_attention_is_counted_where_it_is_rounded(tiny_source, tmp_path):
    bundle = make_bundle(tiny_source("deepseek_v3"), tmp_path / "bundle", scale_method="maxabs_arbitrary")
    modules = measure_fit(bundle, random_samples()).modules
    assert "model.layers.0.self_attn.v" not in modules
    assert 3.5 < modules["model.layers.0.self_attn.k"].headroom < 4.5  # scales leave four times the room


@pytest.mark.parametrize(("factor", "words"), [(2**-6, "newly clip"), (2**12, "newly round to zero")])
def test_values_that_leave_a_scales_range_are_named(tiny_source, tmp_path, factor, words):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", "gaudi3")
    before = measure_fit(bundle, random_samples())
    with editing_tensors(bundle) as tensors:
        tensors[f"{DOWN}.input_scale"] *= factor
    after = measure_fit(bundle, random_samples())
    assert f"at {DOWN} {words}" in judge_drift(after, before, Schedule()).reasons[0]
    assert bool(judge_drift(after, None, Schedule()).reasons) == (words == "newly clip")
    assert judge_drift(after, after, Schedule()).reasons == []  # no new calibration would mend it


def test_text_that_uses_other_channels_is_drift_for_tuned_weights_alone(tiny_source, tmp_path):
    bundle, generator = make_bundle(tiny_source(), tmp_path / "bundle"), torch.Generator().manual_seed(0)
    first, like, shifted = (
        measure_fit(bundle, torch.randint(low, low + 4, (64, 64), generator=generator).tolist()) for low in (10, 10, 90)
    )
    limits = Schedule(max_range_growth=9)
    assert judge_drift(like, first, limits).reasons == judge_drift(shifted, first, limits, is_tuned=False).reasons == []
    assert "moved to other channels" in judge_drift(shifted, first, limits).reasons[0]

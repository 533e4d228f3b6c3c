import pytest
import torch

from kiln.core.calibration.attention import PACKING, Packing, packed_attention
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Subject, Text
from kiln.kernels.attention import AttentionSettings, Rounding, reference_decode
from support.bundles import make_bundle, random_samples
from support.edits import editing_tensors
from support.resident_layers import resident_layers
from support.simulation import bundle_arithmetic, last_hidden, token_divergences

SYSTEM, *ENDS = random_samples((50, 90, 40, 70))
SAMPLES = [SYSTEM + ENDS[0], ENDS[2], SYSTEM + ENDS[1]]
TEXTS = [Text(tuple(sample), 1) for sample in SAMPLES]


def simulator_for(source, cache, progress=lambda *_: None, **how):
    original = Simulated("original", source, "original")
    return Simulator(cache, Checkpoint(source).architecture, original, Subject(source, False, **how), progress)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {}), ("gemma2", {"scale_method": "maxabs_pcs_pow2"}), ("qwen2_moe", {}), ("deepseek_v3", {})],
)
def test_the_kl_is_that_of_the_originals_weights_rounded_by_other_code(tiny_source, tmp_path, family, keys):
    source = tiny_source(family)
    bundle, model = (
        make_bundle(source, tmp_path / "bundle", **keys),
        LayerwiseModel(Checkpoint(source), torch.device("cpu")),
    )
    rounded = last_hidden(model, SAMPLES, bundle_arithmetic(model.checkpoint, bundle))
    by_text = token_divergences(model, last_hidden(model, SAMPLES), [rounded])[0].split([*map(len, SAMPLES)])
    expected = torch.cat([one[:-1] for one in by_text])
    with resident_layers() as held:
        _, scores = simulator_for(source, tmp_path).scores(Simulated("candidate", bundle, "bundle"), TEXTS)
    assert held == [0] * 4
    found = torch.tensor(scores.kl)
    assert (found / expected - 1).abs().median() < 0.01  # one flipped rounding changes the tokens after it
    assert float(found.mean()) == pytest.approx(float(expected.mean()), rel=0.1)


@pytest.fixture
def candidate(tiny_source, tmp_path):
    return Simulated("candidate", make_bundle(tiny_source(), tmp_path / "bundle", kv_cache="fp8"), "bundle", True)


def test_only_decoding_meets_the_caches_scales(tiny_source, tmp_path, candidate):
    def kls(cache):
        simulator = simulator_for(tiny_source(), tmp_path / cache)
        return [sum(simulator.scores(candidate, TEXTS, decodes=decodes)[1].kl) for decodes in (False, True)]

    sound = kls("sound")
    with editing_tensors(candidate.folder) as tensors:
        tensors["model.layers.0.self_attn.v_scale"] /= 4096
    broken = kls("broken")
    assert broken[0] == sound[0] < sound[1] < broken[1] / 5


def test_it_resumes_by_layer_and_then_reuses_its_scores(tiny_source, tmp_path, candidate):
    seen = []

    def stop(done, _, unit):
        if (done, unit) == (1, "layers (candidate)"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulator_for(tiny_source(), tmp_path / "cache", stop).scores(candidate, TEXTS)
    resumed = simulator_for(tiny_source(), tmp_path / "cache", lambda *state: seen.append(state)).scores(
        candidate, TEXTS
    )
    assert seen[0] == (1, 2, "layers (candidate)")
    assert resumed == simulator_for(tiny_source(), tmp_path / "other").scores(candidate, TEXTS)
    again = simulator_for(tiny_source(), tmp_path / "cache")
    assert again.scores(candidate, TEXTS) == resumed and not again.worked


def test_bf16_gives_about_the_same_kl(tiny_source, tmp_path, candidate):
    narrow, wide = (
        sum(simulator_for(tiny_source(), tmp_path, bf16=bf16).scores(candidate, TEXTS)[1].kl) for bf16 in (True, False)
    )
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.2)


@pytest.mark.parametrize(("window", "has_sinks", "rounds_sums"), [(None, False, True), (150, True, False)])
def test_attention_through_the_cache_follows_the_kernels_reference(window, has_sinks, rounds_sums):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 300, 16).bfloat16().float() for heads in (4, 2, 2))
    rounding, sinks = Rounding(240, 1 / 16, 1 / 16, 1 / 16, rounds_sums), torch.randn(4) if has_sinks else None
    module = torch.nn.Module()
    module.config = type("Config", (), {"sliding_window": window})

    def attend(cache):
        PACKING.set(Packing((300,), (0,), cache=cache))
        return packed_attention(module, q, k, v, None, s_aux=sinks)[0][0, 1::10]

    settings, seen = (
        AttentionSettings(0.25, window, sinks=sinks),
        [x[0].transpose(0, 1).repeat_interleave(2, 1) for x in (k, v)],
    )
    expected = torch.stack(
        [reference_decode(q[0, :, at], *(x[: at + 1] for x in seen), settings, rounding) for at in range(1, 300, 10)]
    )
    assert (attend(rounding) - expected).norm() < 0.2 * (attend(None) - expected).norm()

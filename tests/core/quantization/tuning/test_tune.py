import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.core.bundle.compressed.weights import write_checkpoint
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.checkpoint import shard_writer
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.disk.files import folder_sha256
from kiln.core.disk.ledger import LEDGER, Ledger
from kiln.core.errors import InputError, KilnError
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.tuning import groups, layer, tune
from kiln.core.quantization.tuning.matrix import tune_matrices
from kiln.core.quantization.tuning.overrides import Overrides
from kiln.core.quantization.tuning.settings import BUDGETS, TuneSettings
from support.edits import editing_tensors
from support.resident_layers import resident_layers
from support.simulation import last_hidden
from support.tiny_models import family_cases, save_tiny_model
from support.workers import Workers

DYNAMIC = {"scale_method": "maxabs_pcs_pow2"}


def with_huge_neuron(source):
    """Like real models: one input of down is thousands of times the others, and sets their scale."""
    with editing_tensors(source) as tensors:
        for index in range(2):
            tensors[f"model.layers.{index}.mlp.up_proj.weight"][5] *= 32
            tensors[f"model.layers.{index}.mlp.gate_proj.weight"][5] *= 32
            tensors[f"model.layers.{index}.mlp.down_proj.weight"][:, 5] /= 1024
    return source


@pytest.mark.parametrize(
    ("family", "target", "keys"),
    [
        *family_cases("gaudi2", {}),
        ("llama", "gaudi3", {}),
        ("gemma", "gaudi2", DYNAMIC),
        ("qwen2_moe", "gaudi3", DYNAMIC),
    ],
)
def test_every_family_comes_closer_in_the_schemes_own_form(
    make_case, tiny_source, words, tmp_path, family, target, keys
):
    case = make_case(tiny_source(family), target, **keys)
    report, overrides, device = case.tune(tmp_path), Overrides(tmp_path), case.scheme.device
    groups = fused_groups(case.checkpoint, case.scheme)
    assert {matrix.name for layer in report.layers for matrix in layer.matrices} == {group.name for group in groups}
    assert len(report.fallbacks) < len(groups) / 2
    assert json.loads((tmp_path / "report.json").read_text()) == report.as_json()

    for group in (group for group in groups if group.name not in report.fallbacks):
        for member, rows in zip(group.members, group.rows, strict=True):
            weight = overrides[f"{member}.weight"]
            assert (weight.dtype, weight.shape) == (torch.float8_e4m3fn, (rows, group.columns))
            assert weight.float().abs().max() <= device.fp8_max
        for leaf in () if keys else ("weight_scale", "input_scale"):
            (shared,) = {float(overrides[f"{member}.{leaf}"]) for member in group.members}
            assert shared in device.aligned_scales
    for name in (name for name in overrides if name.endswith("_scale")):
        usual = case.scales.tensors[name]
        assert (overrides[name].dtype, overrides[name].shape) == (usual.dtype, usual.shape)
        assert (overrides[name].frexp().mantissa == 0.5).all()

    unseen = words(seed=1)
    assert case.kl(unseen, tmp_path) < 0.95 * case.kl(unseen)


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "granite"])
def test_the_simulation_runs_the_model_that_transformers_runs(make_case, tiny_source, words, family):
    model = LayerwiseModel(make_case(tiny_source(family)).checkpoint, torch.device("cpu"))
    original = AutoModelForCausalLM.from_pretrained(
        tiny_source(family), dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = original(torch.tensor(words())).logits.flatten(0, 1)
    torch.testing.assert_close(model.logits(last_hidden(model, words())), expected, atol=1e-4, rtol=1e-4)


def test_the_written_checkpoint_is_closer_in_transformers_too(make_case, own_source, words, tmp_path):
    case, tokens = make_case(with_huge_neuron(own_source())), torch.tensor(words(seed=1))
    case.tune(tmp_path / "tuning")
    overrides = Overrides(tmp_path / "tuning")
    name = "model.layers.0.mlp.down_proj.input_scale"
    assert overrides[name] < case.scales.tensors[name] and "model.layers.0.input_layernorm.weight" in overrides

    def logits(folder):
        with torch.no_grad():
            return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits

    errors = []
    for folder, replaced in ((tmp_path / "nearest", {}), (tmp_path / "tuned", overrides)):
        folder.mkdir()
        write_checkpoint(case.checkpoint, case.scheme, case.scales, replaced, Ledger(folder, "key"))
        errors.append((logits(folder) - logits(case.checkpoint.folder)).square().mean())
    assert errors[1] < 0.8 * errors[0]


def test_up_keeps_downs_smoothing_when_it_falls_back(make_case, own_source, words, tmp_path, monkeypatch):
    def only_down_wins(tasks, *arguments):
        tuned = tune_matrices(tasks, *arguments)
        if tasks[0].matrix.weight.shape != (64, 128):
            tuned[0].error_ratios["packaged"] = 1.01
        return tuned

    monkeypatch.setattr(groups, "tune_matrices", only_down_wins)
    case = make_case(with_huge_neuron(own_source()))
    report = case.tune(tmp_path / "tuning")
    assert len(report.fallbacks) == 6 and not any("down" in name for name in report.fallbacks)
    assert not any("self_attn" in name or "norm" in name for name in Overrides(tmp_path / "tuning"))
    assert case.kl(words(seed=1), tmp_path / "tuning") < case.kl(words(seed=1))


@pytest.mark.parametrize("kept", ["gate_up", "down_proj", "qkv"])
def test_nothing_is_folded_into_a_group_that_stays_bf16(make_case, own_source, words, tmp_path, kept):
    case = make_case(with_huge_neuron(own_source()), block_names=(kept,))
    case.tune(tmp_path / "tuning")
    untouched = {"gate_up": ("gate_", "up_", "post_attention"), "down_proj": ("down_",), "qkv": ("q_", "v_", "input_l")}
    assert not [name for name in Overrides(tmp_path / "tuning") if any(f".{part}" in name for part in untouched[kept])]
    assert case.kl(words(seed=1), tmp_path / "tuning") < case.kl(words(seed=1))


def test_up_with_a_bias_is_not_smoothed(make_case, words, tmp_path):
    source = save_tiny_model(tmp_path / "source", mlp_bias=True, dtype=torch.float16)
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.mlp.up_proj.bias"] += 1
    case = make_case(source)
    report = case.tune(tmp_path / "tuning")
    assert [m.smoothed_channels for layer in report.layers for m in layer.matrices if "down" in m.name] == [0, 0]
    assert Overrides(tmp_path / "tuning")["model.layers.0.input_layernorm.weight"].dtype == torch.float16
    assert case.kl(words(seed=1), tmp_path / "tuning") < case.kl(words(seed=1))


def test_a_smaller_scale_holds_what_was_measured_beyond_tunings_own_text(make_case, own_source, tmp_path):
    case, name = make_case(with_huge_neuron(own_source())), "model.layers.0.mlp.down_proj"
    case.channels[name][40:80] = case.channels[name].max()
    case.tune(tmp_path / "tuning")
    assert Overrides(tmp_path / "tuning")[f"{name}.input_scale"] == case.scales.tensors[f"{name}.input_scale"]


def test_an_expert_that_no_token_chose_falls_back(make_case, own_source, tmp_path):
    source = own_source("mixtral")
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_()  # every token makes the same two choices
    report = make_case(source).tune(tmp_path / "tuning")
    idle = [matrix for matrix in report.layers[0].matrices if not matrix.error_ratios]
    assert len(idle) == 4 and {matrix.name for matrix in idle} <= set(report.fallbacks)


class Stop(Exception):
    pass


def test_it_resumes_after_the_last_finished_layer_with_the_same_bytes(make_case, tmp_path):
    case, whole, resumed = (
        make_case(save_tiny_model(tmp_path / "source", num_hidden_layers=3)),
        tmp_path / "a",
        tmp_path / "b",
    )
    report = case.tune(whole)
    assert sorted(path.name for path in whole.iterdir()) == [
        LEDGER,
        *(f"layer-000{i}.safetensors" for i in range(3)),
        "report.json",
    ]

    def stop(done, *_):
        if done == 2:
            raise Stop

    def layers_run():
        visited = []
        assert case.tune(resumed, lambda done, *_: visited.append(done)) == report
        assert folder_sha256(resumed) == folder_sha256(whole)
        return sorted(set(map(int, visited)))

    with pytest.raises(Stop):
        case.tune(resumed, stop)
    with pytest.raises(KilnError, match="has not finished"):
        Overrides(resumed)
    assert layers_run() == [2]
    assert layers_run() == []

    damaged = bytearray((resumed / "layer-0001.safetensors").read_bytes())
    damaged[-1] ^= 1
    (resumed / "layer-0001.safetensors").write_bytes(damaged)
    assert layers_run() == [0, 1]


@pytest.mark.parametrize("at", [0.7, 0.8])
def test_it_resumes_within_a_layer_with_the_same_bytes(make_case, tiny_source, tmp_path, monkeypatch, at):
    monkeypatch.setattr(layer, "CPU_BATCH_VALUES", 1)
    case, tuned = make_case(tiny_source("qwen2_moe")), []
    monkeypatch.setattr(groups, "tune_matrices", lambda *given: tuned.append(1) or tune_matrices(*given))
    case.tune(tmp_path / "whole")
    in_all = len(tuned)

    def stop(done, *_):
        if done > at:
            raise Stop

    monkeypatch.setattr(tune, "KEEP_EVERY_S", 0)
    with pytest.raises(Stop):
        case.tune(tmp_path / "resumed", stop)
    case.tune(tmp_path / "resumed")
    assert folder_sha256(tmp_path / "resumed") == folder_sha256(tmp_path / "whole")
    assert len(tuned) - 2 * in_all <= 2  # of the step that was under way


@pytest.mark.parametrize("workers", [2, 5])
def test_workers_give_the_same_bytes_and_resume(make_case, tmp_path, workers):
    case = make_case(save_tiny_model(tmp_path / "source", "qwen2_moe", num_hidden_layers=3))
    arguments, resumed = (case.checkpoint, case.scheme, case.scales, case.samples, TuneSettings()), Workers()
    report = case.tune(tmp_path / "whole")
    split = partial(tune.tune_weights, *arguments, tmp_path / "parts", channels=case.channels, workers=workers)
    with pytest.raises(KilnError, match="lost"):
        split(spread=Workers(fail_at="layer-1"))
    assert split(spread=resumed) == report
    assert [name for name in resumed.done if name.startswith("layer")] == ["layer-1", "layer-2"]
    assert folder_sha256(tmp_path / "parts") == folder_sha256(tmp_path / "whole")


def test_in_bf16_it_comes_closer_too(make_case, tiny_source, words, tmp_path):
    case = make_case(tiny_source("qwen2_moe"))
    case.tune(tmp_path, bf16=True)
    assert case.kl(words(seed=1), tmp_path) < 0.95 * case.kl(words(seed=1))


def test_tuned_layers_become_shards_without_a_copy(make_case, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_writer, "LEAST_LINKED_BYTES", 0)
    case = make_case(tiny_source("qwen2_moe"))
    case.tune(tmp_path / "tuning")
    overrides = Overrides(tmp_path / "tuning")
    for name, ready in (("copied", ()), ("linked", overrides.files)):
        ledger = Ledger(tmp_path / name, "key")
        write_checkpoint(case.checkpoint, case.scheme, case.scales, overrides, ledger, ready_files=ready)
    copied, linked = (TensorFiles(tmp_path / name) for name in ("copied", "linked"))
    assert copied.info.keys() == linked.info.keys()
    assert all(torch.equal(copied.read(name).float(), linked.read(name).float()) for name in copied.info)
    assert (tmp_path / "linked" / "model-00002-of-00003.safetensors").samefile(overrides.files[1])


def test_layers_from_other_samples_are_not_reused(make_case, tiny_source, words, tmp_path):
    case = make_case(tiny_source())
    case.tune(tmp_path)
    before = Overrides(tmp_path)["model.layers.1.mlp.down_proj.weight"].float()
    case.samples = words(seed=5)
    case.tune(tmp_path)
    assert not torch.equal(Overrides(tmp_path)["model.layers.1.mlp.down_proj.weight"].float(), before)


def test_one_short_sample_is_enough(make_case, tiny_source, tmp_path):
    report = make_case(tiny_source(), samples=[[0, 70, 71]]).tune(tmp_path)
    assert list(report.tokens) == ["fit", "packaged"] and report.error_ratio < 0.9


def test_the_thorough_effort_sees_more_text(make_case, tiny_source, tmp_path):
    case = make_case(tiny_source())
    standard, thorough = (case.tune(tmp_path / effort, effort=effort) for effort in ("standard", "thorough"))
    assert thorough.tokens["fit"] > 4 * standard.tokens["fit"]
    assert thorough.error_ratio < 0.9
    with pytest.raises(InputError, match="standard, thorough"):
        case.tune(tmp_path, effort="high")


def test_an_overflow_is_named(make_case, own_source, tmp_path):
    case = make_case(own_source())
    with editing_tensors(case.checkpoint.folder) as tensors:
        tensors["model.layers.1.post_attention_layernorm.weight"].fill_(1e30)
    case.checkpoint = type(case.checkpoint)(case.checkpoint.folder)
    with pytest.raises(KilnError, match=r"infinity in the output of model\.layers\.1"):
        case.tune(tmp_path / "tuning")


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "deepseek_v3"])
def test_a_layer_is_freed_before_the_next_is_loaded(make_case, tiny_source, tmp_path, family):
    case = make_case(tiny_source(family))
    with resident_layers() as held:
        case.tune(tmp_path)
        measure_sensitivity(case.checkpoint, case.scheme, case.scales, case.samples, "cpu", tmp_path / "scratch")
    assert held == [0] * 6


def test_rounding_against_the_whole_model_lessens_the_kl_of_four_bits(
    make_case, own_source, words, tmp_path, monkeypatch
):
    with editing_tensors(source := own_source()) as tensors:  # as in real models, a few directions decide the logits
        head = tensors["lm_head.weight"].float()
        tensors["lm_head.weight"] = (8 * head[:, :4] @ torch.linalg.qr(head[:64].T).Q[:4]).bfloat16()
    case, kls = make_case(source, preset="w4a16", group_size=32), []
    for whole_model in (False, True):
        monkeypatch.setitem(BUDGETS, "standard", replace(BUDGETS["standard"], whole_model=whole_model))
        case.tune(folder := tmp_path / str(whole_model))
        kls.append(case.kl(words(seed=1), folder))
    assert kls[1] < 0.9 * kls[0], kls

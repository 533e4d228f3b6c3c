"""What is particular to the families beyond plain decoders: sources, draft layers, folding, and what is refused."""

import json
import re

import pytest
import torch

from kiln.api import quantize
from kiln.core.bundle.adopted import check_same_shape
from kiln.core.bundle.verify import verify_bundle
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.drift.fit import measure_fit
from kiln.core.errors import InputError
from kiln.core.inc.selection import resolve_scheme
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.families import FAMILIES
from kiln.core.models.given import read_given
from kiln.core.quantization.ranges import measured_ranges
from kiln.core.quantization.scales import compute_scales
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.tuning.folds import prove_folds
from kiln.core.recipe import Quantization
from support.bundles import make_bundle, measure_samples, random_samples
from support.drafts import save_with_draft
from support.edits import all_tensors, editing_json, editing_tensors, put_experts_in_mxfp4
from support.tiny_models import family_cases, save_tiny_model

QUICK = {"data": {"samples": 4, "max_tokens": 64}, "quantization": {"preset": "intel"}}


def ignore_list(bundle):
    return json.loads((bundle / "config.json").read_text())["quantization_config"]["ignore"]


def is_ignored(name, bundle):
    return any(re.match(one[3:], name) if one.startswith("re:") else one == name for one in ignore_list(bundle))


def test_gpt_oss_from_mxfp4_keeps_the_values_of_its_experts(own_source, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = put_experts_in_mxfp4(source := own_source("gpt_oss"))
    expected = {name: convert_moe_packed_tensors(*parts) for name, parts in packed.items()}
    assert read_given(source).needs == "nothing"
    stored = all_tensors(bundle := make_bundle(source, tmp_path / "bundle"))
    torch.testing.assert_close({name: stored[name] for name in expected}, expected, rtol=0, atol=0)
    assert stored["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    assert is_ignored("model.layers.1.mlp.experts.0.down_proj", bundle)
    verify_bundle(bundle)


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next", "qwen3_5"])
def test_draft_layers_are_copied_and_left_in_bf16(family, tmp_path):
    draft = save_with_draft(source := tmp_path / "source", family)
    assert read_given(source).needs == "nothing"
    found = all_tensors(bundle := make_bundle(source, tmp_path / "bundle"))
    torch.testing.assert_close({name: found[name] for name in draft}, draft, rtol=0, atol=0)
    assert all(is_ignored(name.rpartition(".")[0], bundle) for name in draft)
    assert not is_ignored("model.layers.1.self_attn.q_proj", bundle)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "granitemoehybrid", "nemotron_h"])
def test_a_recurrent_mixer_stays_in_bf16(family, tiny_source, tmp_path):
    source, stored = (
        all_tensors(tiny_source(family)),
        all_tensors(make_bundle(tiny_source(family), tmp_path / "bundle")),
    )
    (mixer,) = (name.removesuffix("A_log") for name in source if name.endswith("A_log"))
    own = {name: tensor for name, tensor in source.items() if name.startswith(mixer)}
    torch.testing.assert_close({name: one for name, one in stored.items() if name.startswith(mixer)}, own)
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in stored.values())


@pytest.mark.parametrize(
    ("family", "norms", "downs"),
    [
        ("llama", ["input_layernorm", "post_attention_layernorm"], 1),
        ("gemma2", ["input_layernorm", "pre_feedforward_layernorm"], 1),
        ("olmo2", [], 1),  # its norms come after
        ("gpt_bigcode", [], 0),  # its norms have biases, and its MLP no gate
        ("qwen2_moe", ["input_layernorm"], 2),  # the router reads the second norm too
        ("gemma4", ["input_layernorm", "pre_feedforward_layernorm"], 2),  # there the router has a norm of its own
    ],
)
def test_smoothing_is_folded_only_where_the_layer_stays_the_same(family, norms, downs, own_source):
    with editing_tensors(source := own_source(family)) as tensors:
        tensors |= {name: one + 0.2 * torch.randn_like(one) for name, one in tensors.items() if one.ndim == 1}
    model = LayerwiseModel(checkpoint := Checkpoint(source), torch.device("cpu"))
    folds = prove_folds(model, checkpoint.architecture.layers[0], 0, model.load_layer(0), model.embed([[0, 5, 9]])[0])
    assert [name.split(".")[-2] for name, _ in folds.norms.values()] == norms and len(folds.downs) == downs


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl_moe"])
def test_what_transformers_saves_anew_is_brought_to_the_published_form(family, tiny_source, tmp_path):
    given = read_given(save_tiny_model(tmp_path, family, as_published=False))
    assert given.needs == "weights"
    found = {name: given.tensors.read(name) for name in given.tensors.info}
    torch.testing.assert_close(found, all_tensors(tiny_source(family)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"serving": {"tp": 2, "rank_files": True}}, "Rank files rest on .* not been checked for qwen3_next"),
        ({"quantization": {"kv_cache": "fp8"}}, "not known to load the scales of an FP8 KV cache"),
    ],
)
def test_what_is_not_checked_for_a_family_is_refused(keys, cause, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    (tmp_path / "recipe.yaml").write_text(json.dumps(QUICK | keys | {"model": str(tiny_source("qwen3_next"))}))
    with pytest.raises(InputError, match=cause):
        quantize(tiny_source("qwen3_next"), output=tmp_path / "bundle", recipe=tmp_path / "recipe.yaml")


@pytest.mark.slow
@pytest.mark.extended
def test_what_vllm_fuses_shares_its_scales(tiny_source):
    """For each family that has a class of vLLM's own. Its transformers backend fuses q, k and v, and gate and up."""
    from vllm.model_executor.models.registry import ModelRegistry

    for family in FAMILIES:
        architecture = Checkpoint(tiny_source(family)).architecture
        served = ModelRegistry.models[architecture.raw_config["architectures"][0]].load_model_cls()
        groups = [
            {name.rpartition(".")[2] for name in one.members} for layer in architecture.layers for one in layer.linears
        ]
        for parts in map(set, getattr(served, "packed_modules_mapping", {}).values()):
            assert all(parts & group in (set(), group) for group in groups), family
            assert len({frozenset(group) for group in groups if parts & group}) <= 1 + architecture.shares_cache, family


def test_a_qkv_that_lacks_a_part_is_ignored_whole(tmp_path):
    """Or vLLM refuses the bundle, for two schemes in one fused layer."""
    source = save_tiny_model(tmp_path / "source", "gemma4", attention_k_eq_v=True)
    ignored = ignore_list(make_bundle(source, tmp_path / "bundle", block_names=[r"self_attn\.q"]))
    assert {f"model.language_model.layers.{n}.self_attn.{part}_proj" for n in range(4) for part in "qkv"} <= {*ignored}


@pytest.mark.parametrize("family", ["llama4_text", "qwen3_vl_moe", "qwen3_5_moe", "gemma4"])
def test_a_source_may_hold_its_experts_stacked_or_one_by_one(family, tiny_source, tmp_path):
    bundle = make_bundle(tiny_source(family), tmp_path / "bundle")
    assert read_given(tiny_source(family)).needs == read_given(bundle).needs == "nothing"
    again, experts = all_tensors(make_bundle(bundle, tmp_path / "again")), Checkpoint(bundle).architecture.experts[0]
    name = f"{experts.members(1)[0]}.weight"
    assert again.keys() == all_tensors(bundle).keys() and again[name].dtype == torch.float8_e4m3fn


def test_adoption_compares_the_language_models(tiny_source):
    original = json.loads((tiny_source("gemma3") / "config.json").read_text())
    check_same_shape(tiny_source("gemma3"), original)
    original["text_config"]["hidden_size"] = 128
    with pytest.raises(InputError, match="hidden_size differs"):
        check_same_shape(tiny_source("gemma3"), original)


@pytest.mark.parametrize("family", family_cases(among=FAMILIES, quick=["gpt_oss", "nemotron_h", "gemma4", "llama4"]))
def test_sensitivity_and_drift_reach_every_matrix_in_fp8(family, tiny_source, tmp_path):
    checkpoint, samples = Checkpoint(tiny_source(family)), random_samples()
    scheme = resolve_scheme(Quantization(preset="intel"), "gaudi2", checkpoint.architecture)
    scales = compute_scales(checkpoint, scheme, measured_ranges(checkpoint.architecture, measure_samples(checkpoint)))
    found = measure_sensitivity(checkpoint, scheme, scales, samples, "cpu", tmp_path)
    assert {group.module for group in found.groups if group.kl > 0} == scheme.modules
    fit = measure_fit(make_bundle(checkpoint.folder, tmp_path / "bundle"), samples)
    assert {linear.name for linear in scheme.linears(checkpoint.architecture)} <= fit.modules.keys()
    assert not any(tally.clipped for tally in fit.modules.values())


def test_stacked_experts_in_block_fp8_are_read(own_source):
    """As Qwen publishes Qwen3-VL's."""
    expected = {}
    with editing_tensors(source := own_source("qwen3_vl_moe")) as tensors:
        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, rows, columns = tensors[name].shape
            scales = tensors[f"{name}_scale_inv"] = 2.0 ** -torch.randint(6, 9, (experts, rows // 16, columns // 16))
            spread = scales.repeat_interleave(16, 1).repeat_interleave(16, 2)
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            expected[name] = (tensors[name].float() * spread).bfloat16()
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    assert read_given(source).needs == "nothing"
    experts = (checkpoint := Checkpoint(source)).architecture.experts[1]
    assert checkpoint.expert_down(experts, 2).equal(expected[experts.stacked[1]][2].T)

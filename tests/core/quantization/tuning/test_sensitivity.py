import csv
from dataclasses import replace

import pytest
import torch

from kiln.core.calibration import layerwise
from kiln.core.calibration.attention import packed_attention
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.errors import InputError
from kiln.core.inc.module_names import vllm_names
from kiln.core.inc.selection import block_names_with, resolve_scheme, selected_nodes
from kiln.core.numerics.grid import through_fp8
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.sensitivity.ranking import (
    Damage,
    Sensitivity,
    choose_kept,
    load_sensitivity,
    plot_sensitivity,
)
from kiln.core.recipe import Quantization
from support.bundles import random_samples
from support.simulation import last_hidden, token_divergences
from support.tiny_models import family_cases

VARIED = random_samples((64,) * 32)
# The worst group is not the one with the most damage per weight.
RANKED = Sensitivity(
    [
        Damage("model.layers.1.mlp.gate_up_proj", 1, 600, 0.030),
        Damage("model.layers.0.self_attn.qkv_proj", 0, 100, 0.020),
        Damage("model.layers.0.mlp.down_proj", 0, 250, 0.005),
        Damage("model.layers.1.self_attn.o_proj", 1, 50, 0.0005),
    ],
    kv_cache_kl=0.010,
    tokens=4096,
)


def sensitivity_of(case, scratch):
    return measure_sensitivity(case.checkpoint, case.scheme, case.scales, case.samples, "cpu", scratch)


@pytest.mark.parametrize(("family", "method"), [("llama", "maxabs_hw"), ("gemma2", "maxabs_pcs_pow2")])
def test_each_estimate_is_near_the_kl_with_only_that_group_in_fp8(make_case, tiny_source, tmp_path, family, method):
    case = make_case(tiny_source(family), samples=VARIED, scale_method=method)
    sensitivity, scheme = sensitivity_of(case, tmp_path), case.scheme
    assert len(sensitivity.groups) == 8 and sensitivity.kv_cache_kl is None
    assert sensitivity.total_kl == pytest.approx(case.kl(VARIED), rel=0.2)
    for group in sensitivity.groups:
        case.scheme = replace(scheme, modules=frozenset([group.module]))
        assert group.kl == pytest.approx(case.kl(VARIED), rel=0.3), group.module
    assert not list(tmp_path.iterdir())


def test_so_is_that_of_a_layers_experts(make_case, tiny_source, tmp_path):
    case = make_case(tiny_source("qwen2_moe"), samples=VARIED, allow_names=(r"layers\.1\..*moe_op",))
    (group,) = sensitivity_of(case, tmp_path).groups
    assert (group.module, group.weights) == (case.checkpoint.architecture.experts[1].name, 4 * 3 * 32 * 64)
    assert group.kl == pytest.approx(case.kl(VARIED), rel=0.3)


def test_so_is_that_of_the_kv_cache(make_case, tiny_source, tmp_path, monkeypatch):
    case = make_case(tiny_source(), samples=VARIED, kv_cache="fp8")
    estimate = sensitivity_of(case, tmp_path).kv_cache_kl

    def rounded_attention(module, q, k, v, *arguments, **options):
        scales = (case.scales.tensors[f"model.layers.{module.layer_idx}.self_attn.{name}_scale"] for name in "qkv")
        rounded = (through_fp8(values, scale, 240) for values, scale in zip((q, k, v), scales, strict=True))
        return packed_attention(module, *rounded, *arguments, **options)

    original = last_hidden(LayerwiseModel(case.checkpoint, torch.device("cpu")), VARIED)
    monkeypatch.setattr(layerwise, "packed_attention", rounded_attention)
    model = LayerwiseModel(case.checkpoint, torch.device("cpu"))
    assert estimate == pytest.approx(
        float(token_divergences(model, original, [last_hidden(model, VARIED)]).mean()), rel=0.3
    )


@pytest.mark.parametrize("family", family_cases())
def test_every_family_is_ranked_and_what_is_kept_leaves_the_scheme_whole(
    make_case, tiny_source, words, tmp_path, family
):
    case = make_case(tiny_source(family), samples=words(count=2), kv_cache="fp8")
    sensitivity, architecture = sensitivity_of(case, tmp_path), case.checkpoint.architecture
    damages = [group.kl for group in sensitivity.groups]
    assert {group.module for group in sensitivity.groups} == case.scheme.modules
    assert damages == sorted(damages, reverse=True) and damages[-1] > 0 and sensitivity.kv_cache_kl > 0
    assert sensitivity == sensitivity_of(case, tmp_path)

    kept = choose_kept(sensitivity, 0.7, None)
    blocked = block_names_with(kept.modules, case.scheme, architecture)
    narrowed = resolve_scheme(Quantization(block_names=blocked, kv_cache="fp8"), "gaudi2", architecture)
    assert kept.modules and narrowed.modules == case.scheme.modules - set(kept.modules)
    nodes = tuple(vllm_names(architecture)[name] for name in kept.modules)
    assert not [name for name in selected_nodes(narrowed, architecture) if name.startswith(nodes)]


@pytest.mark.parametrize(
    ("max_share", "max_kl", "groups", "kv_cache", "kl"),
    [
        (None, None, [], False, 0.0655),
        (0.1, None, [1], False, 0.0455),
        (0.4, None, [1, 2, 3], False, 0.040),  # the second best does not fit, and smaller ones do
        (None, 0.1, [], False, 0.0655),
        (None, 0.05, [1], False, 0.0455),  # a tenth of the weights is cheaper than the cache
        (None, 0.04, [1], True, 0.0355),  # the cache is cheaper than six tenths
        (None, 0.008, [1, 0], True, 0.0055),
        (0.1, 0.001, [1], True, 0.0355),  # the share is a hard cap
    ],
)
def test_choosing_what_to_keep(max_share, max_kl, groups, kv_cache, kl):
    kept = choose_kept(RANKED, max_share, max_kl)
    assert kept.modules == tuple(RANKED.groups[index].module for index in groups)
    assert (kept.kv_cache, kept.kl) == (kv_cache, pytest.approx(kl))
    assert kept.share == sum(RANKED.groups[index].weights for index in groups) / 1000


@pytest.mark.parametrize(
    ("max_share", "max_kl", "message"),
    [
        (10, None, "from 0 up to"),
        (1, None, "from 0 up to"),
        (float("nan"), None, "from 0 up to"),
        (None, 0, "positive"),
        (None, 1e-5, "leaves no weight quantized"),
    ],
)
def test_impossible_budgets_are_refused(max_share, max_kl, message):
    with pytest.raises(InputError, match=message):
        choose_kept(RANKED, max_share, max_kl)


def test_the_table_ranks_the_cache_among_the_groups(tmp_path):
    RANKED.save(tmp_path)
    plot_sensitivity(RANKED, tmp_path / "plot.png")
    with (tmp_path / "sensitivity.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["module"].rpartition(".")[2] for row in rows] == [
        "gate_up_proj",
        "qkv_proj",
        "kv_cache",
        "down_proj",
        "o_proj",
    ]
    assert sum(float(row["share_of_kl"]) for row in rows) == pytest.approx(1, abs=1e-3)
    assert load_sensitivity(tmp_path) == RANKED
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "sensitivity.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="Upgrade Kiln"):
        load_sensitivity(tmp_path)

"""Between the checkpoint's names and vLLM's: ranges on either side, and files from before Kiln used the former.

`data/version-1.tar.xz` is what commit 6ee6ef0 stored for two tiny random models.
"""

import csv
import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kiln.core.calibration.statistics import load_statistics
from kiln.core.drift.check import load_fit
from kiln.core.drift.fit import measure_fit
from kiln.core.errors import InputError
from kiln.core.inc.module_names import checkpoint_names, vllm_names
from kiln.core.inc.nodes import FUSED_ATTENTION, fill_idle_experts
from kiln.core.inc.rank_nodes import rank_nodes
from kiln.core.inc.recorded import recorded_ranges
from kiln.core.inc.selection import resolve_scheme
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.ranges import measured_ranges
from kiln.core.quantization.scales import compute_scales, load_scales
from kiln.core.quantization.sensitivity.ranking import load_sensitivity
from kiln.core.recipe import Quantization
from support.bundles import make_bundle, measure_samples, random_samples
from support.tiny_models import family_cases

RENAMED = ["granitemoe", "deepseek_v3"]  # a router, experts and latent attention: all that vLLM names otherwise


def every_module(checkpoint):
    return resolve_scheme(Quantization(block_names=()), "gaudi2", checkpoint.architecture)


def table(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def version_1(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("data") / "version-1.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("version-1"), filter="data")
    return folder


@pytest.mark.parametrize("family", family_cases())
def test_ranges_are_the_same_from_statistics_and_from_the_nodes_that_they_give(tiny_source, family):
    checkpoint = Checkpoint(tiny_source(family))
    architecture, statistics = checkpoint.architecture, measure_samples(checkpoint, [[0]])  # leaves experts idle
    (nodes,) = fill_idle_experts(rank_nodes(architecture, statistics, "gaudi2"))
    peaks = measured_ranges(architecture, statistics).peaks
    assert recorded_ranges(architecture, nodes).peaks == peaks and min(peaks.values()) > 0


def test_recordings_without_fused_attention_give_no_fp8_cache(tiny_source):
    checkpoint = Checkpoint(tiny_source())
    (nodes,) = rank_nodes(checkpoint.architecture, measure_samples(checkpoint), "gaudi2")
    del nodes[f"model.layers.1.self_attn.attn.impl.{FUSED_ATTENTION}"]
    with pytest.raises(InputError, match=r"lack the range of q in model\.layers\.1\.self_attn"):
        compute_scales(checkpoint, every_module(checkpoint), recorded_ranges(checkpoint.architecture, nodes))


@pytest.mark.parametrize("family", RENAMED)
def test_statistics_of_version_1_open_under_todays_keys(tiny_source, version_1, family):
    checkpoint, path = Checkpoint(tiny_source(family)), version_1 / family / "statistics.safetensors"
    old, fresh = load_statistics(path, checkpoint_names(checkpoint.architecture)), measure_samples(checkpoint)
    for kind in ("maxima", "counts", "history"):
        shapes = [{key: values.shape for key, values in getattr(one, kind).items()} for one in (old, fresh)]
        assert shapes[0] == shapes[1]
    experts = checkpoint.architecture.experts[-1].name
    assert torch.equal(old.maxima[f"{experts}/down"], load_file(path)[f"maxima:{experts}.routed_experts.moe_op/w2"])


@pytest.mark.parametrize("family", RENAMED)
def test_scales_and_sensitivity_of_version_1_open_and_give_the_same_tables(tiny_source, version_1, tmp_path, family):
    checkpoint, folder = Checkpoint(tiny_source(family)), version_1 / family
    architecture, scheme = checkpoint.architecture, every_module(checkpoint)
    scales, sensitivity = (load(folder, checkpoint_names(architecture)) for load in (load_scales, load_sensitivity))
    matrices = {group.name for group in fused_groups(checkpoint, scheme)}
    assert {row.module for row in scales.rows if row.quantity == "input"} == matrices
    assert {group.module for group in sensitivity.groups} == scheme.modules

    for stored, name in ((scales, "scales.csv"), (sensitivity, "sensitivity.csv")):
        stored.save(tmp_path, vllm_names(architecture))
        assert table(tmp_path / name) == table(folder / name)
    assert (load_scales(tmp_path).rows, load_sensitivity(tmp_path)) == (scales.rows, sensitivity)


def test_a_drift_baseline_of_version_1_has_the_modules_of_a_fresh_fit(tiny_source, version_1, tmp_path):
    folder, bundle = version_1 / "deepseek_v3", make_bundle(tiny_source("deepseek_v3"), tmp_path / "bundle")
    old, stored = load_fit(folder, bundle).modules, json.loads((folder / "fit.json").read_text())["results"]["modules"]
    assert old.keys() == measure_fit(bundle, random_samples()).modules.keys()
    attention = "model.layers.0.self_attn"
    assert vars(old[f"{attention}.q_b_proj"]) == stored[f"{attention}.mla_attn.q_b_proj"]

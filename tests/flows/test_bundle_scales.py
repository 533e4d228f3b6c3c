"""What MLflow says of a bundle's scales is what the bundle holds, on a model whose outliers make tuning move them."""

import csv
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kiln.core.bundle.compressed.stored_scales import read_stored_scales
from kiln.core.bundle.manifest import read_manifest
from kiln.core.drift.fit import measure_fit
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.scales import load_scales
from kiln.tasks.registry.comparison import compare_runs
from support.edits import all_tensors, editing_tensors
from support.gaudi import gaudi_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

QKV, SCALE = "model.layers.0.self_attn.qkv_proj", "model.layers.0.self_attn.q_proj.input_scale"


@pytest.fixture(scope="module")
def source(tiny_source, tmp_path_factory):
    folder = shutil.copytree(tiny_source(), tmp_path_factory.mktemp("outliers") / "llama")
    with editing_tensors(folder) as tensors:
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][[3, 17]] = 64
    return folder


@pytest.fixture(scope="module")
def made(run_release, source):
    presets = ("intel", "tuned", "dynamic")
    return {preset: run_release(source, until="prepare", quantization__preset=preset) for preset in presets}


def stored(bundle):
    return {name: tensor for name, tensor in all_tensors(bundle).items() if name.endswith("_scale")}


def logged(mlflow, run_id, tmp_path):
    (tmp_path / run_id).mkdir()
    return Path(mlflow.download_artifacts(run_id, "scales", str(tmp_path / run_id)))


def history(mlflow, outcome, key):
    points = mlflow.get_metric_history(outcome.mlflow_run_id, key)
    return [point.value for point in sorted(points, key=lambda point: point.step)]


@pytest.mark.parametrize("preset", ["intel", "tuned", "dynamic"])
def test_every_record_has_the_bundles_scales(made, mlflow, tmp_path, preset):
    outcome = made[preset]
    folder, held = logged(mlflow, outcome.mlflow_run_id, tmp_path), stored(outcome.bundle)
    torch.testing.assert_close(load_file(folder / "scales.safetensors"), held, rtol=0, atol=0)
    inputs = [float(scale) for name, scale in sorted(held.items()) if name.endswith("q_proj.input_scale")]
    assert history(mlflow, outcome, "layer_scale/qkv_proj") == inputs

    down, weights = "model.layers.1.mlp.down_proj", all_tensors(outcome.bundle)
    scale = held[f"{down}.weight_scale"]
    largest = float((weights[f"{down}.weight"].float() * scale).abs().max())
    table = json.loads((folder / "table.json").read_text())
    for rows in (table["data"], list(csv.reader((folder / "scales.csv").read_text().splitlines()))):
        (row,) = (list(map(float, row[2:])) for row in rows if row[:2] == [down, "weight"])
        assert row == pytest.approx([largest, float(scale.max()), float(scale.max()) * 240 / largest], rel=1e-5)


def test_ranges_and_headroom_are_those_that_the_tuned_weights_meet(made, mlflow, home, source, tmp_path):
    from kiln.core.bundle.origins import draw_again

    intel, tuned = made["intel"], made["tuned"]
    assert stored(tuned.bundle)[SCALE] < stored(intel.bundle)[SCALE]
    assert history(mlflow, tuned, "layer_range/qkv_proj")[0] < history(mlflow, intel, "layer_range/qkv_proj")[0] / 2

    manifest = read_manifest(tuned.bundle)
    samples = draw_again(manifest, [manifest.recipe["data"]["source"]], Checkpoint(source).load_tokenizer())
    met = measure_fit(tuned.bundle, samples.tokens).modules
    rows = load_scales(logged(mlflow, tuned.mlflow_run_id, tmp_path)).rows
    said = {row.module: row.headroom for row in rows if row.quantity == "input"}
    for module, headroom in said.items():  # later layers also meet the rounding of those before
        assert headroom == pytest.approx(met[module].headroom, rel=0.05 if ".0." in module else 0.3), module
    assert history(mlflow, tuned, "scales/least_headroom") == [min(row.headroom for row in rows)]


def test_compare_shows_what_tuning_moved_also_from_scales_recorded_before_it(made, mlflow, home, tmp_path):
    from kiln.tasks.runtime.tracking import Tracker

    intel, tuned = (made[preset].mlflow_run_id for preset in ("intel", "tuned"))
    before, after = (stored(made[preset].bundle) for preset in ("intel", "tuned"))
    moved = {name: (float(before[name]), float(after[name])) for name in before if before[name] != after[name]}
    assert SCALE in moved and compare_runs(mlflow, intel, tuned).scales_moved == moved

    earlier = Tracker(home, "recorded before tuning", {})
    earlier.artifact(logged(mlflow, intel, tmp_path), "scales")
    changes = {name: {"measured": pair[0], "stored": pair[1]} for name, pair in moved.items()}
    mlflow.log_dict(earlier.run_id, changes, "scales/moved_by_tuning.json")
    assert compare_runs(mlflow, intel, earlier.run_id).scales_moved == moved


def test_a_run_that_only_judges_records_them_too(made, recipe_for, source, mlflow, tmp_path):
    from kiln.flows.promote import promote

    bundle = shutil.copytree(made["tuned"].bundle, tmp_path / "bundle")
    with gaudi_host(tmp_path, busy=[]):
        judged = promote(str(bundle), recipe_for(source, name="outliers", until="gate"))
    for key in ("layer_scale/qkv_proj", "layer_range/qkv_proj", "scales/least_headroom"):
        assert history(mlflow, judged, key) == history(mlflow, made["tuned"], key) != []


def test_a_range_that_was_not_measured_is_not_made_up(made):
    bundle = made["tuned"].bundle
    rows = {(row.module, row.quantity): row for row in read_stored_scales(bundle, read_manifest(bundle), {}).rows}
    assert math.isnan(rows[QKV, "input"].headroom) and rows[QKV, "input"].scale == float(stored(bundle)[SCALE])

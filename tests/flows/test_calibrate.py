"""The flow `calibrate`, and its files given back to `release` as recordings."""

import json

import pytest
import torch

from kiln.core.bundle.manifest import read_manifest
from kiln.core.errors import InputError
from support.edits import all_tensors, editing_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture
def run_calibrate(home, recipe_for, tmp_path):
    from kiln.flows.calibrate import calibrate

    return lambda model, rank=None, **keys: calibrate(recipe_for(model, **keys), tmp_path / "out", rank)


def measurement_files(tree):
    return {
        path.name.removeprefix("inc_output_hooks_maxabs_") for path in tree.glob("g2/inc_output_hooks_maxabs_[0-9]*")
    }


def test_one_measurement_gives_the_files_of_every_card_count(run_calibrate, tiny_source, texts):
    first = run_calibrate(tiny_source(), rank=2, serving__tp=4, data__source=str(texts))
    ranks = ("0_4", "1_4", "2_4", "3_4", "0_2", "1_2")
    assert measurement_files(first.tree) == {
        rank + end for rank in ranks for end in (".json", ".npz", "_mod_list.json")
    }
    config = json.loads((first.tree / "maxabs_quant_g2.json").read_text())
    assert (config["mode"], config["dump_stats_path"]) == ("QUANTIZE", f"{first.tree}/g2/inc_output")
    assert json.loads((first.tree / "maxabs_measure_g2.json").read_text())["mode"] == "MEASURE"

    second = run_calibrate(tiny_source(), data__source=str(texts))
    assert second.stages["measure"].cached and second.card_counts == [1, 2, 4]


def test_files_of_another_calibration_move_to_a_backup(run_calibrate, tiny_source, texts):
    tree = run_calibrate(tiny_source(), serving__tp=2).tree
    earlier = (tree / "g2" / "inc_output_hooks_maxabs_1_2.json").read_bytes()
    assert run_calibrate(tiny_source(), data__source=str(texts)).card_counts == [1]
    assert "1_2.json" not in measurement_files(tree)
    assert [path.read_bytes() for path in tree.glob("g2/backup_*/*maxabs_1_2.json")] == [earlier]


@pytest.mark.parametrize(
    ("family", "expert_parallel"),
    [("llama", False), pytest.param("qwen2_moe", False, marks=pytest.mark.extended), ("granitemoe", True)],
)
def test_recordings_give_the_weights_that_measuring_gives(run_calibrate, prepare, tiny_source, family, expert_parallel):
    model = tiny_source(family)
    tree = run_calibrate(model, serving__tp=2, serving__expert_parallel=expert_parallel).tree
    measured = prepare(model)
    recorded = prepare(model, measure__recordings=str(tree / "g2"), serving__tp=4, quantization__preset="tuned")
    assert list(recorded.stages)[3:6] == ["postprocess", "unify", "expand"] and "measure" not in recorded.stages
    as_bytes = [
        {name: t.flatten().view(torch.uint8) for name, t in all_tensors(run.bundle).items()}
        for run in (recorded, measured)
    ]
    torch.testing.assert_close(*as_bytes)
    assert read_manifest(recorded.bundle).recipe["quantization"]["preset"] == "intel"
    assert "3_4.npz" in measurement_files(recorded.bundle / "inc")


def test_recordings_of_another_model_or_generation_are_refused(run_calibrate, prepare, tiny_source):
    recordings = str(run_calibrate(tiny_source()).tree / "g2")
    with pytest.raises(InputError, match="Give the recordings of this model"):
        prepare(tiny_source("qwen3_moe"), measure__recordings=recordings)
    with pytest.raises(InputError, match="recordings are from gaudi2"):
        prepare(target="gaudi3", measure__recordings=recordings)


def test_recordings_of_other_weights_are_refused(run_calibrate, prepare, own_source):
    model = own_source()
    recordings = str(run_calibrate(model).tree / "g2")
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 1.25
    with pytest.raises(InputError, match=r"other weights: the largest in model\.layers\.1\.self_attn\.o_proj"):
        prepare(model, measure__recordings=recordings)


def test_no_files_are_written_that_would_clip(run_calibrate, own_source, tmp_path):
    model = own_source()
    with editing_tensors(model) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"] *= 4096
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.down_proj reaches.*--scale-method maxabs_pow2"):
        run_calibrate(model)
    assert not list(tmp_path.glob("out/**/*.json"))
    assert run_calibrate(model, quantization__scale_method="maxabs_pow2").stages["measure"].cached
    assert run_calibrate(model, quantization__block_names=["layers.1.mlp.down_proj"]).card_counts == [1]

"""Intel's own code starts every rank from what `kiln calibrate` and `kiln scales` wrote."""

import json

import pytest

from kiln.core.errors import InputError
from kiln.core.inc.file_names import FileName
from kiln.core.inc.folder_steps import expand_folder, postprocess_folder, unify_folder
from kiln.core.inc.reading import read_scales
from support.inc_acceptance import Start, needs_inc, run_inc
from support.inc_acceptance_model import rank_modules

pytestmark = [needs_inc, pytest.mark.slow]


def config_for(folder):
    path = folder.with_suffix(".json")
    path.write_text(json.dumps({"mode": "QUANTIZE", "dump_stats_path": str(folder / "inc_output")}))
    return path


def check_every_rank(target, model, worlds, expert_parallel):
    """`worlds` holds (config, world size, the folder with Kiln's scale files if there are any)."""
    starts = {
        (config, rank, size, scales): Start(config, rank_modules(model, rank, size, expert_parallel), rank, size)
        for config, size, scales in worlds
        for rank in range(size)
    }
    for key, outcome in run_inc(target, starts).items():
        _config, rank, size, scales = key
        assert outcome.faults == [], key
        assert set(outcome.loaded) == {name for name in starts[key].modules if not name.endswith(".softmax")}
        if scales:
            assert read_scales(scales, FileName("inc_output", size, rank, "MAXABS_HW")).nodes == outcome.derived


def test_a_dense_model_on_gaudi2(models, dense_tree, tmp_path):
    one, four = tmp_path / "one", tmp_path / "four"
    postprocess_folder(dense_tree, one)
    unify_folder(one, one, 1, expert_parallel=False)
    expand_folder(one, four, 4)
    worlds = [(dense_tree / "maxabs_quant_g2.json", 2, dense_tree / "g2"), (config_for(one), 1, None)]
    check_every_rank("gaudi2", models["llama"], [*worlds, (config_for(four), 4, None)], expert_parallel=False)


@pytest.mark.extended
def test_experts_in_parallel_on_gaudi3(models, moe_tree, tmp_path):
    one, four = tmp_path / "one", tmp_path / "four"
    with pytest.raises(InputError, match="Add -u"):
        unify_folder(moe_tree, one, 1, expert_parallel=False)
    unify_folder(moe_tree, one, 1, expert_parallel=True, with_scales=False)
    expand_folder(one, four, 4)
    worlds = [(moe_tree / "maxabs_quant_g3.json", size, moe_tree / "g3") for size in (1, 2)]
    worlds += [(config_for(one), 1, None), (config_for(four), 4, None)]
    check_every_rank("gaudi3", models["qwen2_moe"], worlds, expert_parallel=True)

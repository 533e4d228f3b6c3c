"""The calibration tree: what is written, and reading it back as a recording."""

import json
import shutil

import pytest

from kiln.core.errors import InputError, KilnError
from kiln.core.inc.expand import expand
from kiln.core.inc.file_names import FileName, data_files
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.nodes import Node, ScaleNode
from kiln.core.inc.quant_config import parse_quant_config
from kiln.core.inc.reading import read_scales
from kiln.core.inc.recordings import read_recording, recording_warnings
from kiln.core.inc.scale_nodes import derive_scales
from kiln.core.inc.tree import write_tree
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS

GAUDI3 = DEVICES["gaudi3"]
LISTS = ModuleFilter(block_names=("lm_head",))
DENSE = {"qkv_proj": Node((100.0,), weight=50.0)}


def write(folder, *worlds, scale_method="maxabs_hw", **options):
    write_tree(
        folder,
        final_folder=folder,
        worlds=worlds,
        modules=[["softmax"]] * len(worlds),
        device=GAUDI3,
        scale_method=scale_method,
        module_filter=LISTS,
        samples=4,
        provenance={"model": "tiny"},
        **options,
    )
    return folder


# On Gaudi 3 an activation of 100 gets the scale 1, and a weight of 50 the scale 1/4.
@pytest.mark.parametrize(
    ("name", "measured", "scales"),
    [
        ("qkv_proj", Node((200.0,), weight=50.0), ScaleNode((2.0,), (0.5,), 0.25)),
        ("o_proj", Node((200.0,), (800.0, 1e23), 50.0), ScaleNode((2.0,), (8.0,), 0.25)),
        ("matmul_qk", Node((200.0, 400.0)), ScaleNode((2.0, 4.0), (8.0,))),
        ("batch2block_matmul", Node((200.0, 1e23), (400.0,)), ScaleNode((2.0, 4.0), (8.0,))),
        ("k_cache", Node((200.0,)), ScaleNode((2.0,), (2.0,))),
        (
            "fused_scaled_dot_product_attention",
            Node((100.0, 200.0, 400.0), (800.0, 1.0)),
            ScaleNode((1.0, 2.0, 4.0, 2**-6), (8.0,)),
        ),
        ("moe_op", Node((100.0,), (800.0, 200.0, 400.0)), ScaleNode((1.0, 2.0, 4.0), (8.0,))),
    ],
)
def test_the_scale_node_of_each_kind(name, measured, scales):
    assert derive_scales({name: measured}, SCALE_METHODS["maxabs_hw"], GAUDI3) == {name: scales}


def test_no_scale_is_written_from_another_experts_weight():
    matrices = {f"moe_op.w2_list.{index}": Node((0.0,), weight=1.0 + index) for index in range(2)}
    second_rank = expand({"moe_op": Node((1.0,), (1.0, 1.0, 1.0))} | matrices, 2)[1]
    assert list(derive_scales(second_rank, SCALE_METHODS["maxabs_hw"], GAUDI3)) == ["moe_op"]


def test_the_tree_has_intels_layout(tmp_path):
    write(tmp_path, [DENSE])
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")} == {
        "maxabs_measure_g3.json",
        "maxabs_quant_g3.json",
        "kiln_provenance_g3.json",
        *(f"g3/inc_output_hooks_maxabs_0_1{end}" for end in (".json", ".npz", "_mod_list.json")),
        *(f"g3/inc_output_hooks_maxabs_MAXABS_HW_0_1{end}" for end in (".json", ".npz")),
    }
    scales = read_scales(tmp_path / "g3", FileName("inc_output", 1, 0, "MAXABS_HW"))
    assert scales.nodes == {"qkv_proj": ScaleNode((1.0,), (0.25,), 0.25)}


@pytest.mark.parametrize("name", SCALE_METHODS)
def test_the_config_reads_back_and_scale_files_need_no_weights(tmp_path, name):
    write(tmp_path, [DENSE], scale_method=name, runtime_options={"recalc_scales": True})
    config = parse_quant_config(json.loads((tmp_path / "maxabs_quant_g3.json").read_text()), "ours")
    assert (config.scale_method, config.modules, config.runtime_options["recalc_scales"]) == (name, LISTS, True)
    assert config.dump_stats_path == str(tmp_path / "g3" / "inc_output")
    has_scales = any(file.method for file in data_files(tmp_path / "g3"))
    assert has_scales == (name in ("maxabs_hw", "maxabs_pow2", "maxabs_arbitrary"))


def test_a_moved_tree_keeps_its_fingerprint(tmp_path):
    before = read_recording(write(tmp_path / "old", [DENSE])).fingerprint()
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    (moved / "g3" / "inc_output_hooks_maxabs_0_1.json").unlink()
    assert read_recording(moved).fingerprint() == before


def test_values_are_held_in_bf16_and_older_nodes_gain_their_output(tmp_path):
    recording = read_recording(write(tmp_path, [{"a.block2batch_matmul": Node((1.0, 1.001))}]))
    assert recording.ranks == [{"a.block2batch_matmul": Node((1.0, 1.0), (1.0,))}]
    assert (recording.device, recording.samples) == ("gaudi3", 4)
    assert recording.modules == ["softmax", "a.block2batch_matmul"]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1.0])
def test_an_unsound_measurement_is_not_written(tmp_path, value):
    with pytest.raises(KilnError, match="at lm_head"):
        write(tmp_path, [{"lm_head": Node((value,), weight=1.0)}], scale_method="unit_scale")


def test_a_recording_is_the_largest_complete_world(tmp_path):
    write(tmp_path / "inc", [DENSE] * 2, [DENSE] * 4)
    assert len(read_recording(tmp_path).ranks) == 4
    for path in tmp_path.rglob("*_3_4*"):
        path.unlink()
    assert len(read_recording(tmp_path).ranks) == 2
    for path in tmp_path.rglob("*_0_2*"):
        path.unlink()
    with pytest.raises(InputError, match="lacks the measurements of rank 3 of 4"):
        read_recording(tmp_path)


def test_folders_without_one_recording_are_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot list"):
        read_recording(tmp_path / "absent")
    with pytest.raises(InputError, match="holds no measurement files"):
        read_recording(tmp_path)
    shutil.copytree(write(tmp_path, [DENSE]) / "g3", tmp_path / "g2")
    with pytest.raises(InputError, match="several recordings"):
        read_recording(tmp_path)
    (tmp_path / "g2" / "other_hooks_maxabs_0_1.json").touch()
    with pytest.raises(InputError, match="mixes the recordings inc_output and other"):
        read_recording(tmp_path / "g2")


@pytest.mark.parametrize(
    ("nodes", "warning"),
    [
        ({"moe_op": Node((1.0,), (1.0, 0.0, 2.0))}, "1 expert entries saw no token"),
        ({"o_proj": Node((1.0,), weight=1.0)}, "lack outputs"),
        ({"qkv_proj": Node((3856.0,), weight=1.0)}, "above 3840"),
    ],
)
def test_flaws_that_inc_passes_in_silence_are_reported(nodes, warning):
    (found,) = recording_warnings([nodes, {"lm_head": Node((3840.0,), weight=1.0)}], "gaudi2")
    assert warning in found

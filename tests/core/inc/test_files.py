"""Measurement and scale files: written as INC reads them, and read however they were saved."""

import json
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.core.errors import InputError
from kiln.core.inc.file_names import FileName, data_files
from kiln.core.inc.nodes import Node, ScaleNode
from kiln.core.inc.npz import npz_bytes, read_npz
from kiln.core.inc.reading import NodeFile, read_measurements, read_module_list, read_scales
from kiln.core.inc.writing import measurement_files, scale_files
from kiln.core.numerics.bfloat16 import BF16_MAX
from kiln.core.numerics.scale_rules import SCALE_FLOOR

NAME, SCALES = FileName("run", 1, 0), FileName("run", 1, 0, "MAXABS_POW2")
DATA = NodeFile({"a.o_proj": Node((7.125,), (2.0, 3.0), 0.5), "a.matmul_qk": Node((0.75, 12.0))}, 0, samples=9)
FILES = measurement_files(NAME, DATA, ["a.softmax"])


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    def holding(file_name, content):
        folder = tmp_path_factory.mktemp("files")
        (folder / file_name).write_bytes(content)
        return folder

    return holding


def document(node, module="a.proj"):
    return json.dumps({"Mode": "DynamicRange", "Nodes": {module: node}})


def test_the_json_has_incs_nesting_and_no_empty_fields():
    assert json.loads(FILES["run_hooks_maxabs_0_1.json"]) == {
        "NumSamples": 9,
        "GlobalRank": None,
        "LocalRank": 0,
        "Mode": "DynamicRange",
        "Nodes": {
            "a.o_proj": {"inputs": [[[7.125]]], "outputs": [[[2.0]], [[3.0]]], "params": {"weight": [[0.5]]}},
            "a.matmul_qk": {"inputs": [[[0.75]], [[12.0]]]},
        },
    }
    assert json.loads(FILES["run_hooks_maxabs_0_1_mod_list.json"]) == ["a.softmax", "a.o_proj", "a.matmul_qk"]


def test_the_npz_has_the_one_member_and_the_leaves_that_inc_expects(new_folder):
    path = new_folder(NAME.npz, FILES[NAME.npz]) / NAME.npz
    assert zipfile.ZipFile(path).namelist() == ["arr_0.npy"]
    (leaf,) = read_npz(path, 1 << 20)["Nodes"]["a.o_proj"]["inputs"]
    assert (leaf.shape, leaf.dtype.code, leaf.tolist()) == ((1, 1), "f4", [[7.125]])


numbers = st.floats(0, BF16_MAX)
vectors = st.lists(st.floats(SCALE_FLOOR, BF16_MAX), min_size=1, max_size=3).map(tuple)
names = st.text("ab.0_é", min_size=1, max_size=6)
scales = vectors | vectors.map(min)


@given(st.dictionaries(names, st.builds(Node, vectors, vectors | st.just(()), st.none() | numbers), min_size=1))
def test_measurements_come_back_exactly_from_either_file(new_folder, nodes):
    data = NodeFile(nodes, 0, 3)
    files = measurement_files(NAME, data, [])
    for file_name in (NAME.json, NAME.npz):
        assert read_measurements(new_folder(file_name, files[file_name]), NAME) == data


@given(vectors, scales, st.none() | scales | st.fixed_dictionaries({0: vectors, 1: vectors}))
def test_scales_come_back_exactly_from_either_file(new_folder, inputs, output, weight):
    data = NodeFile({"proj": ScaleNode(inputs, (output,), weight)}, 0)
    files = scale_files(SCALES, data)
    for file_name in (SCALES.json, SCALES.npz):
        assert read_scales(new_folder(file_name, files[file_name]), SCALES) == data


def test_a_scale_of_zero_is_never_written():
    files = scale_files(SCALES, NodeFile({"proj": ScaleNode((0.0,), ((0.0, 2.0),), 0.0)}, 0))
    assert json.loads(files[SCALES.json])["Nodes"]["proj"] == {
        "inputs": [SCALE_FLOOR],
        "outputs": [[SCALE_FLOOR, 2.0]],
        "params": {"weight": SCALE_FLOOR},
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_windows_saves_it(new_folder, encoding):
    text = json.dumps(json.loads(FILES[NAME.json]), indent="\t").replace("\n", "\r\n")
    assert read_measurements(new_folder(NAME.json, text.encode(encoding)), NAME) == DATA


def test_the_header_may_be_spelt_loosely(new_folder):
    text = json.dumps(json.loads(FILES[NAME.json]) | {"NumSamples": 9.0, "LocalRank": None, "Mode": "DYNAMICRANGE"})
    assert read_measurements(new_folder(NAME.json, text.encode()), NAME) == DATA


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_as_numpy_saves_it(tmp_path, save):
    save(
        tmp_path / NAME.npz, {"Nodes": {"proj": {"inputs": [np.array([[0.1]])], "outputs": (np.ones((1, 1), ">f4"),)}}}
    )
    assert read_measurements(tmp_path, NAME).nodes == {"proj": Node((0.1,), (1.0,))}


@pytest.mark.parametrize("garbage", [float("nan"), float("inf"), -1.0])
def test_the_unused_output_of_a_row_parallel_linear_may_hold_anything(new_folder, garbage):
    text = document({"inputs": [[[1.0]]], "outputs": [[[2.0]], [[garbage]]], "params": {"weight": [[0.5]]}})
    assert read_measurements(new_folder(NAME.json, text.encode()), NAME).nodes["a.proj"].outputs == (2.0, 2.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"Nodes":\n{"a": }}', "line 2"),
        ("[]", 'no "Nodes"'),
        ('{"Nodes": {}}', "no nodes"),
        ('{"Nodes": {"a": {}, "a": {}}}', "'a' twice"),
        ('{"Mode": "Scale", "Nodes": {}}', "its name says DynamicRange"),
        (document({"inputs": [[[float("nan")]]]}), r"a\.proj holds nan, so the model overflowed"),
        (document({"inputs": [[[-1.0]]]}), "out of range"),
        (document({"inputs": [None]}), "has None where"),
        (document({"inputs": [[[True]]]}), "has True where"),
        (document({"inputs": [[[1.0, 2.0]]]}), "one number"),
        (document({"inputs": []}), "no inputs"),
        (document({"inputs": [1.0], "note": ""}), "has the key 'note'"),
        (document({"inputs": [1.0], "params": {"bias": 1.0}}), "other than a weight"),
        (document({"inputs": [1.0]}, "a.matmul_av"), "2 inputs, not 1"),
        (document({"inputs": [1.0], "outputs": [1.0]}, "a.moe_op"), "lacks the outputs of its experts"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(new_folder, text, message):
    with pytest.raises(InputError, match=rf"run_hooks_maxabs_0_1\.json.*{message}"):
        read_measurements(new_folder(NAME.json, text.encode()), NAME)


def test_a_module_list_is_optional_but_checked(tmp_path):
    assert read_module_list(tmp_path, NAME) == []
    (tmp_path / NAME.module_list).write_text('{"a": 1}')
    with pytest.raises(InputError, match="not a list of module names"):
        read_module_list(tmp_path, NAME)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "made",)

    (tmp_path / NAME.npz).write_bytes(npz_bytes({"Nodes": MakesFolder()}))
    with pytest.raises(InputError, match="which Kiln will not load"):
        read_measurements(tmp_path, NAME)
    assert not (tmp_path / "made").exists()


def test_an_npz_is_not_unpacked_past_the_limit(tmp_path):
    np.savez_compressed(tmp_path / NAME.npz, np.zeros(1 << 18))
    with pytest.raises(InputError, match="more than 1 MiB"):
        read_npz(tmp_path / NAME.npz, 1 << 20)


def damaged(content, position, replacement):
    position %= len(content)
    return content[:position] + replacement + content[position + 1 :]


@settings(max_examples=150)
@given(st.sampled_from([NAME.json, NAME.npz, "pickle"]), st.integers(0, 10_000), st.binary(max_size=2))
def test_damage_gives_sound_numbers_or_a_message(new_folder, part, position, replacement):
    if part == "pickle":  # behind a correct checksum, so that the unpickler meets it
        folder = new_folder(NAME.npz, FILES[NAME.npz])
        member = zipfile.ZipFile(folder / NAME.npz).read("arr_0.npy")
        with zipfile.ZipFile(folder / NAME.npz, "w") as archive:
            archive.writestr("arr_0.npy", damaged(member, position, replacement))
    else:
        folder = new_folder(part, damaged(FILES[part], position, replacement))
    with suppress(InputError):
        for node in read_measurements(folder, NAME).nodes.values():
            assert all(0 <= value <= BF16_MAX for value in (*node.inputs, *node.outputs, node.weight or 0))


def test_files_are_told_apart_by_their_whole_names(tmp_path):
    for stem in ("0_1", "0_16", "0_1_mod_list", "MAXABS_HW_OPT_WEIGHT_0_1", "per_channel_0_1"):
        (tmp_path / f"my-run_hooks_maxabs_{stem}.json").touch()
    for other in ("my-run_hooks_maxabs_0_1.npz", "._my-run_hooks_maxabs_0_2.json", "my-run_hooks_maxabs_0_4.json.bak"):
        (tmp_path / other).touch()
    assert data_files(tmp_path) == [
        FileName("my-run", 1, 0),
        FileName("my-run", 1, 0, "MAXABS_HW_OPT_WEIGHT"),
        FileName("my-run", 16, 0),
    ]
    (tmp_path / "my-run_hooks_maxabs_2_2.json").touch()
    with pytest.raises(InputError, match="claims rank 2 of 2"):
        data_files(tmp_path)

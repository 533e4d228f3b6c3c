"""The readers and the scale files against what INC wrote, on cards and on a CPU."""

import json
import shutil
from dataclasses import replace

import pytest

from kiln.core.inc.file_names import data_files
from kiln.core.inc.reading import read_measurements, read_module_list, read_scales
from kiln.core.inc.scale_nodes import derive_scales
from kiln.core.inc.writing import scale_files
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from support.shared import GOLDEN, needs_golden

pytestmark = needs_golden
FOLDERS = sorted([*GOLDEN.glob("real/*/"), *GOLDEN.glob("scale_files/*/")])


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_every_file_is_read_and_both_forms_agree(tmp_path, folder):
    unread = {path.name for path in folder.iterdir()}
    for name in data_files(folder):
        read = read_scales if name.method else read_measurements
        nodes = read(folder, name).nodes
        recorded = json.loads((folder / name.json).read_text())["Nodes"]
        inputs = [[value if name.method else [[value]] for value in node.inputs] for node in nodes.values()]
        assert inputs == [node["inputs"] for node in recorded.values()]
        if (folder / name.npz).exists():
            shutil.copy(folder / name.npz, tmp_path)
            assert read(tmp_path, name).nodes == nodes
        if not name.method:
            assert set(nodes) <= set(read_module_list(folder, name))
        unread -= {name.json, name.npz, name.module_list}
    assert not unread


def scale_file_cases():
    for folder in FOLDERS:
        for name in data_files(folder):
            if name.method and SCALE_METHODS[name.method.lower()].follows_from_measurements:
                yield pytest.param(folder, name, id=f"{folder.name}-{name.method}-{name.rank}")


@pytest.mark.parametrize(("folder", "name"), list(scale_file_cases()))
def test_derived_scale_files_equal_incs(folder, name):
    device = DEVICES["gaudi2" if folder.name == "gaudi2" or "_g2_" in folder.name else "gaudi3"]
    measured, theirs = read_measurements(folder, replace(name, method="")), read_scales(folder, name)
    ours = derive_scales(measured.nodes, SCALE_METHODS[name.method.lower()], device)
    floored = json.loads(scale_files(name, theirs)[name.json])
    assert json.loads(scale_files(name, replace(theirs, nodes=ours))[name.json]) == floored

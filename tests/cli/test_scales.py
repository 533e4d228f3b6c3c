"""`kiln scales`, as a user runs it."""

import argparse
import json
import shutil
import subprocess
import sys

import pytest

from kiln.cli.scales import add_parser
from kiln.core.disk.files import folder_sha256
from kiln.core.errors import InputError
from kiln.core.inc.file_names import FileName
from kiln.core.inc.nodes import Node, ScaleNode
from kiln.core.inc.npz import read_npz
from kiln.core.inc.reading import NodeFile, read_measurements, read_scales
from kiln.core.inc.writing import measurement_files, scale_files
from support.shared import GOLDEN, needs_golden

OP = "model.layers.0.mlp.experts.moe_op"
PER_CHANNEL = "ACT_MAXABS_HW_WEIGHTS_PCS_MAXABS_POW2"


def scales(step, source, output, *flags):
    parser = argparse.ArgumentParser()
    add_parser(parser.add_subparsers())
    args = parser.parse_args(["scales", step, "-m", str(source), "-o", str(output), *map(str, flags)])
    return args.handler(args)


def name(rank, world_size, method="", prefix="inc_output"):
    return FileName(prefix, world_size, rank, method)


def put(folder, file_name, nodes):
    data = NodeFile(nodes, file_name.rank)
    files = scale_files(file_name, data) if file_name.method else measurement_files(file_name, data, ["never.called"])
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).write_bytes(content)


def put_dense(folder, world_size, prefix="inc_output"):
    for rank in range(world_size):
        put(folder, name(rank, world_size, prefix=prefix), {"proj": Node((rank + 1.0,), weight=0.5)})
        put(folder, name(rank, world_size, "MAXABS_HW", prefix), {"proj": ScaleNode((2.0**rank,), (1.0,), 0.25)})


def put_experts(folder, *per_rank):
    for rank, experts in enumerate(per_rank):
        put(folder, name(rank, len(per_rank)), {OP: Node((1.0,), (1.0, *experts))})


def test_unify_in_place_twice_touches_nothing_else(tmp_path):
    put_dense(tmp_path, 4, prefix="my-run")
    (tmp_path / "notes.json").write_text("not JSON")
    before = folder_sha256(tmp_path)
    assert scales("unify", tmp_path, tmp_path, "-r", 2) == 0
    first = folder_sha256(tmp_path)
    assert scales("unify", tmp_path, tmp_path, "--rank", 2) == 0
    assert folder_sha256(tmp_path) == first
    assert before.items() < first.items()
    assert read_measurements(tmp_path, name(1, 2, prefix="my-run")).nodes["proj"].inputs == (4.0,)
    assert read_scales(tmp_path, name(1, 2, "MAXABS_HW", "my-run")).nodes["proj"].inputs == (8.0,)
    assert json.loads((tmp_path / name(1, 2, prefix="my-run").module_list).read_text()) == ["never.called", "proj"]


def test_postprocess_of_a_tree_in_place_writes_beside_the_inputs(tmp_path, capsys):
    put(tmp_path / "g3", name(0, 1), {"a.matmul_qk": Node((1.0, 9.0)), "a.k_cache": Node((2.0,))})
    assert scales("postprocess", tmp_path, tmp_path, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["output"], len(report["files"]), report["warnings"]) == (str(tmp_path / "g3"), 3, [])
    assert read_measurements(tmp_path / "g3", name(0, 1)).nodes["a.matmul_qk"].inputs == (1.0, 2.0)


def test_a_damaged_file_stops_the_step_before_anything_changes(tmp_path):
    for rank in range(2):
        put(tmp_path, name(rank, 2), {"a.matmul_qk": Node((1.0, 9.0)), "a.k_cache": Node((2.0,))})
    (tmp_path / name(1, 2).json).write_text('{"Nodes": {')
    before = folder_sha256(tmp_path)
    with pytest.raises(InputError, match=r"maxabs_1_2\.json is not valid JSON"):
        scales("postprocess", tmp_path, tmp_path)
    assert folder_sha256(tmp_path) == before
    with pytest.raises(InputError, match="not valid JSON"):
        scales("postprocess", tmp_path, tmp_path / "new" / "out")
    assert not (tmp_path / "new").exists()


def test_scales_of_other_measurements_are_set_aside(tmp_path, capsys):
    put_dense(tmp_path, 2)
    scale_file = tmp_path / name(0, 1, "MAXABS_HW").npz
    scales("unify", tmp_path, tmp_path, "-r", 1)
    scales("unify", tmp_path, tmp_path, "-r", 1, "--skip_unify_scales")
    assert scale_file.exists()
    put(tmp_path, name(1, 2), {"proj": Node((100.0,), weight=0.5)})
    scales("unify", tmp_path, tmp_path, "-r", 1, "-s")
    assert not scale_file.exists()
    assert scale_file.with_suffix(".npz.stale").exists()
    assert "*.stale" in capsys.readouterr().err


def test_per_channel_scales_are_skipped_with_a_warning(tmp_path, capsys):
    put_dense(tmp_path, 2)
    for rank in range(2):
        put(
            tmp_path, name(rank, 2, PER_CHANNEL), {"proj": ScaleNode((1.0,), ((1.0, 2.0),), {0: (1.0, 2.0), 1: (1.0,)})}
        )
    assert scales("unify", tmp_path, tmp_path / "out", "-r", 1) == 0
    assert f"Skipped {PER_CHANNEL}" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").glob("*MAXABS*.npz")] == [name(0, 1, "MAXABS_HW").npz]


def test_missing_ranks_give_what_is_possible_and_a_failing_status(tmp_path, capsys):
    put_dense(tmp_path, 4)
    for path in tmp_path.glob("*_3_4*"):
        path.unlink()
    assert scales("unify", tmp_path, tmp_path / "two", "-r", 2, "--json") == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["missing_ranks"] == [1]
    assert "rank 3 of 4, so rank 1 of 2" in printed.err
    assert (tmp_path / "two" / name(0, 2).npz).exists()
    with pytest.raises(InputError, match="rank 3 of 4"):
        scales("unify", tmp_path, tmp_path / "one", "-r", 1)
    assert not (tmp_path / "one").exists()


@pytest.mark.parametrize(
    ("per_rank", "flags", "cure"),
    [
        ([(1.0, 0.0), (2.0, 3.0)], [], "Add -u"),
        ([(1.0, 2.0, 3.0), (4.0, 5.0)], [], "Add -u"),
        ([(1.0, 0.0) * 4, (2.0, 0.0) * 4], ["-u"], "Drop -u"),
        ([(1.0, 2.0), (1.0, 2.0)], ["--use_expert_paral"], "Drop -u"),
    ],
)
def test_wrong_use_of_u_is_refused(tmp_path, per_rank, flags, cure):
    put_experts(tmp_path, *per_rank)
    with pytest.raises(InputError, match=cure):
        scales("unify", tmp_path, tmp_path, "-r", 1, *flags)
    assert scales("unify", tmp_path, tmp_path, "-r", 1, *([] if flags else ["-u"])) == 0


@pytest.mark.parametrize(("parallel", "flags", "cure"), [(True, [], "Add -u"), (False, ["-u"], "Drop -u")])
def test_the_provenance_of_kilns_own_tree_settles_the_layout(tmp_path, parallel, flags, cure):
    put_experts(tmp_path / "g3", (1.0, 2.0), (3.0, 4.0))
    provenance = {"world_sizes": [2], "source": {"expert_parallel": parallel}}
    (tmp_path / "kiln_provenance_g3.json").write_text(json.dumps(provenance))
    with pytest.raises(InputError, match=f"kiln_provenance_g3.json.*{cure}"):
        scales("unify", tmp_path, tmp_path / "out", "-r", 1, *flags)


@pytest.mark.parametrize(("flag", "experts"), [("--same-experts", (3.0, 4.0)), ("-u", (1.0, 2.0, 3.0, 4.0))])
def test_a_layout_that_the_files_do_not_tell_is_asked_for(flag, experts, tmp_path):
    put_experts(tmp_path, (1.0, 2.0), (3.0, 4.0))
    with pytest.raises(InputError, match="2 experts in a layer, add --same-experts; if it has 4, add -u"):
        scales("unify", tmp_path, tmp_path / "out", "-r", 1)
    assert not (tmp_path / "out").exists()
    scales("unify", tmp_path, tmp_path / "out", "-r", 1, flag)
    assert read_measurements(tmp_path / "out", name(0, 1)).nodes[OP].outputs[1:] == experts


@pytest.mark.parametrize(
    ("step", "flags", "per_rank"),
    [
        ("postprocess", [], [(2.0, 0.0), (8.0, 4.0)]),
        ("unify", ["-r", 2, "-u"], [(2.0,), (0.0,), (8.0,), (4.0,)]),
        ("expand", ["-w", 2], [(2.0, 0.0, 8.0, 4.0)]),
    ],
)
def test_an_idle_expert_takes_the_widest_range_and_scale_on_any_rank(step, flags, per_rank, tmp_path):
    put_experts(tmp_path, *per_rank)
    for rank, experts in enumerate(per_rank):
        node = ScaleNode((1.0, *(maxabs / 64 or 2.0**-8 for maxabs in experts)), (1.0,))
        put(tmp_path, name(rank, len(per_rank), "MAXABS_HW"), {OP: node})
    scales(step, tmp_path, tmp_path, *flags)
    assert read_measurements(tmp_path, name(0, 2)).nodes[OP].outputs == (1.0, 2.0, 8.0)
    if step != "expand":
        assert read_scales(tmp_path, name(0, 2, "MAXABS_HW")).nodes[OP].inputs == (1.0, 2 / 64, 8 / 64)


def test_expand_does_not_take_sixteen_ranks_for_one(tmp_path):
    put_dense(tmp_path, 16)
    with pytest.raises(InputError, match="unify -r 1"):
        scales("expand", tmp_path, tmp_path, "--target_world_size", 2)


@pytest.mark.parametrize("world_size", [3, 4, 8])
def test_unify_needs_a_smaller_divisor(tmp_path, world_size):
    put_dense(tmp_path, 4)
    with pytest.raises(InputError, match="smaller number that divides"):
        scales("unify", tmp_path, tmp_path, "-r", world_size)


@pytest.mark.parametrize("count", ["0", "-2", "two"])
def test_a_card_count_is_a_positive_number(tmp_path, count):
    with pytest.raises(SystemExit, match="2"):
        scales("expand", tmp_path, tmp_path, "-w", count)


@pytest.mark.parametrize("output", ["file", "file/below"])
def test_an_unusable_output_is_bad_input(tmp_path, output):
    put_dense(tmp_path, 1)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="folder"):
        scales("expand", tmp_path, tmp_path / output, "-w", 2)


def test_the_parser_loads_no_numpy_and_the_steps_no_torch():
    code = (
        "import sys, kiln.cli.scales; assert 'numpy' not in sys.modules;"
        "import kiln.core.inc.folder_steps; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def plain(value):
    if isinstance(value, dict):
        return {str(key): plain(entry) for key, entry in value.items()}
    return (
        [plain(entry) for entry in value]
        if isinstance(value, list | tuple)
        else getattr(value, "tolist", lambda: value)()
    )


def filled_in(path):
    """Intel's document, where each idle expert has the largest value of its layer on any rank."""
    document = json.loads(path.read_text())
    key = "inputs" if document["Mode"] == "Scale" else "outputs"
    stem, _, size = path.stem.rsplit("_", 2)
    world = [json.loads(file.read_text())["Nodes"] for file in path.parent.glob(f"{stem}_[0-9]*_{size}.json")]
    measured = json.loads(path.with_name(path.name.replace("MAXABS_HW_", "")).read_text())["Nodes"]
    for op in (module for module in document["Nodes"] if module.endswith(("moe_op", "MoeOp"))):
        for at, maxabs in enumerate(measured[op]["outputs"][1:], 1):
            if maxabs == [[0]]:
                document["Nodes"][op][key][at] = max(value for nodes in world for value in nodes[op][key][1:])
    return document


def golden_cases():
    for expected in sorted(GOLDEN.glob("*/*/expected*")):
        step, case, size = expected.parts[-3], expected.parts[-2], expected.name.removeprefix("expected_to")
        flags = {"postprocess": ["-d"] * ("mla" in case), "unify": ["-r", size], "expand": ["-w", size]}[step]
        layout = ["-u"] * ("moe_ep" in case) + ["--same-experts"] * ("no_ep" in case)
        yield pytest.param(step, expected, flags + layout, id=f"{step}-{case}-{size}")


@needs_golden
@pytest.mark.parametrize("removed", ["*.npz", "*[0-9].json"])
@pytest.mark.parametrize(("step", "expected", "flags"), list(golden_cases()))
def test_equals_intels_scripts(tmp_path, step, expected, flags, removed):
    shutil.copytree(expected.parent / "input", tmp_path / "in", ignore=shutil.ignore_patterns(removed))
    assert scales(step, tmp_path / "in", tmp_path / "out", *flags) == 0
    written = {path.name for path in (tmp_path / "out").iterdir() if "mod_list" not in path.name}
    assert written == {path.name for path in expected.iterdir()}
    for path in expected.glob("*.json"):
        document = filled_in(path)
        if step == "postprocess" and document["Mode"] == "Scale":  # the script leaves these products stale
            for module, node in document["Nodes"].items():
                if module.endswith(("matmul_qk", "matmul_av")):
                    node["outputs"] = [node["inputs"][0] * node["inputs"][1]]
        ours = json.loads((tmp_path / "out" / path.name).read_text())
        assert ours == document
        assert plain(read_npz(tmp_path / "out" / f"{path.stem}.npz", 1 << 20)) == ours


@needs_golden
@pytest.mark.parametrize("recording", sorted(GOLDEN.glob("real/*/")), ids=lambda path: path.name)
def test_real_recordings_pass_through_postprocess(tmp_path, recording, capsys):
    assert scales("postprocess", recording, tmp_path) == 0
    assert ("lacks the measurements" in capsys.readouterr().err) == ("tp1" not in recording.name)
    for path in recording.glob("*[0-9].json"):
        theirs, ours = filled_in(path)["Nodes"], json.loads((tmp_path / path.name).read_text())["Nodes"]
        assert list(ours) == list(theirs)
        assert all(ours[module] == theirs[module] for module in theirs if ".matmul_" not in module)
        assert plain(read_npz(tmp_path / f"{path.stem}.npz", 1 << 20))["Nodes"] == ours


@needs_golden
def test_a_real_expert_parallel_recording_needs_u(tmp_path):
    recording = GOLDEN / "real" / "llama-4-maverick_g3_ep8_excerpt"
    with pytest.raises(InputError, match="Add -u"):
        scales("unify", recording, tmp_path, "-r", 4)
    assert scales("unify", recording, tmp_path, "-r", 4, "-u") == 1  # it has ranks 0 and 1 only
    nodes = read_measurements(tmp_path, name(0, 4)).nodes
    assert {len(node.outputs) for module, node in nodes.items() if module.endswith("moe_op")} == {33}

"""V4 and V4.1 bundles hold the source's tensors, and say where they do not."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kiln.core.bundle.deepseek_v4.gaudi_range import halve_codes, to_row_scales
from kiln.core.bundle.deepseek_v4.view import view_of
from kiln.core.bundle.manifest import read_manifest
from kiln.core.bundle.verify import find_problems
from kiln.core.bundle.writing import holds_build
from kiln.core.checkpoint import streamed_file
from kiln.core.checkpoint.deepseek import shares
from kiln.core.checkpoint.deepseek.prepared import Prepared
from kiln.core.checkpoint.deepseek.sizes import weight_sizes
from kiln.core.errors import InputError, KilnError
from kiln.core.models.deepseek_v4 import V4Checkpoint
from support.deepseek_models import E8M0, FP8, make_rank_bundle, reported_changes, save_published
from support.edits import editing_json, editing_tensors, reseal

WQ_B = "layers.1.attn.wq_b.weight"


def as_bytes(tensors):
    return {name: (len(tensor), tensor.contiguous().view(torch.uint8).numpy().tobytes()) for name, tensor in tensors}


def dequantized(codes, exponents, side):
    scales = torch.kron(exponents.view(E8M0).float(), torch.ones(side, side))
    return codes.float() * scales[: len(codes), : codes.shape[1]]


@pytest.fixture
def source(deepseek, tmp_path):
    return shutil.copytree(deepseek.source("v4").folder, tmp_path / "source")


@pytest.mark.parametrize(
    ("version", "target", "tp", "pp"),
    [("v4", "gaudi3", 4, 1), ("v4", "gaudi3", 2, 2), ("v41", "gaudi3", 4, 1), ("v41", "gaudi2", 2, 2)],
)
def test_joining_the_ranks_gives_back_every_tensor(deepseek, version, target, tp, pp):
    bundle, stored = deepseek.bundle(version, target, tp, pp), deepseek.source(version).stored
    prepared = Prepared(bundle / "prepared")
    assert any(name.startswith("mtp.") for name in stored)
    assert as_bytes(prepared.joined()) == as_bytes(stored.items())
    assert find_problems(bundle) == []

    ranks = [prepared.rank(stage, rank) for stage in range(pp) for rank in range(tp)]
    held = [spec.original_shape for rank in ranks for name, spec in rank.specs.items() if name.endswith("_q16")]
    packed = sum(tensor.nbytes for tensor in stored.values() if tensor.dtype == torch.int8)
    assert sum(count * rows * columns for count, rows, columns in held) == 2 * packed
    assert not [name for rank in ranks for name in rank.specs if ".experts.0." in name]


def test_transformers_names_and_float_scales_are_read_and_unknown_tensors_kept(deepseek, source, tmp_path):
    stored = deepseek.source("v4").stored | {"adapter.table": torch.arange(6)}
    stored |= {"layers.1.attn.wq_b.scale": stored["layers.1.attn.wq_b.scale"].float()}
    with editing_tensors(source) as tensors:
        tensors["adapter.table"] = stored["adapter.table"]
        tensors["model.layers.1.self_attn.q_b_proj.weight"] = tensors.pop(WQ_B)
        tensors["model.layers.1.self_attn.q_b_proj.weight_scale_inv"] = tensors.pop(WQ_B[:-6] + "scale").float()
    bundle = make_rank_bundle(source, tmp_path / "bundle", "gaudi3", tp=2)
    assert as_bytes(Prepared(bundle / "prepared").joined()) == as_bytes(stored.items())


def test_halving_rounds_each_code_as_torch_does():
    codes = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8).view(FP8)
    halved = halve_codes(codes, torch.ones(1, 1, dtype=torch.bool), (1, 256))
    assert halved.view(torch.uint8).equal((codes.float() / 2).to(FP8).view(torch.uint8))
    assert int((2 * halved.float() != codes.float()).sum()) == 16


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 2), (4, 1)])
def test_for_gaudi2_the_report_lists_exactly_the_values_that_changed(deepseek, tp, pp):
    published, bundle = deepseek.source("v4"), deepseek.bundle("v4", "gaudi2", tp, pp)
    joined, changes = dict(Prepared(bundle / "prepared").joined()), reported_changes(bundle)
    matrices = [name for name, tensor in published.stored.items() if tensor.dtype == FP8]
    for name in matrices:
        before, after = published.values[name], dequantized(joined[name], joined[name[:-6] + "scale"], 128)
        assert joined[name].float().abs().max() <= 240
        assert changes.check(name, before, after)
    assert 0 < changes.report["changed"] < changes.report["values"] / 500
    assert max(published.stored[name].float().abs().max() for name in matrices) > 240


def test_sidecars_hold_row_scaled_copies_and_the_report_their_changes(deepseek):
    published, bundle = deepseek.source("v41"), deepseek.bundle("v41", "gaudi2", 2, 2)
    changes = reported_changes(bundle)

    def joined(sidecar, name, axis):
        files = [load_file(bundle / f"prepared/sidecars/{sidecar}/pp0-tp{rank}.safetensors") for rank in range(2)]
        parts = [(file[f"{name}.weight"].view(FP8).float(), file[f"{name}.channel_scale"]) for file in files]
        assert all(codes.abs().max() <= 240 for codes, _ in parts)
        values = [(q * scales).mT.flatten(0, 1) if q.ndim == 3 else q * scales.T for q, scales in parts]
        return torch.cat(values, axis)

    for sidecar, leaf, axis in (
        ("attention_dense_fp8", "wq_b", 0),
        ("attention_dense_fp8", "wo_b", 1),
        ("wo_a_fp8", "wo_a", 0),
    ):
        name = f"layers.0.attn.{leaf}"
        before, after = published.values[f"{name}.weight"], joined(sidecar, name, axis)
        assert (before - after).norm() < 1e-4 * before.norm()
        assert changes.check(f"{name}.weight", before, after)
    assert changes.report["changed"] > 0


def test_a_row_scale_is_the_least_power_of_two_that_fits_and_subnormals_vanish():
    codes, scales = to_row_scales(torch.tensor([[240.0, 2**-6], [-240.5, 2**-6], [0, 0], [15, -(2**-11)]]))
    assert scales.flatten().tolist() == [1, 2, 1, 2**-4]
    assert codes.float().tolist() == [[240, 2**-6], [-120, 0], [0, 0], [240, 0]]
    assert codes.view(torch.uint8)[3, 1] == 0  # not minus zero


def test_engram_shards_point_at_each_ranks_rows(deepseek, tmp_path):
    bundle, name = deepseek.bundle("v41", "gaudi2", 2, 2), "layers.4.engram.embed.weight"
    table, stop = deepseek.source("v41").stored[name].view(torch.uint8), 0
    for rank in range(2):
        shard = json.loads((bundle / f"prepared/engram-tp{rank}.json").read_text())["tables"][name]
        with Path(shard["file"]).open("rb") as file:
            found = os.pread(file.fileno(), shard["shard_bytes"], shard["shard_offset"])
        start, stop = stop, stop + sum(shard["head_sizes"])
        assert found == table[start:stop].numpy().tobytes()
    assert holds_build(bundle, "key") and holds_build(shutil.copytree(bundle, tmp_path / "moved"), "key", bundle)
    assert not holds_build(tmp_path / "moved", "key") and not holds_build(bundle, "key", None)


def test_a_bundle_without_an_address_names_no_path_and_is_served_from_a_view(deepseek, tmp_path):
    bundle = make_rank_bundle(deepseek.source("v41").folder, tmp_path / "bundle", address=None)
    assert holds_build(bundle, "key", None) and not holds_build(bundle, "key")
    assert not [path for path in bundle.rglob("*.json") if str(tmp_path) in path.read_text()]
    shard = json.loads((view_of(bundle, tmp_path, check_files=True) / "prepared/engram-tp0.json").read_text())
    assert {table["file"] for table in shard["tables"].values()} == {f"{bundle}/prepared/engram.safetensors"}


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def take_other_rank(folder):
    shutil.copyfile(folder / "pp0-tp1.safetensors", folder / "pp0-tp0.safetensors")
    with editing_json(folder / "manifest.json") as manifest:
        manifest["rank_files"]["pp0-tp0"]["sha256"] = manifest["rank_files"]["pp0-tp1"]["sha256"]


def edit(file, **fields):
    def change(folder):
        with editing_json(folder / file) as document:
            document |= fields

    return change


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda folder: flip_last_bit(folder / "pp0-tp0.safetensors"), "pp0-tp0.safetensors does not match its hash"),
        (lambda folder: os.truncate(folder / "pp0-tp0.safetensors", 999), "is missing or cut short"),
        (lambda folder: flip_last_bit(folder / "sidecars/wo_a_fp8/pp0-tp0.safetensors"), "does not match its hash"),
        (take_other_rank, "belongs to another plan or rank"),
        (edit("manifest.json", tensor_parallel_size=4), "is not the plan of its manifest"),
        (edit("manifest.json", prepared_layout_version=3), "version"),
        (edit("config.json", bos_token_id=5), "config.json does not match its hash"),
        (edit("sidecars/engram_fp8/manifest.json", source_manifest_sha256=""), "made from other rank files"),
    ],
)
def test_loading_checks_the_manifest(deepseek, tmp_path, damage, complaint):
    folder = shutil.copytree(deepseek.bundle("v41", "gaudi2", 2, 2) / "prepared", tmp_path / "prepared")
    damage(folder)
    with pytest.raises(KilnError, match=complaint):
        prepared = Prepared(folder)
        prepared.rank(0, 0), list(prepared.sidecars(0, 0))


def test_verify_finds_a_value_out_of_range_though_the_bundle_was_resealed(deepseek, tmp_path):
    bundle = shutil.copytree(deepseek.bundle("v4", "gaudi2", 1, 1), tmp_path / "bundle")
    rank = Prepared(bundle / "prepared").rank(0, 0)
    with rank.path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\x78", rank.info[WQ_B].offset)
    assert "pp0-tp0.safetensors" in find_problems(bundle)[0]
    reseal(bundle)
    assert f"{WQ_B} holds NaN, or a value above 240" in find_problems(bundle)


def test_a_killed_build_goes_on_within_its_file_and_gives_the_same_bundle(deepseek, tmp_path, monkeypatch):
    source, folder, pieces = deepseek.source("v4").folder, tmp_path / "bundle", shares.SourceShare.pieces
    read = []
    monkeypatch.setattr(streamed_file, "ENTER_EVERY_BYTES", 1 << 16)
    monkeypatch.setattr(shares.SourceShare, "pieces", lambda self, name: read.append(name) or pieces(self, name))
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            make_rank_bundle(
                source, folder, "gaudi3", progress=lambda done, *_: done and os.kill(os.getpid(), signal.SIGKILL)
            )
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL and not folder.exists()

    make_rank_bundle(source, folder, "gaudi3")
    resumed, read[:] = len(read), []
    whole = make_rank_bundle(source, tmp_path / "whole", "gaudi3")
    assert 0 < resumed < len(read)
    assert read_manifest(folder).files == read_manifest(whole).files
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "whole"]


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        (WQ_B, None, "lacks the tensor layers.1.attn.wq_b.weight"),
        (WQ_B, lambda tensor: tensor[1:], r"config.json implies \[256, 64\]"),
        (WQ_B, lambda tensor: tensor.view(torch.uint8).fill_(0x7F).view(FP8), "holds NaN"),
        ("layers.1.attn.wq_b.scale", None, "lacks the tensor layers.1.attn.wq_b.scale"),
        ("layers.2.ffn.experts.3.w2.scale", lambda tensor: tensor[:, 1:], r"implies \[128, 4\]"),
        ("layers.2.ffn.experts.3.w2.scale", lambda tensor: tensor.view(torch.uint8).fill_(255).view(E8M0), "holds NaN"),
        ("layers.0.ffn.gate.tid2eid", lambda tensor: tensor + 1, "experts 0 to 7"),
    ],
)
def test_a_bad_tensor_is_named_and_no_bundle_is_left(source, tmp_path, name, change, complaint):
    with editing_tensors(source) as tensors:
        original = tensors.pop(name)
        tensors |= {name: change(original)} if change else {}
    with pytest.raises(InputError, match=complaint):
        make_rank_bundle(source, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"compress_ratios": [0, 4]}, "every layer needs"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"o_groups": 3}, "group"),
    ],
)
def test_a_bad_config_is_explained(source, fields, complaint):
    edit("config.json", **fields)(source)
    with pytest.raises(InputError, match=complaint):
        V4Checkpoint(source)


def test_sizes_that_do_not_fit_name_those_that_do(deepseek):
    v4, v41 = (V4Checkpoint(deepseek.source(version).folder).architecture for version in ("v4", "v41"))
    for architecture, sizes, complaint in (
        (v4, (3, False, 1), "sizes that fit: 1, 2, 4"),
        (v4, (2, True, 1), "Turn expert parallelism off"),
        (v41, (1, False, 4), "share a cache stay together. The sizes that fit: 1 to 3"),
    ):
        with pytest.raises(InputError, match=complaint):
            architecture.check_parallel_size(*sizes)


@pytest.mark.parametrize("version", ["v4", "v41"])
def test_the_config_alone_gives_the_text_models_size(deepseek, version):
    published = deepseek.source(version)
    sizes = weight_sizes(V4Checkpoint(published.folder).architecture.config)
    stored = sum(tensor.nbytes for name, tensor in published.stored.items() if not name.startswith("mtp."))
    assert sizes.card_bytes + sizes.host_bytes == pytest.approx(stored, rel=0.01)


def test_ragged_blocks_join_too(tmp_path):
    published = save_published(
        tmp_path / "source",
        hidden_size=160,
        q_lora_rank=136,
        moe_intermediate_size=192,
        num_hidden_layers=2,
        compress_ratios=[4, 0],
        num_hash_layers=1,
    )
    bundle = make_rank_bundle(published.folder, tmp_path / "bundle", "gaudi3", tp=2)
    assert as_bytes(Prepared(bundle / "prepared").joined()) == as_bytes(published.stored.items())

import json
import multiprocessing
import resource
import shutil
import signal

import pytest
import torch

from kiln.core.bundle.manifest import read_manifest
from kiln.core.bundle.verify import find_problems
from kiln.core.bundle.writing import holds_build
from kiln.core.checkpoint import shard_writer
from kiln.core.disk.files import atomic_folder, folder_sha256
from kiln.core.errors import InputError, WriteError
from kiln.core.numerics.scale_methods import SCALE_METHODS
from support.bundles import make_bundle, make_until_killed
from support.edits import all_tensors, editing_json, editing_tensors
from support.tiny_models import family_cases, save_tiny_model

FP8 = torch.float8_e4m3fn


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


@pytest.mark.parametrize("family", family_cases())
def test_every_family_gives_a_sound_bundle(tiny_source, tmp_path, family):
    bundle = make_bundle(tiny_source(family), tmp_path / "bundle", block_names=())
    assert find_problems(bundle) == []
    matrices = {name for name, tensor in all_tensors(bundle).items() if tensor.ndim > 1 and tensor.dtype != FP8}
    left = ["embed_tokens", "lm_head", "gate", "router.layer", "kv_b_proj"]
    left += ["q_a_proj", "kv_a_proj_with_mqa"] if family == "deepseek_v3" else []  # fused in a class that INC skips
    assert all(name.removesuffix(".weight").endswith(tuple(left)) for name in matrices)


@pytest.mark.parametrize("method", SCALE_METHODS)
def test_weights_are_the_nearest_fp8_under_every_scale_method(tiny_source, tmp_path, method):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", scale_method=method)
    source, stored = all_tensors(tiny_source()), all_tensors(bundle)
    converted = [name for name in source if stored[name].dtype == FP8]
    assert len(converted) == 14
    for name in converted:
        assert same_bits(stored[name], (source[name].float() * (1 / stored[f"{name}_scale"])).clamp(-240, 240).to(FP8))
    assert find_problems(bundle) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_what_need_not_change_stays_as_it_was(tmp_path, dtype):
    source = save_tiny_model(tmp_path / "source", "qwen2", dtype=dtype)
    with editing_tensors(source) as tensors:
        tensors["mtp.0.proj.weight"] = torch.randn(3, 5)
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(8, dtype=torch.float64)
        tensors["vision.ids"], tensors["flag"], tensors["nothing"] = torch.arange(4), torch.tensor(True), torch.ones(0)
    with editing_json(source / "config.json") as config:
        config["team_note"] = {"kept": "ü"}
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("{{ tools }}")
    bundle = make_bundle(source, tmp_path / "bundle", block_names=("layers.1.mlp",))

    stored = all_tensors(bundle)
    changed = {name for name, tensor in tensors.items() if not same_bits(tensor, stored[name])}
    assert changed == {name for name in tensors if name.endswith("_proj.weight") and "layers.1.mlp" not in name}
    written = json.loads((bundle / "config.json").read_text())
    assert "model.layers.1.mlp.up_proj" in written.pop("quantization_config")["ignore"]
    assert written == config
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "generation_config.json",
        "additional_chat_templates/tools.jinja",
    ):
        assert (bundle / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("difference", [0, 1])
def test_a_tied_head_is_left_out_only_if_it_is_a_duplicate(own_source, tmp_path, difference):
    source = own_source("gemma")
    with editing_tensors(source) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + difference
    assert ("lm_head.weight" in all_tensors(make_bundle(source, tmp_path / "bundle"))) == bool(difference)


def test_nan_in_a_tensor_that_is_only_copied_stops_the_run(own_source, tmp_path):
    source = own_source()
    with editing_tensors(source) as tensors:
        tensors["mtp.weight"] = torch.tensor([1, torch.nan])
    with pytest.raises(InputError, match=r"mtp\.weight holds NaN"):
        make_bundle(source, tmp_path / "out" / "bundle")
    assert not list((tmp_path / "out").iterdir())


def test_the_same_inputs_give_the_same_bytes(tiny_source, tmp_path):
    first = folder_sha256(make_bundle(tiny_source("mixtral"), tmp_path / "bundle", tp=2, rank_files=True))
    shutil.rmtree(tmp_path / "bundle")
    assert folder_sha256(make_bundle(tiny_source("mixtral"), tmp_path / "bundle", tp=2, rank_files=True)) == first


def test_a_moved_bundle_is_sound_and_is_the_same_model(tiny_source, tmp_path):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle")
    assert holds_build(bundle, "key") and not holds_build(bundle, "other")
    moved, elsewhere = bundle.rename(tmp_path / "moved"), make_bundle(tiny_source(), tmp_path / "elsewhere")
    assert find_problems(moved) == []
    assert read_manifest(moved).model_fingerprint == read_manifest(elsewhere).model_fingerprint


def test_a_bundle_names_only_the_address_that_it_is_given(tiny_source, tmp_path):
    final = tmp_path / "final"
    beside = make_bundle(tiny_source(), tmp_path / "beside", address=final)
    nowhere = make_bundle(tiny_source(), tmp_path / "nowhere", address=None)
    for bundle, prefix in ((beside, f"{final}/"), (nowhere, "")):
        for config in ("maxabs_quant_g2.json", "maxabs_measure_g2.json"):
            assert json.loads((bundle / "inc" / config).read_text())["dump_stats_path"] == f"{prefix}inc/g2/inc_output"
    assert [holds_build(beside, "key", address) for address in (final, None, ...)] == [True, False, False]
    assert [holds_build(nowhere, "key", address) for address in (final, None, ...)] == [False, True, False]


@pytest.mark.parametrize(("is_bundle", "name"), [(False, "notes.txt"), (True, "notes.txt"), (True, "inc/g2/card.json")])
def test_a_folder_with_the_users_files_is_never_replaced(tiny_source, tmp_path, is_bundle, name):
    folder = make_bundle(tiny_source(), tmp_path / "out") if is_bundle else tmp_path
    (folder / name).write_text("mine")
    before = folder_sha256(folder)
    with pytest.raises(InputError, match=r"[Cc]hoose a new folder"):
        make_bundle(tiny_source(), folder)
    assert folder_sha256(folder) == before


def test_a_second_writer_is_turned_away(tiny_source, tmp_path):
    with atomic_folder(tmp_path / "bundle"), pytest.raises(InputError, match="Another process is writing"):
        make_bundle(tiny_source(), tmp_path / "bundle")


class TestInterruptions:
    @pytest.fixture(autouse=True)
    def small_shards(self, monkeypatch):
        monkeypatch.setattr(shard_writer, "SHARD_BYTES", 20_000)

    @pytest.fixture
    def whole(self, tiny_source, tmp_path, small_shards):
        digests = folder_sha256(make_bundle(tiny_source(), tmp_path / "bundle"))
        shutil.rmtree(tmp_path / "bundle")
        return digests

    def finish(self, source, tmp_path, whole):
        """Returns how many tensors were not made again."""
        assert not (tmp_path / "bundle").exists()
        counts = []
        bundle = make_bundle(source, tmp_path / "bundle", progress=lambda done, *_: counts.append(done))
        assert folder_sha256(bundle) == whole
        assert list(tmp_path.iterdir()) == [bundle]
        return counts[0]

    def killed(self, source, folder):
        child = multiprocessing.get_context("spawn").Process(
            target=make_until_killed, args=(source, folder, 20_000, 30)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL

    def out_of_room(self, source, folder):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)

        def shrink(done, *_):
            if done > 30:
                resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

        try:
            with pytest.raises(WriteError, match="Make room"):
                make_bundle(source, folder, progress=shrink)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    @pytest.mark.parametrize("mishap", ["killed", "out_of_room"])
    def test_writing_goes_on_where_it_stopped(self, tiny_source, tmp_path, whole, mishap):
        getattr(self, mishap)(tiny_source(), tmp_path / "bundle")
        assert self.finish(tiny_source(), tmp_path, whole) > 15

    def test_a_shard_that_did_not_reach_the_disk_is_written_again(self, tiny_source, tmp_path, whole):
        self.out_of_room(tiny_source(), tmp_path / "bundle")
        (shard,) = (tmp_path / ".bundle.partial").glob("model-00001-*")
        shard.write_bytes(bytes(shard.stat().st_size))
        assert self.finish(tiny_source(), tmp_path, whole) == 0

    def test_shards_of_another_build_are_not_taken_over(self, tiny_source, tmp_path, whole):
        self.out_of_room(tiny_source(), tmp_path / "bundle")
        with editing_json(tmp_path / ".bundle.partial" / ".written.json") as ledger:
            ledger["key"] = "another"
        assert self.finish(tiny_source(), tmp_path, whole) == 0

    def test_ctrl_c_leaves_the_earlier_bundle_and_nothing_else(self, tiny_source, tmp_path, whole):
        def interrupt(done, *_):
            if done > 30:
                raise KeyboardInterrupt

        bundle = make_bundle(tiny_source(), tmp_path / "bundle")
        with pytest.raises(KeyboardInterrupt):
            make_bundle(tiny_source(), bundle, target="gaudi3", progress=interrupt)
        assert folder_sha256(bundle) == whole
        assert list(tmp_path.iterdir()) == [bundle]

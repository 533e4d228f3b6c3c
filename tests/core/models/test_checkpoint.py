import json

import psutil
import pytest
import torch
from safetensors.torch import save_file

from kiln.core.checkpoint.digests import hash_files
from kiln.core.checkpoint.files import WEIGHTS_INDEX
from kiln.core.checkpoint.source import locate_model
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.planning.inputs import find_inputs
from kiln.core.recipe import Recipe
from kiln.tasks.plan import make_plan
from support.bundles import FOUR_BITS, make_bundle
from support.edits import all_tensors, editing_json, editing_tensors
from support.tiny_models import save_tiny_model


@pytest.fixture
def sharded(tmp_path):
    return save_tiny_model(tmp_path / "sharded", max_shard_size="60KB")


def test_shards_read_as_one_file_does(tiny_source, sharded):
    tensors = Checkpoint(sharded).tensors
    assert len(tensors.files) > 2
    torch.testing.assert_close({name: tensors.read(name) for name in tensors.info}, all_tensors(tiny_source()))


@pytest.mark.parametrize("path", ["../outside.safetensors", "/outside.safetensors", "sub/x.safetensors", "..", "", 7])
def test_the_index_cannot_lead_outside_the_folder(sharded, path):
    save_file({"secret": torch.ones(1)}, sharded.parent / "outside.safetensors")
    with editing_json(sharded / WEIGHTS_INDEX) as index:
        index["weight_map"]["secret"] = path
    with pytest.raises(InputError, match="not a file in its own folder"):
        Checkpoint(sharded)


def test_a_tensor_that_only_the_index_has_is_missed(sharded):
    with editing_json(sharded / WEIGHTS_INDEX) as index:
        index["weight_map"]["mtp.weight"] = index["weight_map"]["lm_head.weight"]
    with pytest.raises(InputError, match=r"lacks mtp\.weight"):
        Checkpoint(sharded)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", None], ids=["empty", "pointer", "cut"])
def test_a_broken_weights_file_is_named(own_source, content):
    path = own_source() / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100] if content is None else content)
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read.*fetch it again"):
        Checkpoint(path.parent)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 256}, r"gate_proj.*config\.json implies \[512, 64\]"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"model_type": "my_own"}, r"'my_own', which transformers .* does not know"),
        ({"num_hidden_layers": 10**9, "model_type": "qwen3"}, "num_hidden_layers 1,000,000,000; Kiln takes 1 to"),
        ({"num_attention_heads": 10**9}, "num_attention_heads .* Kiln takes 1 to"),
        ({"num_experts": 10**6, "model_type": "qwen3_moe"}, "num_experts .* Kiln takes 1 to"),
        ({"num_experts": 4000, "num_hidden_layers": 999, "model_type": "qwen3_moe"}, "over 200,000 experts"),
        ({"decoder_sparse_step": 0, "model_type": "qwen3_moe"}, "decoder_sparse_step 0"),
        ({"hidden_size": "wide"}, "not a valid llama config"),
        ({"quantization_config": {"quant_method": "awq"}}, r"\(AWQ\).*Give the BF16"),
        ({"quantization_config": {"quant_method": "gptq"}}, r"\(GPTQ\).*Give the BF16"),
        ({"quantization_config": "yes"}, "already quantized"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(own_source, change, message):
    folder = own_source()
    with editing_json(folder / "config.json") as config:
        config |= change
    with pytest.raises(InputError, match=message):
        Checkpoint(folder)


def test_four_bits_are_no_source(tiny_source, tmp_path):
    (folder := make_bundle(tiny_source(), tmp_path / "four", **FOUR_BITS)).joinpath("manifest.json").unlink()
    with pytest.raises(InputError, match="int4"):
        make_plan(find_inputs(Recipe(model=str(folder))))


def test_a_config_saved_by_a_windows_editor_reads_the_same(own_source):
    path = own_source() / "config.json"
    clean = json.loads(path.read_text())
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Checkpoint(path.parent).architecture.raw_config == clean


def test_the_family_comes_from_the_config_and_not_from_the_name(own_source):
    folder = own_source("llama")
    assert Checkpoint(folder.rename(folder.with_name("Mixtral-8x7B"))).architecture.experts == ()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "sizes"), [(9, 3, [1, 3]), (32, 8, [1, 2, 4, 8, 16, 32]), (12, 4, [1, 2, 4, 12])]
)
def test_parallel_sizes_are_those_that_vllm_accepts(heads, kv_heads, sizes):
    shape = {"hidden_size": 64 * heads, "intermediate_size": 1536, "num_key_value_heads": kv_heads}
    architecture = Architecture({"model_type": "llama", "num_attention_heads": heads, **shape})
    assert architecture.parallel_sizes() == sizes
    with pytest.raises(InputError, match=f"sizes that fit: {', '.join(map(str, sizes))}"):
        architecture.check_parallel_size(5, False)
    with pytest.raises(InputError, match="no experts"):
        architecture.check_parallel_size(1, True)
    with pytest.raises(InputError, match="1 to 32"):
        architecture.check_parallel_size(1, False, stages=33)


def test_a_model_that_is_not_there_is_named(tmp_path):
    (tmp_path / "file").touch()
    for model, message in (
        (tmp_path / "gone", "was not found"),
        (tmp_path, "no config"),
        (tmp_path / "file", "is a file"),
    ):
        with pytest.raises(InputError, match=message):
            locate_model(str(model))


def test_hashes_are_remembered_until_the_file_changes(own_source, tmp_path):
    folder = own_source()
    paths = {"weights": folder / "model.safetensors"}
    first, remembered = hash_files(paths, tmp_path / "memory")
    assert not remembered
    assert hash_files(paths, tmp_path / "memory") == (first, True)
    with editing_tensors(folder) as tensors:
        tensors["model.norm.weight"][0] = 3
    assert hash_files(paths, tmp_path / "memory")[0] != first


def test_a_note_with_a_changed_digit_is_not_trusted(tmp_path):
    (tmp_path / "file").write_text("weights")
    right, _ = hash_files({"file": tmp_path / "file"}, tmp_path / "memory")
    (note,) = (tmp_path / "memory").iterdir()
    note.write_text(f"{int(right['file'][0], 16) ^ 1:x}{note.read_text()[1:]}")
    assert hash_files({"file": tmp_path / "file"}, tmp_path / "memory") == (right, False)
    assert hash_files({"file": tmp_path / "file"}, tmp_path / "memory") == (right, True)


def test_many_tensors_take_no_descriptors_and_no_more_addresses_than_their_size(tmp_path):
    save_file({f"w{number}": torch.full((8192,), float(number)) for number in range(2000)}, tmp_path / "a.safetensors")
    files, process = TensorFiles(tmp_path), psutil.Process()
    before = process.memory_info().vms, process.num_fds()
    held = [files.read(f"w{number}") for number in range(2000)]
    assert [int(tensor[-1]) for tensor in held] == list(range(2000))
    assert process.memory_info().vms - before[0] < 4 * 2000 * 8192 * 4 and process.num_fds() == before[1]
    del held
    assert not any("a.safetensors" in region.path for region in process.memory_maps())

"""A folder as trainers and converters leave it gives the model that vLLM would serve, or a refusal with its cause."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from kiln.api import load_recipe
from kiln.core.checkpoint.source import locate_model
from kiln.core.errors import InputError
from kiln.core.models.importing import import_model
from kiln.core.planning.inputs import find_inputs
from kiln.tasks.plan import make_plan
from support.edits import all_tensors, editing_json, editing_tensors
from support.tiny_models import FAMILIES, save_tiny_model, tiny_tokenizer, whole_model

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def imported(tmp_path):
    return lambda folder: import_model(locate_model(str(folder)), tmp_path / "cache")[0].checkpoint


def assert_holds(checkpoint, expected):
    found = {name: checkpoint.tensors.read(name) for name in checkpoint.tensors.info}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def renamed(pattern):
    def change(folder):
        with editing_tensors(folder) as tensors:
            new = {pattern(name): tensors.pop(name) for name in list(tensors)}
            tensors |= new

    return change


def configured(**keys):
    def change(folder):
        with editing_json(folder / "config.json") as config:
            config |= keys

    return change


def with_tensors(**more):
    def change(folder):
        with editing_tensors(folder) as tensors:
            tensors |= more

    return change


def in_shards(folder, keep=False):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with_tensors(**{HEAD: torch.ones(320, 64)})(folder) if keep else (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")


def without_index(folder, keep=False):
    in_shards(folder, keep)
    (folder / "model.safetensors.index.json").unlink()


def pickled(folder, **options):
    torch.save(all_tensors(folder), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    torch.save({"rate": 1}, folder / "training_args.bin")


def pickled_shards(folder):
    tensors, weight_map = all_tensors(folder), {}
    for number, name in enumerate(tensors):
        weight_map[name] = f"pytorch_model-{number:05}.bin"
        torch.save({name: tensors[name]}, folder / weight_map[name])
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def beside_mistrals_own(folder, factor=1):
    save_file({"norm.weight": factor * all_tensors(folder)["model.norm.weight"]}, folder / "consolidated.safetensors")


def with_index_of(file):
    return lambda folder: (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {HEAD: file}}))


def with_code(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(b"cos\nmkdir\n(V" + bytes(folder / "ran") + b"\ntR.")


def with_new_token(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([*(f"<extra{number}>" for number in range(62)), "<|user|>"])
    tokenizer.save_pretrained(folder)


SAME_MODEL = {
    "a stale single file": lambda folder: in_shards(folder, keep=True),
    "shards without an index": without_index,
    "pickled": pickled,
    "pickled long ago": lambda folder: pickled(folder, _use_new_zipfile_serialization=False),
    "pickled shards": pickled_shards,
    "a stale pickle": lambda folder: (folder / "pytorch_model.bin").write_bytes(pickle.dumps({})),
    "DDP and torch.compile": renamed(lambda name: f"module._orig_mod.{name}"),
    "activation checkpointing": renamed(lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")),
    "peft after merging": renamed(lambda name: f"base_model.model.{name}"),
    "no prefix": renamed(lambda name: name.removeprefix("model.")),
    "a pad token beyond the embedding": configured(pad_token_id=320),
    "Mistral's own format beside it": beside_mistrals_own,
    "both spellings of one rope": configured(rope_scaling={"type": "default"}, rope_theta=10000.0),
}
REFUSED = {
    "a stale index": (with_index_of("model-1.safetensors"), "If model.safetensors is the model, remove the index"),
    "two saves": (lambda folder: without_index(folder, keep=True), "in both .* Remove the files that are not"),
    "another model in Mistral's format": (lambda folder: beside_mistrals_own(folder, 2), "holds two models"),
    "a pickle with code": (with_code, "holds more than tensors"),
    "left over from QLoRA": (configured(quantization_config={"quant_method": "bitsandbytes"}), "Remove that key"),
    "left over from FP8": (configured(quantization_config={"quant_method": "fp8"}), "no weight is quantized"),
    "left over from llm-compressor": (configured(compression_config={"format": "dense"}), "has a compression_config"),
    "a value head": (with_tensors(**{"v_head.summary.weight": torch.ones(1, 64)}), "holds v_head.* extra head"),
    "a layer too many": (configured(num_hidden_layers=1), "Correct num_hidden_layers"),
    "a layer too few": (configured(num_hidden_layers=3), "lacks the tensor model.layers.2"),
    "an unannounced bias": (with_tensors(**{"model.layers.0.mlp.up_proj.bias": torch.ones(128)}), "mlp_bias"),
    "no head": (renamed(lambda name: name.replace(HEAD, "rotary_emb.inv_freq")), "set tie_word_embeddings to true"),
    "added tokens": (configured(vocab_size=300), "set vocab_size to 320"),
    "a template beyond the embedding": (with_new_token, "token 320, but .* resize_token_embeddings"),
    "unmerged": (renamed(lambda name: name.replace("q_proj.", "q_proj.base_layer.")), "merge_and_unload"),
    "ungathered": (with_tensors(**{HEAD: torch.ones(0)}), "ZeRO-3"),
    "a classifier": (configured(architectures=["LlamaForSequenceClassification"]), "writes no text"),
    "a renamed class": (configured(architectures=["FSDPLlamaForCausalLM"]), "set architectures to"),
    "pooling": (lambda folder: (folder / "modules.json").write_text('[{"type": "models.Pooling"}]'), "embedding model"),
    "a key that only vLLM reads": (configured(is_causal=False), "sets is_causal"),
    "a hidden rope_theta": (configured(rope_scaling={"type": "linear", "factor": 2.0}), "rope_theta it hides"),
}


@pytest.mark.parametrize("case", SAME_MODEL)
def test_the_same_model_saved_otherwise(case, own_source, tiny_source, imported):
    SAME_MODEL[case](folder := own_source())
    before = sorted(folder.iterdir())
    assert_holds(checkpoint := imported(folder), all_tensors(tiny_source()))
    assert checkpoint.architecture.config.pad_token_id is None and checkpoint.load_tokenizer().chat_template
    assert not list(checkpoint.folder.glob("consolidated*")) and sorted(folder.iterdir()) == before


@pytest.mark.parametrize("case", REFUSED)
def test_the_plan_refuses_and_names_the_cause(case, own_source, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    change, message = REFUSED[case]
    change(folder := own_source())
    with pytest.raises(InputError, match=message):
        make_plan(find_inputs(load_recipe(model=folder, until="plan")))
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_own_names_and_stacked_experts(family, tiny_source, tmp_path, imported):
    model = whole_model(tiny_source(family)).bfloat16()
    model.save_pretrained(folder := tmp_path / "model", save_original_format=False)
    expected = {name: tensor.to(model.dtype) for name, tensor in all_tensors(tiny_source(family)).items()}
    checkpoint = imported(folder)
    found = {name: checkpoint.tensors.read(name).to(model.dtype) for name in checkpoint.tensors.info}
    expected = {name: expected[name] for name in found} if family == "gemma4" else expected  # it drops unused ones
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("is_pickled", [True, False])
def test_a_stored_head_counts_though_the_config_says_tied(is_trained, is_pickled, tmp_path, imported):
    folder = save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    with editing_tensors(folder) as tensors:
        head = tensors[HEAD] = tensors[EMBEDDING] * (1 + is_trained)
    if is_pickled:
        pickled(folder)
    checkpoint = imported(folder)
    assert checkpoint.architecture.tied != is_trained
    assert torch.equal(checkpoint.tensors.read(checkpoint.head_weight), head)


def test_an_import_is_reused_until_its_source_or_its_files_change(own_source, tmp_path):
    pickled(folder := own_source())

    def load():
        return import_model(locate_model(str(folder)), tmp_path / "cache")

    (first, was_cached), (second, is_cached) = load(), load()
    assert (was_cached, is_cached, first.weights_key) == (False, True, second.weights_key)
    expected = all_tensors(first.checkpoint.folder)
    with_tensors(**{HEAD: expected[HEAD] * 2})(first.checkpoint.folder)
    assert_holds(load()[0].checkpoint, expected)
    torch.save(changed := expected | {HEAD: expected[HEAD] * 3}, folder / "pytorch_model.bin")
    assert_holds((third := load()[0]).checkpoint, changed)
    assert third.weights_key != first.weights_key

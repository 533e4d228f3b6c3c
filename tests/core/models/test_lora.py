"""Kiln's merge of an adapter, beside peft's own."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.api import load_recipe
from kiln.core.errors import InputError
from kiln.core.models.importing import import_model
from kiln.core.planning.inputs import find_inputs
from kiln.tasks.plan import make_plan
from support.adapters import save_adapter
from support.edits import all_tensors, editing_json
from support.hub import COMMITS, running_hub
from support.tiny_models import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": ("llama", {}),
    "all linear layers": ("phi3", {"target_modules": "all-linear"}),
    "rsLoRA": ("llama", {"use_rslora": True}),
    "ranks by module": (
        "llama",
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.down_proj": 20, "proj": 99}},
    ),
    "saved modules": ("llama", {"modules_to_save": [*ENDS, "norm"]}),
    "added tokens": ("llama", {"modules_to_save": ENDS, "vocabulary": 328}),
    "on the embedding and the head": ("llama", {"target_modules": ENDS}),
    "trained biases": ("qwen2", {"bias": "all"}),
    "pickled": ("llama", {"safe": False}),
    "a mixture of experts": ("mixtral", {"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["gate"]}),
}
TIED = {
    "neither end": {},
    "the head saved": {"modules_to_save": ["lm_head"]},
    "the embedding saved": {"modules_to_save": ["embed_tokens"]},
    "both kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "on the embedding": {"target_modules": ["embed_tokens"]},
    "on the head, with added tokens": {"target_modules": ["lm_head"], "vocabulary": 328},
    "on the embedding, the head saved": {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    "on the embedding, kept tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.fixture
def merged(tmp_path):
    def merged(adapter, **settings):
        source = find_inputs(load_recipe(model=adapter, **settings)).model
        return import_model(source, tmp_path / "cache")[0]

    return merged


@pytest.mark.parametrize("kind", KINDS)
def test_every_tensor_is_pefts(kind, tiny_source, tmp_path, merged):
    family, config = KINDS[kind]
    save_adapter(tiny_source(family), tmp_path / "adapter", **config).merge_and_unload().save_pretrained(
        tmp_path / "peft"
    )
    found, expected = all_tensors(merged(tmp_path / "adapter").checkpoint.folder), all_tensors(tmp_path / "peft")
    # peft rounds the product before it adds it, and Kiln only the sum: one step of BF16, of either.
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=2**-9)
    base = all_tensors(tiny_source(family))
    assert any(
        found[name].shape != tensor.shape or (found[name] - tensor).abs().max() > 0.05 for name, tensor in base.items()
    )


@pytest.mark.parametrize("case", TIED)
def test_on_a_tied_base_it_computes_what_was_trained(case, tmp_path, merged):
    base = save_tiny_model(tmp_path / "base", dtype=torch.float32, tie_word_embeddings=True)
    trained, text = save_adapter(base, tmp_path / "adapter", **TIED[case]), torch.arange(40)[None]
    ours = AutoModelForCausalLM.from_pretrained(merged(tmp_path / "adapter").checkpoint.folder)
    torch.testing.assert_close(ours(text).logits, trained(text).logits, rtol=1e-3, atol=1e-4)
    assert ours.config.tie_word_embeddings == (case == "neither end" or "kept tied" in case)


def test_the_adapters_tokenizer_replaces_the_bases(tiny_source, tmp_path, merged):
    save_adapter(tiny_source(), adapter := tmp_path / "adapter")
    before = merged(adapter)
    tiny_tokenizer("Mine").save_pretrained(adapter)
    after = merged(adapter)
    assert before.checkpoint.load_tokenizer().chat_template != after.checkpoint.load_tokenizer().chat_template == "Mine"
    assert before.weights_key == after.weights_key and before.tokenizer_key != after.tokenizer_key


def test_a_tokenizer_without_a_template_keeps_the_bases(tiny_source, tmp_path, merged):
    save_adapter(tiny_source(), adapter := tmp_path / "adapter")
    tiny_tokenizer(None).save_pretrained(adapter)
    assert merged(adapter).checkpoint.load_tokenizer().chat_template == tiny_tokenizer().chat_template


def test_a_config_beside_the_adapter_must_compute_as_the_bases(tiny_source, tmp_path, merged):
    save_adapter(tiny_source(), adapter := tmp_path / "adapter")
    shutil.copy(tiny_source() / "config.json", adapter)
    merged(adapter)
    with editing_json(adapter / "config.json") as config:
        config["rope_parameters"]["rope_theta"] = 5.0
    with pytest.raises(InputError, match="other rope_parameters"):
        merged(adapter)


def test_an_adapter_beside_weights_is_ambiguous_until_the_base_is_named(own_source, tmp_path, merged):
    save_adapter(folder := own_source(), tmp_path / "adapter")
    expected = merged(tmp_path / "adapter").weights_key
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match="ambiguous"):
        merged(folder)
    assert merged(folder, base=folder).weights_key == expected


def test_an_adapter_on_the_hub(tiny_source, tmp_path, monkeypatch, merged):
    save_adapter(tiny_source(), adapter := tmp_path / "adapter")
    with running_hub({path.name: path.read_bytes() for path in adapter.iterdir()}, tmp_path, monkeypatch):
        assert merged("acme/texts").weights_key == merged(adapter).weights_key
        assert find_inputs(load_recipe(model="acme/texts")).model.commit == COMMITS["main"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "is DoRA"),
        ({"peft_type": "IA3"}, "is IA3"),
        ({"init_lora_weights": "pissa"}, "initialised by pissa"),
        ({"target_parameters": ["experts.down_proj"]}, "stacked experts"),
        ({"use_next_years_idea": True}, "LoRA with use_next_years_idea"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"alpha_pattern": {"(": 1}}, "no valid lora_alpha or alpha_pattern"),
        ({"base_model_name_or_path": None}, "does not name its base model. Give --base"),
        ({"base_model_name_or_path": "/trainer/base"}, "adapter for /trainer/base.* --base names another"),
        ({"base_model_name_or_path": "wider"}, "do not fit that weight of the base"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(change, message, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    save_tiny_model(tmp_path / "wider", intermediate_size=256)
    save_adapter(tiny_source(), adapter := tmp_path / "adapter")
    with editing_json(adapter / "adapter_config.json") as config:
        config |= change
    with pytest.raises(InputError, match=message):
        make_plan(find_inputs(load_recipe(model=adapter)))


def test_only_an_adapter_has_a_base(tiny_source):
    with pytest.raises(InputError, match="is no adapter"):
        find_inputs(load_recipe(model=tiny_source(), base=tiny_source()))

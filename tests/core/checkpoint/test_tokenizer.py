"""Chats get their template's tokens wherever the checkpoint keeps it. For tekken.json, mistral-common is the judge."""

import json
from pathlib import Path

import pytest

from kiln.core.checkpoint.source import ModelSource
from kiln.core.data.rendering import Renderer
from kiln.core.data.rows import read_rows
from kiln.core.errors import InputError
from kiln.core.evaluation.tokenizer import load_tokenizer
from support.tiny_models import CHAT_TEMPLATE, tiny_tokenizer

USER = {"role": "user", "content": "Hello there, 12 cafés"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": {"type": "object"}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
RESULT = {"role": "tool", "content": "Rain", "tool_call_id": "abcdefghi"}
REQUESTS = [
    {"messages": [USER]},
    {"messages": [{"role": "system", "content": "Be brief."}, USER, {"role": "assistant", "content": "Hi."}, USER]},
    {"messages": [USER, {"role": "assistant", "tool_calls": [CALL]}, RESULT], "tools": TOOLS},
]


def renderer(folder):
    return Renderer(load_tokenizer(ModelSource(str(folder), None)))


@pytest.fixture(scope="module")
def small_tekken():
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    whole = json.loads((package / "data" / "tekken_240718.json").read_bytes())
    sizes = {"num_vocab_tokens": 1000, "default_vocab_size": 1000 + whole["config"]["default_num_special_tokens"]}
    return json.dumps({"config": whole["config"] | sizes, "vocab": whole["vocab"][:1000]})


@pytest.fixture
def mistral(small_tekken, tmp_path):
    (tmp_path / "tekken.json").write_text(small_tekken)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    return tmp_path


@pytest.mark.parametrize("beside", [[], ["tokenizer.json"], ["tokenizer.json", "chat_template.jinja"]], ids=str)
def test_a_checkpoint_with_tekken_gives_mistrals_own_tokens(beside, mistral):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    if beside:
        renderer(mistral).tokenizer.save_pretrained(mistral)
        if "chat_template.jinja" not in beside:
            (mistral / "chat_template.jinja").unlink()
    ours, theirs = renderer(mistral), MistralTokenizer.from_file(mistral / "tekken.json")
    for request in REQUESTS:
        expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(**request)).tokens
        assert ours.tokens(*read_rows(request)) == expected
    assert ours.tokens("Hello there") == theirs.instruct_tokenizer.tokenizer.encode("Hello there", bos=True, eos=False)


def test_a_template_that_cannot_be_derived_is_not_replaced_by_paragraphs(mistral, monkeypatch):
    generator = "mistral_common.integrations.chat_templates.chat_templates.convert_tokenizer_to_chat_template"
    monkeypatch.delattr(generator)  # as in an older mistral-common
    with pytest.raises(InputError, match="cannot be derived"):
        renderer(mistral)


def test_a_template_in_the_processors_file_is_used(tmp_path):
    tiny_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    ours = renderer(tmp_path)
    assert ours.tokenizer.decode(ours.tokens(*read_rows({"question": "Why?"}))) == "<s><|user|>Why?</s><|assistant|>"

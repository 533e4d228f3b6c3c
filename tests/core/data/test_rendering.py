import pytest
from tokenizers import processors

from kiln.core.data import chat_template
from kiln.core.data.chats import Chat, RowError
from kiln.core.data.rendering import NO_SYSTEM_ROLE, NO_TEMPLATE, Renderer
from kiln.core.errors import InputError
from support.tiny_models import CHAT_TEMPLATE, tiny_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Because."}
WITHOUT_BOS = CHAT_TEMPLATE.replace("{{ bos_token }}", "")


def rendered(row, template=CHAT_TEMPLATE, adds_bos=True):
    tokenizer = tiny_tokenizer(template)
    if not adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    return tokenizer.decode(Renderer(tokenizer).tokens(row))


def test_a_request_ends_with_the_generation_prompt(tokenizer):
    assert rendered(Chat([SYSTEM, USER])) == "<s><|system|>Be brief.</s><|user|>Why?</s><|assistant|>"
    served = tokenizer.apply_chat_template([SYSTEM, USER], add_generation_prompt=True, return_dict=True)
    assert Renderer(tokenizer).tokens(Chat([SYSTEM, USER])) == served["input_ids"]


def test_a_finished_conversation_does_not():
    assert rendered(Chat([USER, ANSWER])) == "<s><|user|>Why?</s><|assistant|>Because.</s>"


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize(("template", "start"), [(CHAT_TEMPLATE, "<s>"), (WITHOUT_BOS, "")])
def test_only_the_template_gives_a_chat_its_bos(template, start, adds_bos):
    assert rendered(Chat([USER]), template, adds_bos) == start + "<|user|>Why?</s><|assistant|>"


@pytest.mark.parametrize("text", ["Why?", "<s>Why?"])
def test_text_gets_one_bos_and_no_template(text):
    assert rendered(text) == "<s>Why?"


def test_a_model_that_never_sees_a_bos_gets_none():
    assert rendered("Why?", WITHOUT_BOS, adds_bos=False) == "Why?"
    assert rendered(Chat([USER]), WITHOUT_BOS, adds_bos=False) == "<|user|>Why?</s><|assistant|>"


def test_without_a_template_turns_become_paragraphs():
    assert rendered(Chat([SYSTEM, USER]), template=None) == "<s>Be brief.\n\nWhy?"


def test_a_template_without_a_system_role_gets_the_instructions_from_the_user():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHAT_TEMPLATE
    assert rendered(Chat([SYSTEM, USER]), strict) == "<s><|user|>Be brief.\n\nWhy?</s><|assistant|>"


def test_a_request_gives_tools_and_options_but_cannot_replace_the_template():
    options = {"enable_thinking": False, "chat_template": "replaced", "tokenize": True}
    chat = Chat([USER], [{"name": "weather"}], options)
    assert rendered(chat, "{{ tools[0].name }} {{ enable_thinking }}") == "weather False"


def test_half_an_emoji_is_replaced():
    assert rendered("cut \ud83d") == "<s>cut \ufffd"


def test_a_refused_chat_is_the_rows_fault_and_a_broken_template_the_models():
    with pytest.raises(RowError, match="refuses it") as caught:
        rendered(Chat([USER]), "{{ raise_exception('Roles must alternate') }}")
    assert caught.value.quote == "Roles must alternate"
    with pytest.raises(RowError, match="refuses it"):
        rendered(Chat([USER]), "{{ range(1000000) }}")
    with pytest.raises(InputError, match="chat template, line 1"):
        rendered(Chat([USER]), "{% for %}")


@pytest.mark.parametrize(
    ("template", "departures"),
    [
        (CHAT_TEMPLATE, set()),
        (None, {NO_TEMPLATE}),
        ("{{ raise_exception('No') if messages[0].role == 'system' }}" + CHAT_TEMPLATE, {NO_SYSTEM_ROLE}),
    ],
)
def test_no_fallback_from_a_template_is_silent(template, departures):
    renderer = Renderer(tiny_tokenizer(template))
    renderer.tokens(Chat([SYSTEM, USER]))
    assert renderer.departures == departures


def test_a_reply_follows_the_very_prompt_though_the_template_writes_a_past_turn_otherwise():
    thinks = CHAT_TEMPLATE.replace("<|assistant|>", "<|assistant|><think></think>")
    assert rendered(Chat([USER], reply=ANSWER), thinks) == "<s><|user|>Why?</s><|assistant|><think></think>Because.</s>"


def test_a_template_that_runs_on_is_stopped(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_STEPS", 10_000)
    with pytest.raises(InputError, match="runs for over 10,000 steps"):
        rendered(Chat([USER]), "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")

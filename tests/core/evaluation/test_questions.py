"""Which tokens of the held-out rows are judged."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.data.samples import Samples
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.disk.files import fingerprint
from kiln.core.evaluation.questions import Questions
from kiln.core.evaluation.suite import Suite
from kiln.core.numerics.intervals import mean_interval, one_of
from kiln.core.recipe import Benchmark
from support.tiny_models import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SYSTEM = {"role": "system", "content": "Be brief. " * 80}


def say(role, content):
    return {"role": role, "content": content}


def write(prompts, max_tokens):
    return [TOKENIZER.encode(f"Reply {n}.", add_special_tokens=False) for n in range(len(prompts))]


@pytest.fixture
def suite_of(tmp_path):
    def suite_of(chats, limit=2048, **keys):
        (file := tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        config = Benchmark(**keys)
        options = {"count": config.samples, "max_tokens": config.max_tokens, "held_out_budget": config.budget}
        return Questions(draw_samples(resolve_source(str(file)), TOKENIZER, **options), config, limit).suite(0, write)

    return suite_of


def counted(suite):
    return sorted(TOKENIZER.decode(text[start:]) for text, start in zip(suite.samples, suite.starts, strict=True))


def texts(rows):
    return Samples(rows, len(rows), len(rows), 0, 0, "")


def test_only_replies_count_and_they_are_logged_or_else_written(suite_of):
    logged = [SYSTEM, say("user", "A?"), say("assistant", "Before."), say("user", "B?"), say("assistant", "Logged.")]
    suite = suite_of([{"messages": logged}, {"messages": [SYSTEM, say("user", "C?")]}], long_samples=0)
    assert counted(suite) == ["Logged.</s>", "Reply 0."]
    assert all(TOKENIZER.decode(prompt).endswith("?</s><|assistant|>") for prompt in suite.prompts)
    assert all(request["messages"][-1]["role"] == "user" for request in suite.chats) and len(suite.chats) == 4


@pytest.mark.parametrize("turns", [1, 40, 3000])
def test_a_long_chat_keeps_its_system_prompt_and_its_end(suite_of, turns):
    earlier = [say(role, "and so on " * 50) for _ in range(turns) for role in ("user", "assistant")]
    suite = suite_of([{"messages": [SYSTEM, *earlier, say("user", "The last question?")]}], max_tokens=256)
    text = TOKENIZER.decode(suite.prompts[0])
    assert SYSTEM["content"] in text and text.endswith("The last question?</s><|assistant|>") and len(text) < 1000


def test_a_system_prompt_beyond_the_served_limit_still_leaves_the_question_and_the_reply(suite_of):
    suite = suite_of([{"messages": [SYSTEM, say("user", f"Question {n}?")]} for n in range(2)], limit=300)
    assert suite.context <= 300 and counted(suite) == ["Reply 0.", "Reply 1."] and len(suite.chats) == 2


def test_logged_calls_go_to_the_chat_endpoint_as_its_api_wants_them(suite_of):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    tools = [{"type": "function", "function": {"name": "f"}}]
    request = suite_of([{"messages": [say("user", "Go."), call, say("tool", "2")], "tools": tools}]).chats[2]
    (sent,) = request["messages"][1]["tool_calls"]
    assert sent["function"]["arguments"] == '{"a": 1}' and sent["id"] == request["messages"][2]["tool_call_id"]
    assert request["tools"] == tools


def test_a_template_that_rewrites_a_past_turn_is_judged_as_it_is_served(suite_of, monkeypatch):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    monkeypatch.setattr(TOKENIZER, "chat_template", template)
    suite = suite_of([{"messages": [SYSTEM, say("user", f"{n}?"), say("assistant", "Logged.")]} for n in range(2)])
    assert counted(suite) == ["Reply 0.", "Reply 1."] and SYSTEM["content"] in TOKENIZER.decode(suite.prompts[1])


def test_system_prompts_that_begin_with_a_name_fill_a_context_only_once(suite_of):
    chats = [{"messages": [say("system", f"{n}. " + SYSTEM["content"]), say("user", f"{n}?")]} for n in range(9)]
    assert TOKENIZER.decode(suite_of(chats).long_samples[0]).count(SYSTEM["content"]) == 1


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=6), min_size=1, max_size=12))
def test_every_context_counts_once(rows):
    suite = Questions(texts(rows), Benchmark(), 64).suite(0, write)
    pairs = zip(suite.samples, suite.starts, strict=True)
    scored = [tuple(text[: at + 1]) for text, start in pairs for at in range(start, len(text))]
    assert sorted(scored) == sorted({tuple(row[: at + 1]) for row in rows for at in range(1, len(row))})


@pytest.mark.parametrize(("rows", "lengths"), [(3, [35]), (25, [100, 100]), (200, [100] * 4)])
def test_no_text_is_repeated_to_fill_a_context(rows, lengths):
    samples = texts([[-1, -2, -3, -4, -5, *range(10 * row, 10 * row + 10)] for row in range(rows)])
    long = Questions(samples, Benchmark(continuation_tokens=8), 108).suite(0, write).long_samples
    assert [*map(len, long)] == lengths and len({token for text in long for token in text}) == sum(lengths)


@pytest.mark.parametrize(
    ("rows", "most", "sizes"), [(5, None, [5]), (99, None, [8, 16, 32]), (20, 99, [8, 16, 20]), (99, 2, [8])]
)
def test_the_rows_double_up_to_the_budget(rows, most, sizes):
    questions = Questions(texts([[n, n] for n in range(rows)]), Benchmark(samples=8, max_samples=most), 64)
    assert questions.sizes == sizes == [len(questions.suite(look, write).samples) for look in range(len(sizes))]


def test_repeated_looks_keep_the_95_percent():
    def is_ever_wrong(values, looks):
        with one_of(looks):
            found = [mean_interval(values[:size], np.ones(size)) for size in (8, 16, 32, 64)]
        return any(not one.low < 0 < one.high for one in found)

    source = random.Random(0)
    trials = [[source.gauss(0, 1) for _ in range(64)] for _ in range(1500)]
    assert np.mean([is_ever_wrong(v, 4) for v in trials]) < 0.055 < 0.1 < np.mean([is_ever_wrong(v, 1) for v in trials])


def test_a_suite_that_an_earlier_kiln_kept_has_the_same_fingerprint():
    fields = {"samples": [[1, 2]], "long_samples": [], "prompts": [[1]], "continuation_tokens": 2, "top": 1}
    assert Suite(**fields).fingerprint() == fingerprint(fields)

import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.core.data.chats import Chat, Prompt, RowError
from kiln.core.data.rows import read_rows

SYSTEM, USER, ANSWER = MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because."},
]
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": "Why?"},
    {"from": "gpt", "value": "Because."},
]
CHAT_SHAPES = {
    "messages": {"messages": MESSAGES},
    "bare list": MESSAGES,
    "capitals": {"Messages": [{"Role": turn["role"].upper(), "Content": turn["content"]} for turn in MESSAGES]},
    "system beside": {"system": "Be brief.", "messages": [USER, ANSWER]},
    "parts": {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES]},
    "prompt beside": {"prompt": "Why?", "prompt_id": "1", "messages": MESSAGES},
    "sharegpt": {"id": "1", "conversations": SHAREGPT},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": {}}}]
KEYS = st.sampled_from(
    [
        *("text", "prompt", "question", "system", "messages", "body", "tools", "role", "content", "tool_calls"),
        *("function", "model", "input", "output", "instruction", "response", "choices", "type", "completion"),
        *("history", "input_ids"),
    ]
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "user", "assistant", "{}", "[1]", USER]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("shape", CHAT_SHAPES)
def test_every_shape_of_chat(shape, save, read):
    assert read(save("chats.jsonl", (json.dumps(CHAT_SHAPES[shape]) + "\n") * 2)) == [Chat(MESSAGES)] * 2


@pytest.mark.parametrize("cell", [json.dumps(MESSAGES), MESSAGES], ids=["json", "as pandas writes it"])
@pytest.mark.parametrize("heading", ["messages", "prompt"])
def test_a_chat_in_a_csv_cell(heading, cell, save, read):
    assert read(save("chats.csv", pandas.DataFrame({heading: [cell]}).to_csv())) == [Chat(MESSAGES)]


def test_parquet_does_not_lend_one_message_the_keys_of_another(save, read):
    messages = [USER | {"name": "guest"}, ANSWER]
    assert read(save("chats.parquet", pandas.DataFrame({"messages": [messages]}).to_parquet())) == [Chat(messages)]


@pytest.mark.parametrize(
    ("record", "rows"),
    [
        (
            {"system_prompt": "Be brief.", "question": "Why?", "response": "Because."},
            [Chat([SYSTEM, USER], reply=ANSWER)],
        ),
        ({"System Prompt": "Be brief.", "QUESTION": "Why?"}, [Chat([SYSTEM, USER])]),
        ({"system_prompt": "", "question": "Why?"}, [Chat([USER])]),
        ({"system_prompt": float("nan"), "question": "Why?"}, [Chat([USER])]),
        ({"text": "\ufeff one\r\ntwo "}, ["one\ntwo"]),
        ({"model": "m", "prompt": "one "}, [Prompt("one ")]),
        ({"model": "m", "prompt": ["one", [7, 8]]}, [Prompt("one"), Prompt([7, 8])]),
        ({"prompt": ["one", "two"]}, ["one", "two"]),
        ({"url": "https://example.org/v1/images/a", "text": "one"}, ["one"]),
        ({"text": None, "prompt": "one"}, ["one"]),
        ({"id": 1, "text": " "}, []),
        ({"messages": [{"role": "user", "content": None}]}, []),
        ({"url": "/health", "body": None}, []),
        ({}, []),
    ],
)
def test_other_shapes(record, rows):
    assert read_rows(record) == rows


def test_a_named_column_wins():
    assert read_rows({"text": "one", "Review Body": "two"}, "review_body") == ["two"]
    assert read_rows({"text": "one", "chosen": MESSAGES}, "chosen") == [Chat(MESSAGES)]


def test_messages_reach_the_template_as_they_were_sent():
    turn = {"role": "user", "content": " two\r\nlines "}
    assert read_rows({"messages": [turn]}) == [Chat([turn])]


def test_text_parts_are_joined_and_an_image_keeps_its_place():
    parts = [
        {"type": "text", "text": "a"},
        {"type": "image_url", "image_url": {"url": "x"}},
        {"type": "text", "text": "b"},
    ]
    (chat,) = read_rows([{"role": "user", "content": parts}])
    assert chat.messages[0]["content"] == "a\nb" and chat.messages[0]["images"] == [[1, "x"]]


def test_tool_calls_get_parsed_arguments():
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    result = {"role": "tool", "content": "Rain", "tool_call_id": "c"}
    messages = [USER, {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    [chat] = read_rows({"messages": messages, "tools": TOOLS})
    assert chat.tools == TOOLS
    assert chat.messages[1]["tool_calls"] == [call | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    assert chat.messages[2] == result


@settings(max_examples=400)
@given(st.dictionaries(KEYS, json_values, max_size=4), st.dictionaries(KEYS, json_values, max_size=3))
def test_any_record_gives_rows_or_a_reason(record, turn):
    for candidate in (record, record | {"messages": [USER | turn]}):
        try:
            rows = read_rows(candidate)
        except RowError as reason:
            assert str(reason).endswith(".")
            continue
        for row in rows:
            assert not isinstance(row, Chat) or all(isinstance(message["content"], str) for message in row.messages)

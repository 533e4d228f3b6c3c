"""Logs and training sets as other tools write them give the tokens of the plain chat."""

import json

import pandas
import pytest

from kiln.core.data.rendering import Renderer
from kiln.core.data.rows import read_rows
from kiln.core.data.samples import Samples
from kiln.core.data.sampling import draw_samples, row_digest
from kiln.core.data.shapes import as_record
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError
from support.tiny_models import tiny_tokenizer

TOKENIZER = tiny_tokenizer(
    "{% for tool in tools or [] %}<tool>{{ tool.function.name }}{% endfor %}{% for message in messages %}"
    "<|{{ message.role }}|>{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %};{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
ASK, SAY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
FIND = {"name": "find", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FIND}]
CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"q": 1}'}}
REQUEST, CHOICES = {"model": "m", "messages": [ASK], "tools": TOOLS}, {"choices": [{"message": SAY}]}
ASKED = "<|user|>Why?;<|assistant|>"
ANSWERED, CALLED = ASKED + "Because.;", ASKED + '<call>find{"q": 1};'
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Because."}]}
OBSERVED = {"traceId": "t", "type": "GENERATION"}
RECORDS = {
    "batch": ({"custom_id": "1", "url": "/v1/chat/completions", "body": REQUEST}, "<tool>find" + ASKED),
    "proxy": ({"request": {"body": json.dumps(REQUEST)}, "response": {"body": CHOICES}}, "<tool>find" + ANSWERED),
    "failed": ({"request": REQUEST, "response": {"error": {"message": "Busy"}}}, "<tool>find" + ASKED),
    "ends in a reply": ({"model": "m", "messages": [ASK, SAY]}, ANSWERED + "<|assistant|>"),
    "litellm spend": (
        {"call_type": "acompletion", "messages": {}, "proxy_server_request": REQUEST, "response": CHOICES},
        "<tool>find" + ANSWERED,
    ),
    "litellm callback": (
        {
            "call_type": "completion",
            "messages": [ASK],
            "model_parameters": {"tools": TOOLS},
            "response": {"choices": [{"message": {"role": "assistant", "content": None, "tool_calls": [CALL]}}]},
        },
        "<tool>find" + CALLED,
    ),
    "litellm text": (
        {"call_type": "atext_completion", "messages": "Once ", "response": {"choices": [{"text": "more "}]}},
        "<s>Once more ",
    ),
    "langfuse": (OBSERVED | {"input": [ASK], "output": SAY}, ANSWERED),
    "langfuse request": (
        OBSERVED | {"input": {"messages": [ASK], "tools": TOOLS}, "output": "Because."},
        "<tool>find" + ANSWERED,
    ),
    "langfuse tools": (OBSERVED | {"input": [ASK, {"role": "tool", "content": TOOLS[0]}]}, "<tool>find" + ASKED),
    "responses": (
        {"request": {"model": "m", "input": "Why?", "text": {"verbosity": "low"}}, "response": {"output": [SAID]}},
        "<s>" + ANSWERED,
    ),
    "anthropic": (
        {
            "request": {
                "system": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}],
                "messages": [ASK],
            },
            "response": {"role": "assistant", "content": [{"type": "tool_use", "name": "find", "input": {"q": 1}}]},
        },
        "<|system|>Be brief.;" + CALLED,
    ),
    "token ids": ({"input_ids": [0, 66, 1, 1], "attention_mask": [1, 1, 0, 0]}, "<s>a"),
    "alpaca": ({"instruction": "Why?", "input": "", "output": "Because."}, ANSWERED),
    "alpaca in full": (
        {"system": "Be brief.", "history": [["Why?", "Because."]], "instruction": "Add", "input": "1, 2", "output": 3},
        "<|system|>Be brief.;" + ANSWERED + "<|user|>Add\n1, 2;<|assistant|>3;",
    ),
    "input and output": ({"input": "Why?", "output": "Because."}, ANSWERED),
    "question and answer": ({"question": "Why?", "answer": "Because."}, ANSWERED),
    "prompt and response": ({"prompt": "Why?", "response": "Because."}, ANSWERED),
    "prompt and completion": ({"prompt": "The sky is", "completion": " blue."}, "<s>The sky is blue."),
    "the same as messages": ({"prompt": [ASK], "completion": [SAY]}, ANSWERED),
    "with the model that answered": ({"prompt": "Why?", "response": "Because.", "model": "m"}, ANSWERED),
    "a number for an answer": ({"question": "Why?", "answer": 4}, ASKED + "4;"),
    "a path beside a question": ({"question": "Why?", "answer": "Because.", "path": "/data/image_1"}, ANSWERED),
    "history as messages": ({"history": [ASK, SAY], "instruction": "Why?", "output": "Because."}, ANSWERED * 2),
    "failed with a status": ({"request": {"messages": [ASK]}, "response": "Bad Gateway", "status": 502}, ASKED),
    "a redacted reply": ({"request": {"messages": [ASK]}, "response": "redacted-by-litellm"}, ASKED),
    "a legacy call": ({"messages": [ASK, {"role": "assistant", "function_call": CALL["function"]}]}, CALLED),
    "a role beside a prompt": ({"role": "chef", "prompt": "Why?", "hash": 2**64 - 1}, "<s>Why?"),
    "preferences": ({"prompt": "Why?", "chosen": [ASK, SAY]}, ANSWERED),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": '{"name": "find", "arguments": {"q": 1}}'},
                {"from": "observation", "value": "Rain"},
            ],
            "tools": json.dumps([FIND]),
        },
        "<tool>find" + CALLED + "<|tool|>Rain;<|assistant|>",
    ),
    "templated": ({"system": "Be brief.", "instruction": "Why?", "text": ANSWERED}, "<s>" + ANSWERED),
    "messages beside text": ({"messages": [ASK, SAY], "text": "Why? Because."}, ANSWERED),
}
OTHER_CALLS = [
    {"custom_id": "2", "url": "/v1/embeddings", "body": {"input": "a phrase"}},
    {"custom_id": "3", "id": "b", "response": {"body": CHOICES}, "error": None},
    {"path": "/v1/images/generations", "request": {"prompt": "a cat"}},
    {"path": "/health", "status": 200},
    {"call_type": "aembedding", "messages": "a phrase"},
    {"model": "text-embedding-3", "input": "a phrase"},
    {"traceId": "t", "type": "SPAN", "input": {"query": "a phrase"}},
]


def as_cells(record):
    return {key: json.dumps(value) if isinstance(value, list | dict) else value for key, value in record.items()}


WRITERS = {
    "rows.jsonl": lambda record: json.dumps(record) + "\n",
    "rows.json": lambda record: json.dumps([record], indent=1),
    "rows.csv": lambda record: pandas.DataFrame([as_cells(record)]).to_csv(),
    "rows.parquet": lambda record: pandas.DataFrame([as_cells(record)]).to_parquet(),
}


def draw(source, **options):
    return draw_samples(resolve_source(source), TOKENIZER, count=9, max_tokens=200, **options)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", RECORDS)
def test_every_shape_in_every_format(shape, name, save):
    record, text = RECORDS[shape]
    assert draw(save(name, WRITERS[name](record))).example == text


@pytest.mark.parametrize("shape", RECORDS)
def test_a_copy_of_a_row_is_that_row(shape):
    (row,) = read_rows(RECORDS[shape][0])
    assert read_rows(json.loads(json.dumps(as_record(row)))) == [row]


@pytest.mark.parametrize(("shape", "column"), [("langfuse", "input"), ("question and answer", "question")])
def test_a_named_column_is_read_without_the_reply(shape, column, save):
    drawn = draw(save("rows.csv", WRITERS["rows.csv"](RECORDS[shape][0])), column=column)
    assert drawn.example == ASKED and drawn.unread_columns in (["output"], ["answer"])


def test_the_gate_scores_a_logged_reply_and_knows_the_request_whatever_was_replied(save):
    drawn = draw(save("log.jsonl", lines([RECORDS["proxy"][0]])), held_out_budget=1)
    assert TOKENIZER.decode(drawn.tokens[0][drawn.chats[0].prompt :]) == "Because.;"
    assert drawn.row_digests == [row_digest(*read_rows(REQUEST))]


def test_other_calls_are_counted_and_skipped(save):
    drawn = draw(save("log.jsonl", lines([*OTHER_CALLS, REQUEST])))
    assert (drawn.used, drawn.skipped, drawn.other_calls) == (1, len(OTHER_CALLS), len(OTHER_CALLS))
    with pytest.raises(InputError, match="7 other calls"):
        draw(save("log.jsonl", lines(OTHER_CALLS)))


@pytest.mark.parametrize(
    "record",
    [
        {"model": "m", "input": "And then?", "previous_response_id": "r"},
        {"prompt": [5, 70_000]},
        REQUEST | {"chat_template": "x"},
    ],
)
def test_a_request_whose_tokens_cannot_be_known_is_skipped(record, save, caplog):
    assert draw(save("log.jsonl", lines([record, REQUEST]))).used == 1
    assert "Skipped 1 of the rows drawn" in caplog.text


@pytest.mark.parametrize("name", WRITERS)
def test_no_column_with_text_is_dropped_in_silence(name, save, tmp_path, caplog):
    record = {"id": "a1", "score": 3, "text": "One", "rationale": "Two"}
    draw(save(name, WRITERS[name](record))).save(tmp_path / "cached.json")
    Samples.load(tmp_path / "cached.json").warn(name)
    assert "1 column(s) with text were left out" in caplog.text and "rationale" not in caplog.text
    assert caplog.records[-1].quote == "rationale"


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"question": "Why?", "reasoning": "Hm.", "answer": "So."}, "reasoning"),
        ({"instruction": "Why?", "thinking": "Hm.", "output": "So."}, "thinking"),
        ({"system": "Be brief.", "messages": [{"role": "system", "content": "Be long."}, ASK]}, "system"),
        ({"text": "One", "valid": "It is.", "requestId": "a b", "start_time": "4 May"}, "valid"),
        ({"text": "One", "user": "Why so?"}, "user"),
    ],
)
def test_columns_named_like_a_requests_fields_are_not_dropped_in_silence(record, column, save):
    assert draw(save("rows.jsonl", lines([record]))).unread_columns == [column]


@pytest.mark.parametrize("title", ["Prompt\n\n", "Prompt,\n"])
def test_a_title_that_is_a_columns_name_is_no_header(title, save):
    assert draw(save("rows.csv", title + "id,prompt\n1,hello\n")).example == "<s>hello"


def test_a_broken_array_is_not_repeated_in_the_message(save):
    for padding in range(4):
        with pytest.raises(InputError, match="not valid JSON") as refusal:
            draw(save("rows.json", '[{"text": "' + "潮" * 20 + "x" * padding + ' secret" "b": 1}]'))
        assert "secret" not in str(refusal.value)


def test_a_folder_from_save_to_disk(tmp_path, read):
    from datasets import Dataset, DatasetDict

    chats = [{"messages": [ASK, SAY]}, {"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}]}]
    splits = {"train": Dataset.from_list(chats, on_mixed_types="use_json"), "test": Dataset.from_list(chats[:1])}
    DatasetDict(splits).save_to_disk(tmp_path)
    Dataset.load_from_disk(tmp_path / "train").map(lambda row: row)  # leaves a cache beside the data
    for source, texts in (("", [ANSWERED, CALLED]), ("/train", [ANSWERED, CALLED]), ("#split=test", [ANSWERED])):
        assert [TOKENIZER.decode(Renderer(TOKENIZER).tokens(row)) for row in read(f"{tmp_path}{source}")] == texts

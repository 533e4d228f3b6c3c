"""Whatever is wrong with a row, its text is in the error's quote and nowhere that is recorded."""

import json
import pickle
import traceback

import pandas
import pytest

from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.drift.traffic import read_traffic
from kiln.core.errors import InputError
from kiln.core.evaluation.task_data import read_problems
from support.tiny_models import tiny_tokenizer

MARKER = "zq7private"
USER = {"role": "user", "content": MARKER}
BAD_RECORDS = {
    "key": {MARKER: 1},
    "text": {"text": {"a": MARKER}},
    "mixed list": {"text": [1, MARKER]},
    "system": {"system": {"a": MARKER}, "prompt": "a"},
    "messages as text": {"messages": MARKER},
    "messages as object": {"messages": {"a": MARKER}},
    "message": {"messages": [MARKER]},
    "role": {"messages": [{"role": MARKER, "content": "a"}]},
    "content": {"messages": [{"role": "user", "content": {"a": MARKER}}]},
    "tools": {"messages": [USER], "tools": MARKER},
    "body": {"body": "{" + MARKER},
}
BAD_FILES = {f"{kind}.jsonl": json.dumps(record) + "\n" for kind, record in BAD_RECORDS.items()} | {
    "syntax.jsonl": f'{{"text": {MARKER}}}\n',
    "repeated key.json": f'{{"{MARKER}": 1, "{MARKER}": 2}}\n',
    "two lists.json": json.dumps({MARKER: [{"text": "a"}], "b": [{"text": "b"}]}),
    "wrapped.json": json.dumps({MARKER: [{"text": {"a": MARKER}}]}),
    "no header.csv": f"{MARKER},b\nc,d\n",
    "cell.csv": f"messages\n[{MARKER}\n",
    "names.parquet": pandas.DataFrame({MARKER: ["a"]}).to_parquet(),
    "cell.parquet": pandas.DataFrame({"text": [{"a": MARKER}]}).to_parquet(),
    "names.pkl": pickle.dumps(pandas.DataFrame({MARKER: ["a"]})),
    "text.pkl": f"call {MARKER}\ntomorrow\n",  # "c" is the opcode that names a class
}
TEMPLATES = ["{{ raise_exception(messages[0].content) }}", "{{ messages[0][messages[0].content].a }}"]
READERS = {
    "data": lambda path, tmp_path: list(resolve_source(path).rows()),
    "traffic": lambda path, tmp_path: read_traffic(path, 24, 10, tmp_path),
}


def assert_only_quoted(caplog, function, *arguments, **options):
    with pytest.raises(InputError) as caught:
        function(*arguments, **options)
    assert MARKER not in "".join(traceback.format_exception(caught.value)) + repr(caught.value) + caplog.text
    assert MARKER in caught.value.quote


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_row_is_only_quoted(name, reader, save, tmp_path, caplog):
    assert_only_quoted(caplog, READERS[reader], save(name, BAD_FILES[name]), tmp_path)


def test_notes_on_traffic_quote_nothing(tmp_path, caplog):
    for name, content in BAD_FILES.items():
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (tmp_path / "good.txt").write_text("".join(f"{MARKER} {number}\n" for number in range(2000)))
    notes = read_traffic(str(tmp_path), 24, 10, tmp_path).notes
    assert notes[-1] == f"There are {len(BAD_FILES) - 10} more such notes."
    assert MARKER not in str(notes) + caplog.text


@pytest.mark.parametrize("content", [f"question,{MARKER},{MARKER}\na,b,c\n"])
def test_a_bad_problem_is_only_quoted(content, save, caplog):
    assert_only_quoted(caplog, read_problems, save("problems.csv", content))


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_a_chat_template_raises_is_only_quoted(template, save, caplog):
    tokenizer, chat = tiny_tokenizer(template), json.dumps({"messages": [USER]}) + "\n"
    assert_only_quoted(caplog, draw_samples, resolve_source(save("a.jsonl", chat)), tokenizer, count=2, max_tokens=8)
    draw_samples(resolve_source(save("a.jsonl", chat + '"fine"')), tokenizer, count=2, max_tokens=8)
    assert "Skipped 1" in caplog.text and MARKER not in caplog.text
    assert MARKER in caplog.records[0].quote

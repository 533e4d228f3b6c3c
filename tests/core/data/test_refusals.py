"""What cannot be read, or could be read in two ways, gets a message with file, line and cause."""

import csv
import gzip
import io
import lzma
import tarfile
from functools import partial

import pandas
import pytest

from kiln.core.data.formats import delimited, files, json_values, plain

GOOD = '{"text": "fine"}\n'
PARQUET = pandas.DataFrame({"text": ["fine"]}).to_parquet()


def tar_archive():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"))
    return content.getvalue()


ROW_CASES = [
    ("a.jsonl", GOOD + '\n{"text": "cut', "line 3", "Unterminated string"),
    ("a.jsonl", GOOD + '{"text": "cut\n' + GOOD, "line 2", "not valid JSON"),
    ("a.jsonl", GOOD + '{"text": "open"\n' + GOOD, "line 2", "Expecting ',' delimiter"),
    ("a.jsonl", GOOD + "{'text': 'python'}\n", "line 2", "double quotes"),
    ("a.jsonl", GOOD + '{"text": "a"} # note\n', "line 2", "Extra data"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', "line 2", "a key appears twice"),
    ("a.jsonl", GOOD + '{"text": "a", "Text": "b"}', "line 2", "'text' and 'Text' name the same column"),
    ("a.jsonl", GOOD + '{"text": "a", "prompt": "b"}', "line 2", "both 'text' and 'prompt'"),
    ("a.jsonl", GOOD + '{"title": "a"}', "line 2", "found: 'title'"),
    ("a.jsonl", GOOD + '{"text": 12}', "line 2", "neither text nor messages"),
    ("a.jsonl", GOOD + '{"text": ' + "[" * 50_000, "line 2", "recursion depth"),
    ("a.jsonl", GOOD + '{"messages": "hello"}', "line 2", "not JSON"),
    ("a.jsonl", GOOD + '{"messages": [{"role": "pilot", "content": "a"}]}', "line 2", "an unknown role"),
    ("a.jsonl", GOOD + '{"messages": [{"content": "a"}]}', "line 2", "message 1 has no 'role'"),
    ("a.jsonl", GOOD + '{"messages": [{"role": "user"}]}', "line 2", "message 1 has no 'content'"),
    ("a.json", f"[\n{GOOD}{GOOD}]", "line 3", "after array element"),
    ("a.json", f"[\n{GOOD}", "line 3", "premature EOF"),
    ("a.json", '{"text": {"0": "a", "1": "b"}}', "line 1", "orient='records'"),
    ("a.csv", 'id,text\n1,"two\nlines"\n2,bare, comma\n', "line 4", "3 cell(s), but the header on line 1 has 2"),
    ("a.csv", "Title\nid,text\n1\n", "line 3", "1 cell(s), but the header on line 2 has 2"),
    ("a.csv", 'id,text\n1,ok\n2,"open\n3,ok\n', "line 3", "a quote is never closed"),
    ("a.csv", 'id,text\n1,"Yes" she said\n', "line 2", "text follows a cell's closing quote"),
    ("a.csv", "text,text\na,b\n", "line 1", "two columns have one name"),
    ("a.csv", "text,prompt\na,\na,b\n", "line 3", "both 'text' and 'prompt'"),
    ("a.csv", "Title\nid;remark\n1;a\n", "line 2", "found: 'id', 'remark'"),
    ("a.csv", "id,type,content\n1,text,Hello\n2,code,pass\n", "line 1", "found: 'id', 'type', 'content'"),
    ("a.csv", "type,content\ntext,Hello\ntext,Bye\n", "line 1", "found: 'type', 'content'"),
    ("a.csv", "How do I reset it?\nWhere is my order?\n", "line 1", "If the file has no header, add one"),
    ("a.txt", "fine\nПривет".encode("cp1251"), "line 2", "save it as UTF-8"),
    ("a.parquet", pandas.DataFrame({"text": [None, 2.5]}).to_parquet(), "row 2", "> 2.5"),
]
FILE_CASES = [
    ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "two keys hold rows"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-6], "damaged or unfinished gzip"),
    ("a.parquet", PARQUET[:-20], "is damaged"),
    ("a.parquet.gz", gzip.compress(PARQUET), "Parquet inside gzip"),
    ("a.parquet", pandas.DataFrame({"title": ["a"]}).to_parquet(), "found: 'title'"),
    ("a.parquet", "version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ("a.csv", b"PK\x03\x04\x14\0\0\0\x08\0", "Unpack or export it"),
    ("a.jsonl.xz", lzma.compress(GOOD.encode()), "Unpack, export or rename"),
    ("a.tar.gz", tar_archive(), "Cannot tell the format of"),
    ("a.csv", "note\n" * 50 + "text\nfine\n", "At most 49 lines may stand above it"),
    ("a.dat", "some words", "Cannot tell the format"),
]


@pytest.mark.parametrize(("name", "content", "place", "cause"), ROW_CASES, ids=[case[-1] for case in ROW_CASES])
def test_a_bad_row(name, content, place, cause, save, refusal):
    source = save(name, content)
    message = refusal(source)
    assert message.startswith(f"{source}, {place}: ")
    assert cause in message


@pytest.mark.parametrize(("name", "content", "cause"), FILE_CASES, ids=[case[-1] for case in FILE_CASES])
def test_a_bad_file(name, content, cause, save, refusal):
    source = save(name, content)
    message = refusal(source)
    assert source in message
    assert cause in message


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", GOOD + '{"text": "' + "a" * 200, "longer than 100 characters"),
        ("a.json", '[\n{"text": "' + "a" * 200, "longer than 100 characters"),
        ("a.csv", 'text\n"' + "a\n" * 200 + '"', "a quote is never closed"),
        ("a.md", "\n" + "a\n" * 200, "longer than 100 characters"),
    ],
)
def test_a_row_that_never_ends_is_not_held_in_memory(name, content, cause, save, refusal, monkeypatch, request):
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit()))
    for reader in (delimited, files, json_values, plain):
        monkeypatch.setattr(reader, "ROW_LIMIT_CHARACTERS", 100)
    message = refusal(save(name, content))
    assert f"{name}, line 2: " in message and cause in message


def test_gzip_that_unpacks_without_end(save, refusal, monkeypatch):
    monkeypatch.setattr(files, "GZIP_ALLOWANCE_BYTES", 0)
    assert "over 400 times its size" in refusal(save("a.txt.gz", gzip.compress((b"a" * 10**6 + b"\n") * 20)))


def test_a_python_literal_too_large_to_parse(save, refusal):
    cell = repr([{"role": "user", "content": "a"}] * 40_000)
    assert "Write it as JSON" in refusal(save("a.csv", f'messages\n"{cell}"\n'))

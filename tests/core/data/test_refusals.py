"""What cannot be read, or could be read in two ways, gets a message with file, line and cause."""

import csv
import gzip
import io
import lzma
import tarfile
from functools import partial

import pandas
import pytest

from kiln.core.data.formats import delimited, json_values, plain

GOOD = '{"text": "fine"}\n'
PARQUET = pandas.DataFrame({"text": ["fine"]}).to_parquet()


def tar_archive():
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"))
    return content.getvalue()


ROW_CASES = [
    ("a.jsonl", GOOD + '\n{"text": "cut', "line 3", "unterminated string"),
    ("a.jsonl", GOOD + '{"text": "cut\n' + GOOD, "line 2", "the line ends inside a string"),
    ("a.jsonl", GOOD + '{"text": "open"\n' + GOOD, "line 2", "expecting ',' delimiter"),
    ("a.jsonl", GOOD + "{'text': 'python'}\n", "line 2", "double quotes"),
    ("a.jsonl", GOOD + '{"text": "a"} # note\n', "line 2", "text follows the row"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', "line 2", "a key appears twice"),
    ("a.jsonl", GOOD + '{"text": "a", "Text": "b"}', "line 2", "'text' and 'Text' name the same column"),
    ("a.jsonl", GOOD + '{"text": "a", "prompt": "b"}', "line 2", "both 'text' and 'prompt'"),
    ("a.jsonl", GOOD + '{"title": "a"}', "line 2", "found: 'title'"),
    ("a.jsonl", GOOD + '{"text": 12}', "line 2", "'text' holds neither text nor messages"),
    ("a.jsonl", GOOD + '{"prompt": [1, 2]}', "line 2", "Token ids"),
    ("a.jsonl", GOOD + '{"text": ' + "[" * 50_000, "line 2", "nested too deeply"),
    ("a.jsonl", GOOD + '{"messages": "hello"}', "line 2", "not JSON"),
    ("a.jsonl", GOOD + '{"messages": [{"role": "pilot", "content": "a"}]}', "line 2", "an unknown role"),
    ("a.jsonl", GOOD + '{"messages": [{"content": "a"}]}', "line 2", "message 1 has no 'role'"),
    ("a.jsonl", GOOD + '{"messages": [{"role": "user"}]}', "line 2", "message 1 has no 'content'"),
    ("a.json", f"[\n{GOOD}{GOOD}]", "line 3", "a comma is missing"),
    ("a.json", f"[\n{GOOD}", "line 3", "before its closing ]"),
    ("a.json", '{"text": {"0": "a", "1": "b"}}', "line 1", "orient='records'"),
    ("a.csv", 'id,text\n1,"two\nlines"\n2,bare, comma\n', "line 4", "3 cell(s), but the header on line 1 has 2"),
    ("a.csv", "Title\nid,text\n1\n", "line 3", "1 cell(s), but the header on line 2 has 2"),
    ("a.csv", 'id,text\n1,ok\n2,"open\n3,ok\n', "line 3", "a quote is never closed"),
    ("a.tsv", 'id\ttext\n1\t"Yes" she said\n', "line 2", "text follows a cell's closing quote"),
    ("a.csv", "text,text\na,b\n", "line 1", "two columns have one name"),
    ("a.csv", "text,prompt\na,\na,b\n", "line 3", "both 'text' and 'prompt'"),
    ("a.csv", "Title\nid;remark\n1;a\n", "line 2", "found: 'id', 'remark'"),
    ("a.csv", "id,type,content\n1,text,Hello\n2,code,pass\n", "line 1", "found: 'id', 'type', 'content'"),
    ("a.csv", "type,content\ntext,Hello\ntext,Bye\n", "line 1", "found: 'type', 'content'"),
    ("a.csv", "How do I reset it?\nWhere is my order?\n", "line 1", "If the file has no header, add one"),
    ("a.txt", "fine\nПривет".encode("cp1251"), "line 2", "Save it as UTF-8"),
    ("a.parquet", pandas.DataFrame({"text": [None, 2.5]}).to_parquet(), "row 2", "> 2.5"),
]
FILE_CASES = [
    ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "two keys hold rows"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-6], "damaged or unfinished gzip"),
    ("a.parquet", PARQUET[:-20], "is damaged"),
    ("a.parquet.gz", gzip.compress(PARQUET), "Parquet inside gzip"),
    ("a.parquet", pandas.DataFrame({"title": ["a"]}).to_parquet(), "found: 'title'"),
    ("a.parquet", "version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ("a.csv", b"PK\x03\x04\x14\0", "Excel workbook"),
    ("a.jsonl.xz", lzma.compress(GOOD.encode()), "compressed with xz"),
    ("a.tar.gz", tar_archive(), "tar archive"),
    ("a.csv", "\n" * 60 + "text\nfine\n", "no header in its first 50 lines"),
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
    ("reader", "name", "content"),
    [
        (json_values, "a.jsonl", GOOD + '{"text": "' + "a" * 200),
        (delimited, "a.csv", 'text\n"' + "a\n" * 200),
        (plain, "a.md", "\n" + "a\n" * 200),
    ],
    ids=["json", "csv", "markdown"],
)
def test_a_row_that_never_ends_is_not_held_in_memory(reader, name, content, save, refusal, monkeypatch, request):
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit()))
    monkeypatch.setattr(reader, "ROW_LIMIT_CHARACTERS", 100)
    message = refusal(save(name, content))
    assert f"{name}, line 2: " in message
    assert "longer than 100 characters" in message

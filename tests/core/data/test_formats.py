"""The same rows, in every format and as people save them, give the same tokens."""

import csv
import gzip
import io
import json
import pickle
import tracemalloc
import unicodedata

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError

TEXTS = ["Hello, world; again", "Café crème costs 3 €", '"Yes," she said', "tab\there | bar", "[1] is a note"]


def jsonl(texts):
    return "".join(json.dumps({"id": 7, "text": text}, ensure_ascii=False) + "\n" for text in texts)


def table(texts, delimiter=",", header=("id", "text"), **dialect):
    output = io.StringIO()
    rows = [header, *((number, text)[-len(header) :] for number, text in enumerate(texts))]
    csv.writer(output, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return output.getvalue()


ROW_WRITERS = {
    "rows.jsonl": jsonl,
    "rows.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=2, ensure_ascii=False),
    "strings.json": json.dumps,
    "wrapped.json": lambda texts: json.dumps({"version": 1, "data": [{"text": text} for text in texts]}),
    "rows.csv": table,
    "column.csv": lambda texts: table(texts, header=["text"]),
    "rows.tsv": lambda texts: table(texts, "\t"),
    "rows.parquet": lambda texts: pandas.DataFrame({"id": 7, "text": texts}).to_parquet(row_group_size=2),
    "rows.pkl": lambda texts: pickle.dumps(pandas.DataFrame({"id": 7, "text": texts})),
}
WRITERS = ROW_WRITERS | {"rows.txt": lambda texts: "\n".join(texts) + "\n"}
TEXT_FILES = ["rows.jsonl", "rows.json", "rows.csv", "column.csv", "rows.tsv", "rows.txt"]
HABITS = {
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "no last newline": str.rstrip,
    "capitals in names": lambda text: text.replace("text", "TEXT"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}
SPREADSHEETS = {
    "semicolons": table(TEXTS, ";"),
    "bars": table(TEXTS, "|"),
    "all quoted": table(TEXTS, quoting=csv.QUOTE_ALL),
    "separator hint": "sep=;\n" + table(TEXTS, ";"),
    "title": "Support questions, March\n\n" + table(TEXTS),
    "padded title": "Export;\nMade by;Finance\n;\n" + table(TEXTS, ";"),
    "title that names a column": "Prompt\n" + table(TEXTS),
    "title over one column": "Our data\n" + table(TEXTS, header=["Text"]),
    "spaces in the header": table(TEXTS, header=[" ID ", " Text "]),
    "pandas index": table(TEXTS, header=["", "text"]),
    "empty cells": table(TEXTS).replace("\n", ",,\n,,,\n"),
    "joined files": table(TEXTS[:2]) + "\ufeff" + table(TEXTS[2:]),
    "code fence": f"```csv\n{table(TEXTS, header=['text'])}```\n",
}
tidy_texts = st.lists(
    st.text(st.sampled_from(list("ab1 é語🙂,;|\t\n\"'\\{}[]\u2028")), min_size=1).map(str.strip).filter(bool),
    min_size=1,
    max_size=6,
)


@pytest.fixture(scope="module")
def tokens(tokenizer):
    return lambda source: draw_samples(resolve_source(source), tokenizer, count=9, max_tokens=99).tokens


@pytest.fixture(scope="module")
def clean(tokens, tokenizer, save):
    drawn = tokens(save("clean.jsonl", jsonl(TEXTS)))
    assert sorted(drawn) == sorted(tokenizer(TEXTS)["input_ids"])
    return drawn


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_samples(name, save, tokens, clean):
    assert tokens(save(name, WRITERS[name](TEXTS))) == clean


@pytest.mark.parametrize("name", [*TEXT_FILES, "rows.pkl"])
def test_gzip(name, save, tokens, clean):
    content = WRITERS[name](TEXTS)
    assert tokens(save(f"{name}.gz", gzip.compress(content if name == "rows.pkl" else content.encode()))) == clean


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", TEXT_FILES)
def test_files_as_people_save_them(name, habit, save, tokens, clean):
    assert tokens(save(name, HABITS[habit](WRITERS[name](TEXTS)))) == clean


@pytest.mark.parametrize("layout", SPREADSHEETS)
def test_tables_as_spreadsheets_save_them(layout, save, tokens, clean):
    assert tokens(save("rows.csv", SPREADSHEETS[layout])) == clean


@pytest.mark.parametrize(
    ("name", "written_as"),
    [
        ("ROWS.JSONL", "rows.jsonl"),
        ("lines.json", "rows.jsonl"),
        ("array.jsonl", "rows.json"),
        ("requests.log", "rows.jsonl"),
        ("requests.jsonl.3", "rows.jsonl"),
        ("unicode text.txt", "rows.tsv"),
        ("tabs.csv", "rows.tsv"),
        ("part-0", "rows.parquet"),
    ],
)
def test_content_decides_where_the_name_misleads(name, written_as, save, read):
    assert read(save(name, WRITERS[written_as](TEXTS))) == TEXTS


@pytest.mark.parametrize("name", ROW_WRITERS)
@given(texts=tidy_texts)
def test_any_texts_survive_every_format(name, texts, save, read):
    assert read(save(name, WRITERS[name](texts))) == texts


@pytest.mark.parametrize("name", ["rows.jsonl", "strings.json", "rows.csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_may_be_longer_than_its_head(name, encoding, save, read):
    texts = [f"{number} " + "語🙂é" * 150 for number in range(1500)]
    assert read(save(name, WRITERS[name](texts).encode(encoding))) == texts


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('text\n"Open\nsecond\nsize 5"\n', ['"Open', "second", 'size 5"']),
        ('id\ttext\n1\t"Hi" I said\n2\t"open\n3\t5"\n4\t"last\n', ['"Hi" I said', '"open', '5"', '"last']),
        ('id\ttext\n1\t"two\nlines"\n2\t"""Hi"" I said"\n', ["two\nlines", '"Hi" I said']),
    ],
)
def test_a_quote_in_a_tsv_is_text_unless_it_quotes_a_cell(content, rows, save, read):
    assert read(save("rows.tsv", content)) == rows


@pytest.mark.parametrize("name", ["rows.csv", "rows.txt"])
def test_blank_lines_and_titles_above_a_header(name, save, read):
    assert read(save(name, "\n" * 60 + "Export of March\n" + table(TEXTS))) == TEXTS


def test_an_empty_cell_that_python_wrote_as_nan(save, read):
    rows = [{"text": 'a": NaN', "score": float("nan")}]
    assert read(save("rows.json", json.dumps(rows))) == ['a": NaN']


@pytest.mark.parametrize("name", TEXT_FILES)
@given(at=st.integers(0, 120), removed=st.integers(0, 9), inserted=st.binary(max_size=3))
def test_a_damaged_file_gives_rows_or_a_message_that_names_it(name, at, removed, inserted, save, read):
    content = WRITERS[name](TEXTS).encode()
    source = save(name, content[:at] + inserted + content[at + removed :])
    try:
        assert all(row.strip() for row in read(source))
    except InputError as error:
        assert str(error).startswith(source)


@pytest.mark.parametrize("name", ["rows.jsonl", "strings.json", "rows.csv", "rows.txt", "rows.parquet"])
def test_a_file_is_sampled_without_being_loaded(name, save, tokenizer):
    texts = [f"{number} " + "word " * 1000 for number in range(5000)]
    source = resolve_source(save(name, WRITERS[name](texts)))
    tracemalloc.start()
    try:
        draw_samples(source, tokenizer, count=2, max_tokens=16)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < sum(map(len, texts)) / 2


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("notes.txt", "", ["one", "two", "three"]),
        ("notes.txt", "#rows=paragraph", ["one\ntwo", "three"]),
        ("notes.txt", "#rows=file", ["one\ntwo\n\nthree"]),
        ("notes.md", "", ["one\ntwo\n\nthree"]),
        ("notes.rst", "#rows=line", ["one", "two", "three"]),
    ],
)
def test_a_row_of_plain_text(name, options, rows, save, read):
    assert read(save(name, "one \r\ntwo\r\n\r\nthree") + options) == rows


def test_wrapped_prose_gets_a_hint(save, read, caplog):
    read(save("book.txt", (("word " * 14 + "word\n") * 4 + "\n") * 2))
    assert "#rows=paragraph" in caplog.text

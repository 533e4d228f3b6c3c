import gzip
import os
import shutil

import pytest

from kiln.core.data.sources import resolve_source


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        "b.csv": b"text,title\ntwo,Two\n",
        "a.jsonl.1.gz": gzip.compress(b'{"text": "one"}\n'),
        "more/c.txt": b"three\n",
        "README.md": b"not data",
        "._b.csv": b"\0\5",
        ".git/notes.txt": b"not data",
    }
    for name, content in contents.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(content)
    return tmp_path / "data"


def test_a_folder_is_read_in_order_of_names(folder, read, caplog):
    assert read("data") == ["one", "two", "three"]
    assert not caplog.records


def test_files_of_other_formats_are_reported(folder, read, caplog):
    (folder / "sheet.xlsx").touch()
    assert read("data") == ["one", "two", "three"]
    assert "left out 1 file(s) of other formats, such as sheet.xlsx" in caplog.text


def test_options_choose_files_and_a_column(folder, read):
    assert read("data#files=*.csv,column=title") == ["Two"]


def test_a_name_may_look_like_options(folder, read):
    (folder / "run#n=1.txt").write_text("four")
    assert read("data/run#n=1.txt") == ["four"]


def test_a_message_names_the_file_within_the_folder(folder, refusal):
    (folder / "more" / "d.jsonl").write_text("\n{")
    assert refusal("data").startswith("data/more/d.jsonl, line 2: ")


def test_the_fingerprint_follows_content_and_options_but_not_the_place(folder):
    before = resolve_source("data").fingerprint()
    shutil.copytree("data", "moved", copy_function=shutil.copy)
    assert resolve_source("moved").fingerprint() == before
    assert resolve_source("data#rows=file").fingerprint() != before
    (folder / "more" / "c.txt").write_text("THREE\n")
    assert resolve_source("data").fingerprint() != before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (" ", "is empty"),
        ("data/b.cvs", "Did you mean data/b.csv?"),
        ("data/absent", "write data/absent@main"),
        ("elsewhere/rows.jsonl", "does not exist"),
        ("data#files=*.parquet", "no data files that match *.parquet"),
        ("data#colum=text", "'colum=text' is not an option"),
        ("data#rows=word", "line, paragraph, file"),
        ("data#split=test", "apply to hub datasets"),
        ("data/b.csv#files=*", "applies to a folder"),
        ("data/more/c.txt#column=text", "is plain text"),
        ("builtin:other", "builtin:calibration or builtin:evaluation"),
    ],
)
def test_a_bad_source(source, message, folder, refusal):
    assert message in refusal(source)


def test_a_url_is_refused_without_repeating_its_secrets(refusal):
    message = refusal("https://name:secret@localhost/rows.jsonl#token=secret")
    assert "is a URL" in message
    assert "secret" not in message


@pytest.mark.parametrize("source", ["data", "data/live.jsonl"])
def test_a_pipe_is_refused_and_not_waited_for(source, folder, refusal):
    os.mkfifo(folder / "live.jsonl")
    assert "data/live.jsonl is a pipe" in refusal(source)

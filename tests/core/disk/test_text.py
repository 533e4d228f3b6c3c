import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.disk.text import decode, read_text, split_lines
from kiln.core.errors import InputError

TEXT = "model: café\nprice: 3 €\n"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))


def decoded(*chunks):
    return "".join(decode(chunks, "notes.txt"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_unicode_encodings_and_line_endings_give_the_same_text(encoding, mark, newline):
    assert decoded((mark + TEXT.replace("\n", newline)).encode(encoding)) == TEXT


@given(texts, st.sampled_from(["utf-8", *WIDE]), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9))
def test_chunk_boundaries_do_not_matter(text, encoding, newline, size):
    content = ("\ufeff" + text.replace("\n", newline)).encode(encoding)
    chunks = [content[:4], *(content[start : start + size] for start in range(4, len(content), size))]
    assert decoded(*chunks) == text


@given(texts)
def test_utf8_is_never_taken_for_another_encoding(text):
    assert decoded(text.encode()) == text


@given(st.binary())
def test_any_bytes_give_text_or_a_message(content):
    try:
        assert not set(decoded(content)) & set("\0\r\ufeff")
    except InputError as error:
        assert str(error).startswith("notes.txt, line ")


@pytest.mark.parametrize("text", [TEXT, "“quoted” – dash", "ends in café"])
def test_windows_1252_is_read_with_a_warning(text, caplog):
    assert decoded(b"ascii first\n", text.encode("cp1252")) == "ascii first\n" + text
    assert "notes.txt is not UTF-8" in caplog.text


def test_the_first_utf8_character_may_straddle_two_chunks():
    assert decoded(b"3 \xe2", b"\x82\xac") == "3 €"


def test_marks_of_joined_files_are_dropped():
    assert decoded(codecs.BOM_UTF8 + b"one\n" + codecs.BOM_UTF8 + b"two\n") == "one\ntwo\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"one\n" + "Привет".encode("cp1251"), "line 2: byte 0xcf is not valid UTF-8"),
        (b"one\n" + "你好世界".encode("gbk"), "line 2: byte 0xc4 is not valid UTF-8"),
        ("é\r\ntwo\r\n".encode() + b"caf\xe9!", "line 3: byte 0xe9 is not valid UTF-8"),
        (TEXT.encode("utf-16")[:-1], "line 2: byte 0x0a is not valid UTF-16"),
        (b"one\ntwo\0\0\0 three", "line 2: binary data"),
    ],
)
def test_what_cannot_be_decoded_is_refused_with_its_line(content, message):
    with pytest.raises(InputError, match=f"notes.txt, {message}"):
        decoded(content)


def test_lines_break_at_newlines_only():
    assert list(split_lines(["a\u2028b\x0c", "c\nd"], "notes.txt", 10)) == ["a\u2028b\x0cc\n", "d"]


@pytest.mark.parametrize("pieces", [["ok\n", "123", "456"], ["ok\n123456\nok\n"]])
def test_a_line_over_the_limit_is_refused(pieces):
    with pytest.raises(InputError, match="line 2: longer than 5 characters"):
        list(split_lines(pieces, "notes.txt", 5))


def test_read_text_keeps_to_its_limit(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(b"a: 1\r\n")
    assert read_text(path, 6) == "a: 1\n"
    with pytest.raises(InputError, match="larger than the limit of 5 bytes"):
        read_text(path, 5)


@pytest.mark.parametrize(("name", "message"), [("absent.yaml", "does not exist"), (".", "is a folder")])
def test_read_text_explains_a_bad_path(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / name, 100)

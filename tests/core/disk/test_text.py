import codecs
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.core.disk.text import decode, read_text
from kiln.core.errors import InputError

TEXT = "model: café\nprice: 3 €\n"
WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WESTERN = [
    TEXT,
    "“quoted” – it’s 5° and £3, or ½ off",
    "Größe und Gewicht der Lieferung für München",
    "¿Dónde está mi pedido? El niño llegó ayer.",
    "Não recebi as informações da irmã, você pode ajudar?",
    "Où est ma commande\xa0? J'ai reçu un e-mail très étrange.",
    "Jeg har ventet på den i fjorten døgn, kære",
    "Acme®s irmãzinha",
]
OTHERS = [
    ("Siparişim nerede? Yardımcı olur musunuz?", "cp1254"),
    ("Gdzie jest moja przesyłka? Proszę o pomoc", "cp1250"),
    ("Děkuji, čekám už týden", "cp1250"),
    ("Köszönöm a gyors választ előre is", "cp1250"),
    ("Aştept răspunsul", "cp1250"),
    ("Kur mano užsakymas? Ačiū už pagalbą", "cp1257"),
    ("Привет, где мой заказ?", "cp1251"),
    ("Πού είναι η παραγγελία μου", "cp1253"),
    ("你好世界", "gbk"),
    ("注文はどこですか", "shift_jis"),
    (WESTERN[2], "mac_roman"),
    ("It’s a nice day", "mac_roman"),
    ("Cześć, proszę", "cp1250"),
    ("A café please", "cp437"),
    ("ačiū", "cp1257"),
    ("Use 的 here", "gbk"),
    (WESTERN[5], "cp850"),
]
ENGLISH = "".join(f"Where is order {number}, and when will it come?\n" for number in range(200))
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))


def decoded(content):
    return "".join(decode(io.BytesIO(content), content, "notes.txt"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_unicode_encodings_and_line_endings_give_the_same_text(encoding, mark, newline):
    assert decoded((mark + TEXT.replace("\n", newline)).encode(encoding)) == TEXT


@settings(max_examples=300)
@given(texts, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_utf8_and_what_has_a_mark_are_never_taken_for_another_encoding(text, encoding):
    assert decoded(text.encode(encoding)) == text


@given(st.binary())
def test_any_bytes_give_text_or_a_message(content):
    try:
        assert not set(decoded(content)) & set("\0\r\ufeff")
    except InputError as error:
        assert str(error).startswith("notes.txt, line ")


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "late"])
@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read(text, before):
    assert decoded((before + text).encode("cp1252")) == before + text


@pytest.mark.parametrize("before", ["", ENGLISH], ids=["alone", "late"])
@pytest.mark.parametrize(("text", "encoding"), OTHERS)
def test_another_code_page_is_refused_and_never_garbled(text, encoding, before):
    with pytest.raises(InputError, match=f"line {before.count(chr(10)) + 1}: .* save it as UTF-8"):
        decoded((before + text).encode(encoding))


def test_marks_of_joined_files_are_dropped():
    assert decoded(codecs.BOM_UTF8 + b"one\n" + codecs.BOM_UTF8 + b"two\n") == "one\ntwo\n"


@pytest.mark.parametrize(
    ("content", "line"), [("é\r\ntwo\r\n".encode() + b"caf\xe9!", 3), (b"one\ntwo\0\0\0 three", 2)]
)
def test_damage_is_refused_with_its_line(content, line):
    with pytest.raises(InputError, match=f"notes.txt, line {line}: "):
        decoded(content)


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

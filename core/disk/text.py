"""Text as people save it: byte-order marks, UTF-16 and UTF-32, Windows-1252, and any line ending."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import cast

from kiln.core.errors import InputError

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1e]")
UTF8_SEQUENCE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# Western text has an accented letter here and there. In other scripts' code pages whole words are above ASCII.
NON_WESTERN_WORD = re.compile(rb"[\xa1-\xff]{4}|(?:[\x81-\x9f][\xa1-\xff]){3}")
NULS = re.compile("\0+")
DAMAGE = "\uffff"  # Unicode reserves it for a program's own use
MARK_DAMAGE = "kiln.mark_damage"
codecs.register_error(MARK_DAMAGE, lambda error: (DAMAGE, cast(UnicodeDecodeError, error).end))


def read_text(path: Path, limit_bytes: int) -> str:
    """The whole of a small file, with "\\n" for line endings."""
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(content) > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {limit_bytes:,} bytes. Check that it is the right file.")
    return "".join(decode([content], str(path)))


def unreadable(path: Path | str, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist. Check the path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{path} is a folder. Name a file in it.")
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def decode(chunks: Iterable[bytes], name: str, *, mark_damage: bool = False) -> Iterator[str]:
    """Decode a stream piece by piece. Encodings are told apart within a chunk, so chunks should be large.

    Invalid bytes and runs of NULs are refused, or with `mark_damage` replaced by `DAMAGE`.
    """
    chunks, errors = iter(chunks), MARK_DAMAGE if mark_damage else "strict"
    head = next(chunks, b"")
    encoding = _declared_encoding(head) or _wide_encoding(head)
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")(errors)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for chunk, following in pairwise(chain([head], filter(None, chunks), [b"", b""])):
        # UTF-8 and Windows-1252 agree on ASCII, so the choice waits for the first byte above it.
        if encoding is None and not chunk.isascii():
            encoding = _narrow_encoding(chunk, following, name)
            decoder = codecs.getincrementaldecoder(encoding)(errors)
        try:
            text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
        except UnicodeDecodeError as error:
            before = newlines.decode(error.object[: error.start].decode(encoding or "utf-8", "replace"), final=True)
            _refuse_binary(error.object.decode(encoding or "utf-8", "ignore"), name, line)
            line += before.count("\n")
            raise InputError(
                f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {str(encoding).upper()}; "
                "the file is damaged or in another encoding. Save it as UTF-8."
            ) from None
        if mark_damage:
            text = NULS.sub(DAMAGE, text)
        _refuse_binary(text, name, line)
        line += text.count("\n")
        # Files joined with `cat` keep their marks in the middle.
        yield text.replace("\ufeff", "")


def split_lines(pieces: Iterable[str], name: str, limit_characters: int) -> Iterator[str]:
    """Lines with their "\\n". Unlike `str.splitlines`, it does not break at U+2028 or a form feed."""
    unfinished, number = "", 1
    for piece in pieces:
        *lines, unfinished = (unfinished + piece).split("\n")
        for line in lines:
            if len(line) > limit_characters:
                unfinished = line
                break
            number += 1
            yield line + "\n"
        if len(unfinished) > limit_characters:
            raise InputError(f"{name}, line {number}: longer than {limit_characters:,} characters. Split the line.")
    if unfinished:
        yield unfinished


def _declared_encoding(head: bytes) -> str | None:
    return next((encoding for mark, encoding in ENCODING_BY_MARK.items() if head.startswith(mark)), None)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark: the reading with the most spaces and line ends, then the most ASCII."""
    if b"\0" not in head:
        return None
    scores = {}
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(head[:65536])
        except UnicodeDecodeError:
            continue
        in_ascii = len(text.encode("ascii", "ignore"))
        # Single-byte text with a stray NUL decodes as UTF-16 too, but to ideographs with next to no ASCII.
        plausible = in_ascii > len(text) / 20 or text.count("\n") > 1
        if plausible and not CONTROL_CHARACTER.search(text):
            scores[encoding] = (sum(map(text.count, " \r\n")), in_ascii)
    return max(scores, key=scores.__getitem__, default=None)


def _narrow_encoding(chunk: bytes, following: bytes, name: str) -> str:
    """Windows-1252, which Excel and Notepad still write, only where nothing points to another encoding."""
    sample = chunk + following[:3]  # a character may straddle the two
    if UTF8_SEQUENCE.search(sample) or NON_WESTERN_WORD.search(sample) or b"\0" in sample:
        return "utf-8"
    log.warning("%s is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.", name)
    return "cp1252"


def _refuse_binary(text: str, name: str, first_line: int) -> None:
    if (position := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, position)
        raise InputError(f"{name}, line {line}: binary data, not text. Check that it is the right file, and whole.")

"""Users' text files, in UTF-8, UTF-16, UTF-32 or Windows-1252, and with any line ending."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from charset_normalizer import from_bytes

from kiln.core.disk.files import read_bytes
from kiln.core.errors import InputError

HEAD_BYTES = 1 << 20
MARKED = ["utf_8", "utf_16", "utf_32"]
UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]  # any bytes pass for these, but their text has NULs
# What other code pages look like in Windows-1252. charset-normalizer takes Turkish, Czech and more for it.
NOT_WESTERN = re.compile(
    r"[¡-ÿ]{4}|[ðþýÐÞÝšžŠŽŸ]|[a-z][À-Þ\u201a]|[a-z][„†‡‰¡-¬¯-³¹-¿][a-z]|õ(?!e)|ì\w|ã(?![oez]|s?\b)|œ[æ\s]|µ[À-ÿ]|[aeiou]è[aiou]"
)
UNKNOWN = "its encoding cannot be told, or it is damaged or no text. Unpack or export it, and save it as UTF-8."
DAMAGE = "\udfff"  # half a surrogate pair, which no sound text decodes to
codecs.register_error("kiln.damage", lambda error: (DAMAGE, cast(UnicodeDecodeError, error).end))


def read_text(path: Path, limit_bytes: int) -> str:
    """The whole of a small file, with "\\n" for line endings."""
    content = read_bytes(path, limit_bytes)
    return "".join(decode(io.BytesIO(content), content, str(path)))


def decode(stream: IO[Any], head: bytes, name: str, size: int = -1, *, mark_damage: bool = False) -> Iterator[str]:
    """The lines of a stream that begins with `head`, in pieces of at most `size` characters.

    Invalid bytes and runs of NULs are refused, or with `mark_damage` replaced by `DAMAGE`.
    """
    text, number = io.TextIOWrapper(stream, encoding := _encoding_of(head), "kiln.damage"), 1
    while line := text.readline(size):
        line = NOT_WESTERN.sub(DAMAGE, line) if encoding == "cp1252" else line
        if "\0" in line or DAMAGE in line:
            if not mark_damage:
                raise InputError(f"{name}, line {number}: {UNKNOWN}")
            line = re.sub("\0+", DAMAGE, line)
        number += line.endswith("\n")
        yield line.replace("\ufeff", "")  # files joined with `cat` keep their marks in the middle


def _encoding_of(head: bytes) -> str:
    if len(head) >= HEAD_BYTES:  # it must not end inside a character
        head = head[: next((end for end in range(HEAD_BYTES - 4, 0, -4) if head[end : end + 2].isascii()), 0)]
    is_wide = 100 * head.count(0) > len(head) and b"\0" * 8 not in head  # a run of them is damage
    # Nearly any bytes pass for Windows-1252, even UTF-8 with one bad byte.
    is_narrow = head.decode("utf-8", "ignore").isascii() and not head.startswith((codecs.BOM_LE, codecs.BOM_BE))
    found = from_bytes(
        head,
        cp_isolation=MARKED + UNMARKED * is_wide + ["cp1252"] * is_narrow,
        threshold=0.5,
        preemptive_behaviour=False,
    )
    return found[0].encoding if found else "utf_8"

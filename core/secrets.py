"""Keep passwords out of whatever is shown or recorded. They are known by their values, which the environment holds."""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

MASK = "***"
_SECRET_VARIABLE = re.compile(
    r"(MLFLOW|PREFECT|PG|POSTGRES|AWS|HF|HUGGING_FACE|VLLM|OPENAI|RAY|KILN)\w*"
    r"(PASSWORD|TOKEN|(API|ACCESS|SECRET)_KEY|ACCESS_KEY_ID|AUTH_STRING|(WEBHOOK|REFERENCE)_URL)"
)
_SWITCHES = ("0", "1", "true", "false")  # as in HF_HUB_DISABLE_IMPLICIT_TOKEN
_PASSWORD_IN_ADDRESS = re.compile(r"://[^:/]*:(.+)@", re.DOTALL)
_PASSWORD_IN_QUERY = re.compile(r"[?&;]\w*(?:password|pwd|token|secret|key)=([^&;]+)", re.IGNORECASE)
_ADDRESS = re.compile(r'://[^\s"]*')
_HEADER = re.compile(r"(authorization\W{1,6}(?:b['\"])?(?:basic|bearer) )[\w.~+/=-]+", re.IGNORECASE)
_UNMISTAKABLE = 8  # characters; a shorter secret counts only as a whole word, or it would eat into other words
_SHORTEST_PIECE = 3
_TAKEN: dict[str, str] = {}


def without_secrets(text: str) -> str:
    """Masks every known secret, however it is quoted. Any other URL loses its login and its query."""
    for pattern in _patterns(frozenset(_secrets())):
        text = pattern.sub(MASK, text)
    return _ADDRESS.sub(lambda found: without_login(found[0]), _HEADER.sub(rf"\1{MASK}", text))


def without_login(url: str) -> str:
    """Drop a URL's login. Its host stays, even if a password happens to be the same word."""
    scheme, separator, rest = url.partition("://")
    return (scheme + separator + rest.rpartition("@")[2]).partition("?")[0]


def take_secret(variable: str) -> str | None:
    """Take a secret out of the environment, so that no child inherits it. It is still masked."""
    if value := os.environ.pop(variable, None):
        keep_secret(variable, value)
    return value


def keep_secret(variable: str, value: str) -> None:
    """Mask a value that the environment does not hold, as if that variable did."""
    _TAKEN[variable] = value


def kept_secret(variable: str) -> str | None:
    return _TAKEN.get(variable)


def _secrets() -> Iterator[str]:
    for name, value in (*os.environ.items(), *_TAKEN.items()):
        if _SECRET_VARIABLE.fullmatch(name) and value.lower() not in _SWITCHES:
            yield value
            if name.endswith("AUTH_STRING"):
                yield value.partition(":")[2]
            if name.endswith("_URL"):  # an HTTP client may name the path alone
                yield from (path for path in re.findall(r"://[^/]*(/[^?]*)", value) if len(path) >= _UNMISTAKABLE)
        if "://" in value:
            yield from _PASSWORD_IN_QUERY.findall(value)
            for password in _PASSWORD_IN_ADDRESS.findall(value):
                yield password
                # A library splits the address at such a character, and names the piece as a host or a port.
                yield from (piece for piece in re.split(r"[@/?#:\s]", password) if len(piece) >= _SHORTEST_PIECE)


@lru_cache(maxsize=1)
def _patterns(secrets: frozenset[str]) -> list[re.Pattern[str]]:
    """Patterns that find the secrets.

    The longest first, since one may hold another. In any case of letters: a host's name is lowered.
    """
    spellings = {spelling.strip() for secret in secrets for spelling in (secret, unquote(secret))} - {""}
    return [re.compile(_pattern(secret), re.IGNORECASE) for secret in sorted(spellings, key=len, reverse=True)]


def _pattern(secret: str) -> str:
    body = "".join(map(_however_quoted, secret))
    return body if len(secret) >= _UNMISTAKABLE else rf"(?:(?<![^\W_])|(?<=%\w\w)){body}(?![^\W_])"


def _however_quoted(char: str) -> str:
    """A pattern for a value as it is, percent-encoded once or twice, or escaped by Python or JSON."""
    if char.isascii() and char.isalnum():
        return char
    encoded = char.encode(errors="surrogateescape")
    escaped = {char, ascii(char)[1:-1], repr(encoded)[2:-1], json.dumps(char)[1:-1], char.replace(" ", "+")}
    forms = [re.escape(form) for form in sorted(escaped, key=len, reverse=True)]
    return rf"(?:{''.join(f'%(?:25)?{byte:02x}' for byte in encoded)}|\\{{0,3}}(?:{'|'.join(forms)}))"

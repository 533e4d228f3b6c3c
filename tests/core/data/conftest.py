import pytest

from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError, for_terminal
from support.tiny_models import tiny_tokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    """Writes text or bytes to a new folder, and returns the path as a source. Hypothesis needs the wide scope."""

    def save(name, content):
        path = tmp_path_factory.mktemp("data") / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture(scope="session")
def read():
    """Every row of a source, in order."""
    return lambda source: [row for _, rows in resolve_source(str(source)).rows() for row in rows]


@pytest.fixture(scope="session")
def refusal(read):
    """The message with which a source is refused, as the terminal shows it."""

    def refusal(source):
        with pytest.raises(InputError) as caught:
            read(source)
        return for_terminal(str(caught.value), caught.value.quote)

    return refusal

import pytest

from kiln.core.checkpoint.source import ModelSource
from kiln.core.checkpoint.source_card import read_card

CARD = "---\nlicense: mit\nbase_model:\n- org/base\n---\nText."
STATED = {"license": "mit", "base_model": "org/base"}


@pytest.mark.parametrize(
    ("content", "stated"),
    [
        (CARD.encode(), STATED),
        (CARD.replace("\n", "\r\n").encode("utf-8-sig"), STATED),
        (CARD.encode("utf-16"), STATED),
        (CARD.replace("org/base", "/home/me/base").encode(), {"license": "mit"}),
        (CARD.replace("mit", "'[x](y)'").encode(), {"base_model": "org/base"}),
        (b"---\n: [\n---\n", {}),
        (b"No header.", {}),
    ],
)
def test_a_card_gives_its_licence_and_a_public_base(tmp_path, content, stated):
    (tmp_path / "README.md").write_bytes(content)
    assert read_card(ModelSource(str(tmp_path), None)) == stated

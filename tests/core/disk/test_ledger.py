import hashlib

import pytest

from kiln.core.disk.ledger import LEDGER, Ledger


@pytest.fixture
def entered(tmp_path):
    """A file in a ledger with the key "key", beside one that was never entered."""
    ledger, path = Ledger(tmp_path, "key"), tmp_path / "entered"
    for file in (path, tmp_path / "unfinished"):
        file.write_bytes(b"whole")
    ledger.add(path, {"step": 3})
    return path


def test_opening_keeps_what_was_entered_with_its_note_and_nothing_else(tmp_path, entered):
    assert Ledger(tmp_path, "key").notes == {entered: {"step": 3}}
    assert {path.name for path in tmp_path.iterdir()} == {LEDGER, "entered"}


def test_bytes_after_the_entered_ones_are_cut_off_and_the_hash_goes_on(tmp_path, entered):
    entered.write_bytes(b"whole, and torn")
    digest = Ledger(tmp_path, "key").running_digest(entered)
    digest.update(b" again")
    assert entered.read_bytes() == b"whole" and digest.digest() == hashlib.sha256(b"whole again").digest()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("entered", b"whol"),
        ("entered", b"whale"),
        (LEDGER, b'{"key": "key", "fi'),
        (LEDGER, b'{"key": "key", "files": {"entered": "a hash alone"}}'),
    ],
)
def test_what_cannot_be_vouched_for_is_removed(tmp_path, entered, name, content):
    (tmp_path / name).write_bytes(content)
    assert not Ledger(tmp_path, "key").has(entered) and not entered.exists()

import pytest

from kiln.core.errors import InputError
from kiln.core.files import atomic_folder, check_writable


def test_the_working_folder_cannot_be_an_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_writable(tmp_path / "below")
    with pytest.raises(InputError, match="working folder"):
        check_writable(tmp_path)


def test_a_folder_that_a_killed_writer_had_moved_aside_comes_back(tmp_path):
    (tmp_path / ".out.replaced").mkdir()
    (tmp_path / ".out.replaced" / "file").write_text("earlier")
    with pytest.raises(RuntimeError), atomic_folder(tmp_path / "out"):
        raise RuntimeError
    assert (tmp_path / "out" / "file").read_text() == "earlier"

from pathlib import Path

import pytest

from kiln.core.disk.files import atomic_folder, check_writable
from kiln.core.errors import InputError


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


def test_ctrl_c_as_the_scratch_folder_is_made_leaves_nothing(tmp_path, monkeypatch):
    make = Path.mkdir

    def interrupted(folder, **options):
        make(folder, **options)
        if folder.name == ".out.partial":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "mkdir", interrupted)
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "out"):
        pass
    assert list(tmp_path.iterdir()) == []

from pathlib import Path

import pytest

from kiln.core.disk.home import FOLDERS, open_home
from kiln.core.errors import InputError


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path))
    for folder in (tmp_path, tmp_path / "cache", tmp_path / "mlflow"):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    return tmp_path


def modes(*folders):
    return {folder.stat().st_mode & 0o7777 for folder in folders}


def test_a_home_that_exists_becomes_private(root):
    (root / ".servers.lock").touch()
    open_home()
    assert modes(root, *(root / name for name in FOLDERS)) == {0o700}


@pytest.mark.parametrize(("mode", "neighbour"), [(0o1777, "cache"), (0o755, "datasets")])
def test_in_a_shared_folder_only_kilns_own_are_closed(root, mode, neighbour):
    (root / neighbour).mkdir(exist_ok=True)
    root.chmod(mode)
    open_home()
    assert (modes(root), modes(*(root / name for name in FOLDERS))) == ({mode}, {0o700})


def test_a_foreign_home_serves_only_if_kilns_folders_can_be_closed(root, monkeypatch):
    def chmod(path, mode, real=Path.chmod):
        if path in foreign:
            raise PermissionError
        real(path, mode)

    foreign = [root, root / "cache"]
    monkeypatch.setattr(Path, "chmod", chmod)
    with pytest.raises(InputError, match=r"Other users can read .*cache"):
        open_home()
    foreign.pop()
    assert modes(open_home().cache) == {0o700}

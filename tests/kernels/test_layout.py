"""`kernels/` has no `__init__.py`, on purpose.

Python started in the repository's root looks there first. A regular package named `kernels` would then hide Hugging
Face's package of that name, which transformers imports, and no model would load. A plain folder yields to it.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def origin_of_kernels(working_folder, installed):
    code = f"import sys; sys.path.insert(1, {str(installed)!r}); import kernels; print(kernels.__file__)"
    return Path(subprocess.check_output([sys.executable, "-E", "-c", code], cwd=working_folder, text=True).strip())


def package_in(folder):
    (folder / "kernels").mkdir(parents=True)
    (folder / "kernels/__init__.py").touch()
    return folder


def test_the_folder_does_not_hide_an_installed_package_of_its_name(tmp_path):
    assert not (ROOT / "kernels/__init__.py").exists()
    assert origin_of_kernels(ROOT, package_in(tmp_path)).is_relative_to(tmp_path)


def test_with_an_init_file_it_would(tmp_path):
    checkout, installed = package_in(tmp_path / "checkout"), package_in(tmp_path / "installed")
    assert origin_of_kernels(checkout, installed).is_relative_to(checkout)

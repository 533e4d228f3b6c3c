"""The Python environment in which vLLM runs: Kiln's own, or the one that the operator names."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from kiln.core.errors import InputError

PYTHON_VARIABLE = "KILN_VLLM_PYTHON"
DISTRIBUTIONS = ("vllm", "vllm-gaudi", "torch", "habana-torch-plugin", "gaudi-kiln")
_ASK = """
import json, sys
from importlib import metadata
def version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
print(json.dumps({name: version(name) for name in sys.argv[1:]}))
"""


def vllm_python() -> str:
    """The python that runs vLLM. Links are not followed: a virtual environment's python is one."""
    if not (named := os.environ.get(PYTHON_VARIABLE)):
        return sys.executable
    path = Path(named).expanduser()
    if not (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)):
        raise InputError(f"{PYTHON_VARIABLE} is {named}, which is no program. Give vLLM's python, or its environment.")
    return str(Path(found).absolute())


def engine_versions() -> dict[str, str | None]:
    """The versions of DISTRIBUTIONS where vLLM runs."""
    python = vllm_python()
    return {name: installed_version(name) for name in DISTRIBUTIONS} if python == sys.executable else _ask(python)


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


@cache
def _ask(python: str) -> dict[str, str | None]:
    try:
        answer = subprocess.run([python, "-c", _ASK, *DISTRIBUTIONS], capture_output=True, timeout=120, check=True)
        return dict(json.loads(answer.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise InputError(f"{python} does not run as Python. Set {PYTHON_VARIABLE} to vLLM's python.") from None

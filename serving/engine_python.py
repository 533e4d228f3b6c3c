"""The Python environment in which vLLM runs: Kiln's own, or the one that the operator names."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kiln.core.errors import InputError

PYTHON_VARIABLE = "KILN_VLLM_PYTHON"
DISTRIBUTIONS = ("vllm", "vllm-gaudi", "torch", "habana-torch-plugin", "gaudi-kiln")
_VERSIONS = """
import json, sys
from importlib import metadata
def version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
print(json.dumps({name: version(name) for name in sys.argv[1:]}))
"""
_FOLDERS = """
import importlib.util, json, sys
sys.path = [folder for folder in sys.path if folder]  # not the working folder
spec = importlib.util.find_spec(sys.argv[1])
print(json.dumps(list(spec and spec.submodule_search_locations or ())))
"""
_ELSEWHERE: ContextVar[dict[str, str | None] | None] = ContextVar("another host's versions", default=None)


@contextmanager
def another_host(plugin: str | None) -> Iterator[None]:
    """Within the block, launches are for a host with that vllm-gaudi, no Kiln, and none of this one's settings."""
    token = _ELSEWHERE.set(dict.fromkeys(DISTRIBUTIONS) | {"vllm-gaudi": plugin})
    try:
        yield
    finally:
        _ELSEWHERE.reset(token)


def host_setting(variable: str) -> str | None:
    """What the operator has set where vLLM runs."""
    return None if _ELSEWHERE.get() else os.environ.get(variable)


def vllm_python() -> str:
    """The python that runs vLLM. Links are not followed: a virtual environment's python is one."""
    if not (named := host_setting(PYTHON_VARIABLE)):
        return sys.executable
    path = Path(named).expanduser()
    if not (found := shutil.which(path / "bin" / "python" if path.is_dir() else path)):
        raise InputError(f"{PYTHON_VARIABLE} is {named}, which is no program. Give vLLM's python, or its environment.")
    return str(Path(found).absolute())


def engine_versions(python: str | None = None) -> dict[str, str | None]:
    """The versions of DISTRIBUTIONS in that python; by default, where vLLM runs."""
    if elsewhere := _ELSEWHERE.get():
        return elsewhere
    if (python := python or vllm_python()) != sys.executable:
        return dict(_ask(python, _VERSIONS, *DISTRIBUTIONS))
    return {name: installed_version(name) for name in DISTRIBUTIONS}


def package_folders(package: str) -> list[Path]:
    """Where a top-level package lies where vLLM runs. It is not imported."""
    if (python := vllm_python()) != sys.executable:
        return list(map(Path, _ask(python, _FOLDERS, package)))
    spec = find_spec(package)
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


@cache
def _ask(python: str, script: str, *arguments: str) -> Any:
    try:
        answer = subprocess.run([python, "-c", script, *arguments], capture_output=True, timeout=120, check=True)
        return json.loads(answer.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise InputError(f"{python} does not run as Python. Set {PYTHON_VARIABLE} to vLLM's python.") from None

"""Name the installed build of the fork. Its version may be 0.0.0 whatever its code."""

import subprocess
from contextlib import suppress
from pathlib import Path

from kiln.core.checkpoint.files import read_json_object
from kiln.core.disk.files import files_sha256, fingerprint
from kiln.core.errors import KilnError
from kiln.serving.engine_python import package_folders


def fork_revision() -> str:
    """Its commit where that is known, and a hash of its Python files, which a local edit changes too."""
    folders = package_folders("vllm_gaudi")
    files = {path.relative_to(folder).as_posix(): path for folder in folders for path in sorted(folder.rglob("*.py"))}
    source = f"source {fingerprint(files_sha256(files))[:16]}"
    commit = next(filter(None, (_commit(folder.parent) for folder in folders)), None)
    return f"commit {commit[:12]} with {source}" if commit else source


def _commit(root: Path) -> str | None:
    """From the checkout that holds the package, or from pip's record of an install from git."""
    with suppress(OSError, subprocess.SubprocessError, KilnError, KeyError, TypeError):
        if (root / ".git").exists():
            command = ["git", "-C", str(root), "rev-parse", "HEAD"]
            return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
        for record in root.glob("vllm_gaudi-*.dist-info/direct_url.json"):
            return str(read_json_object(record)["vcs_info"]["commit_id"])
    return None

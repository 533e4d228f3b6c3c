"""Versions of what Kiln stores."""

from pathlib import Path

from kiln.core.errors import InputError


def check_format_version(found: object, supported: int, path: Path) -> None:
    if str(found) != str(supported):
        raise InputError(f"{path} has format version {found}, and this Kiln reads version {supported}. Upgrade Kiln.")

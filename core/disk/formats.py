"""Versions of what Kiln stores."""

from pathlib import Path

from kiln.core.errors import InputError


def check_format_version(found: object, supported: int, path: Path) -> None:
    """Refuse a version that is newer than `supported`."""
    if str(found) not in map(str, range(1, supported + 1)):
        raise InputError(f"{path} has format version {found}, and this Kiln reads up to {supported}. Upgrade Kiln.")

"""How much memory this process and its children may use."""

from pathlib import Path

import psutil

# Of a container, under cgroup v2 and v1. No limit reads "max", or a huge number.
_LIMIT_FILES = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory(root: Path = Path("/")) -> int:
    limits = [path.read_text().strip() for name in _LIMIT_FILES if (path := root / name).is_file()]
    return min([int(psutil.virtual_memory().total), *(int(limit) for limit in limits if limit.isdecimal())])

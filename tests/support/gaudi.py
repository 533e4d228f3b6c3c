"""Make this host look like one of Intel's containers, to Kiln and to the processes that it starts."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from kiln.core.host.accelerators import find_cards

STAND_INS = Path(__file__).with_name("gaudi_host")
# Answers a query, and fails on a flag, a field or a format that it does not know.
HL_SMI = """
import os, sys
for module in MODULES:  # the stand-in for vLLM notes its process beside the locks, for each card that it takes
    note = f"{os.environ['KILN_CARD_LOCKS']}/taken-{module['module_id']}"
    if os.path.exists(note) and os.path.exists(f"/proc/{open(note).read()}/fd/1"):
        module["memory.used"] = 98304
LONG = {"--query-aip": "-Q", "--format": "-f"}
words = [part for word in sys.argv[1:] for part in word.split("=")]
flags = {LONG.get(flag, flag): value.split(",") for flag, value in zip(words[::2], words[1::2], strict=True)}
fields, (form, *options) = flags.pop("-Q"), flags.pop("-f")
assert not flags and form == "csv" and set(options) <= {"noheader", "nounits"}
if "noheader" not in options:
    print(*fields, sep=", ")
for module in MODULES:
    if "nounits" not in options:
        module["memory.used"] = f"{module['memory.used']} MiB"
    print(*(module[field] for field in fields), sep=", ")
"""


@contextmanager
def gaudi_host(scratch, card="GAUDI2", count=8, versions=None, busy=None):
    """With `busy`, the ids of modules that another program holds, the host has hl-smi too."""
    site = scratch / f"site-{abs(hash(str(versions)))}"
    for name, version in ({"vllm-gaudi": "0.26.0"} | (versions or {})).items():
        metadata = site / f"{name.replace('-', '_')}-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True, exist_ok=True)
        metadata.write_text(f"Name: {name}\nVersion: {version}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_INS)
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", f"{STAND_INS}{os.pathsep}{site}", prepend=os.pathsep)
        patch.setenv("STAND_IN_CARDS", f"{card},{count}")
        patch.setenv("KILN_CARD_LOCKS", str(scratch / "locks"))
        if busy is not None:
            patch.setenv("PATH", f"{write_hl_smi(scratch / 'bin', card, count, busy)}{os.pathsep}{os.environ['PATH']}")
        find_cards.cache_clear()
        try:
            yield
        finally:
            find_cards.cache_clear()


def write_hl_smi(folder, card, count, busy):
    name = {"GAUDI2": "HL-225", "GAUDI3": "HL-325L"}[card]
    modules = [
        {"module_id": n, "name": name, "memory.used": 98304 if n in busy else 768, "driver_version": "1.24.1-1ef9e1a"}
        for n in reversed(range(count))  # it lists them by bus, not by id
    ]
    folder.mkdir(exist_ok=True)
    (folder / "hl-smi").write_text(f"#!{sys.executable} -IS\nMODULES = {modules}\n{HL_SMI}")
    (folder / "hl-smi").chmod(0o755)
    return folder

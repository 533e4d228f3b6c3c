"""Make this host look like one of Intel's containers, to Kiln and to the processes that it starts."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from kiln.core.host.accelerators import find_cards

STAND_INS = Path(__file__).with_name("gaudi_host")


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
    rows = [f"{module}, {name}, {98304 if module in busy else 768}, 1.24.1-1ef9e1a" for module in range(count)]
    folder.mkdir(exist_ok=True)
    (folder / "hl-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in reversed(rows)))
    (folder / "hl-smi").chmod(0o755)
    return folder

"""What Intel's `hl-smi` says about this host's cards. Unlike the driver's Python interface, it holds none of them."""

import csv
import os
import shutil
import subprocess
from dataclasses import dataclass

from kiln.core.errors import InputError

VISIBLE_VARIABLE = "HABANA_VISIBLE_MODULES"
QUERY = ("-Q", "module_id,name,memory.used,driver_version", "-f", "csv,noheader,nounits")
TIMEOUT_S = 60
# An idle card shows under 1 GiB. A process that opens one takes nearly all its memory.
IDLE_MEBIBYTES = 2048


@dataclass(frozen=True)
class Module:
    id: int
    name: str  # as in HL-225
    used_mebibytes: float
    driver: str

    @property
    def is_busy(self) -> bool:
        return self.used_mebibytes > IDLE_MEBIBYTES


def visible_ids() -> list[int] | None:
    """The modules to which the user has confined Kiln, if any."""
    text = os.environ.get(VISIBLE_VARIABLE, "").strip()
    if text.lower() in ("", "all"):
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isascii() and part.isdecimal() for part in parts):
        raise InputError(f"{VISIBLE_VARIABLE} is {text!r}. Give module ids with commas between them, as in 0,1,2,3.")
    return sorted(set(map(int, parts)))


def list_modules() -> list[Module] | None:
    """The visible modules, by id. None without hl-smi."""
    if not (program := shutil.which("hl-smi")):
        return None
    advice = "Check that the habanalabs driver is loaded, or take hl-smi off the path."
    try:
        answer = subprocess.run([program, *QUERY], capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"hl-smi cannot be run: {error}. {advice}") from None
    if answer.returncode:  # Intel's container on a host without cards
        return []
    modules = []
    for row in csv.reader(answer.stdout.splitlines(), skipinitialspace=True):
        if len(row) != len(QUERY[1].split(",")) or not row[0].isdecimal():
            continue  # a heading, or a card that is being reset and has no id
        try:
            used = float(row[2].split()[0])
        except (ValueError, IndexError):
            used = float("inf")  # "N/A": it cannot be used now
        modules.append(Module(int(row[0]), row[1].strip(), used, row[3].strip()))
    visible = visible_ids()
    return sorted((module for module in modules if visible is None or module.id in visible), key=lambda m: m.id)

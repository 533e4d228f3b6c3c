import os
import signal
import subprocess
import sys

import pytest

from kiln.core.errors import InputError, KilnError
from kiln.core.host.accelerators import Cards, choose_device, find_cards
from kiln.core.host.isolation import run_isolated
from support.gaudi import gaudi_host


@pytest.mark.parametrize(
    ("card", "count", "found"),
    [("GAUDI2", 8, Cards("gaudi2", 8)), ("GAUDI3", 1, Cards("gaudi3", 1)), ("GAUDI3", 0, None)],
)
def test_the_generation_comes_from_the_driver(tmp_path, card, count, found):
    with gaudi_host(tmp_path, card, count):
        assert find_cards() == found
        assert choose_device("auto") != "hpu"
        assert not found or choose_device("hpu") == "hpu"


@pytest.mark.parametrize(("card", "message"), [("GAUDI", "needs a Gaudi 2 or 3"), ("broken", "synStatus=26.*hl-smi")])
def test_a_card_that_cannot_be_used_is_explained(tmp_path, card, message):
    with gaudi_host(tmp_path, card), pytest.raises(InputError, match=message):
        find_cards()


def test_a_device_that_is_absent_is_refused(tmp_path):
    with gaudi_host(tmp_path, count=0), pytest.raises(InputError, match="no such device"):
        choose_device("hpu")


def test_isolated_work_runs_in_another_process_whose_death_is_reported():
    assert run_isolated(os.getpid) != os.getpid()
    with pytest.raises(KilnError, match="status -9"):
        run_isolated(signal.raise_signal, signal.SIGKILL)


def test_the_child_does_not_run_the_callers_script_again(tmp_path):
    lines = [
        "import os",
        "from kiln.core.host.isolation import run_isolated",
        "print('began')",
        "run_isolated(os.getpid)",
    ]
    (script := tmp_path / "unguarded.py").write_text("\n".join(lines))
    assert subprocess.run([sys.executable, script], capture_output=True, check=True).stdout == b"began\n"

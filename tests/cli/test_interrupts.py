import signal
import subprocess
import sys

import pytest

from kiln.cli import doctor
from kiln.cli.main import main

SCRIPT = """
import signal, sys, time
from kiln.cli.interrupts import raise_on_signals

class Finalized:
    def __del__(self):
        {action}

raise_on_signals()
raise_on_signals()
try:
    Finalized()
    time.sleep({wait_s})
except KeyboardInterrupt as stop:
    print(type(stop).__name__)
"""


def finalizing(action, wait_s):
    script = SCRIPT.format(action=action, wait_s=wait_s)
    return subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, "KeyboardInterrupt"), (signal.SIGTERM, "Terminated")])
def test_a_signal_that_arrives_in_a_finalizer_is_not_lost(number, raised):
    done = finalizing(f"signal.raise_signal({int(number)})", wait_s=20)
    assert (done.stdout, done.stderr) == (f"{raised}\n", "")


def test_nor_is_a_sigterm_that_prefects_handler_took():
    action = "from prefect.exceptions import TerminationSignal; raise TerminationSignal(signal.SIGTERM)"
    assert finalizing(action, wait_s=20).stdout == "Terminated\n"


def test_other_errors_in_finalizers_are_reported_and_stop_nothing():
    done = finalizing("1 / 0", wait_s=0.2)
    assert done.stdout == "" and done.stderr.count("ZeroDivisionError") == 1


@pytest.mark.parametrize(
    ("first", "then", "status", "said"),
    [
        (KeyboardInterrupt(), ValueError("Task run is not set"), 130, "Interrupted."),
        (KeyboardInterrupt(), OSError(28, "No space left on device"), 1, "Error: No space left on device"),
        (KeyError(), ValueError("Task run is not set"), 1, "Error: ValueError"),
    ],
)
def test_a_library_that_trips_over_ctrl_c_is_not_reported(monkeypatch, capsys, tmp_path, first, then, status, said):
    def trip(_):
        try:
            raise first
        finally:
            raise then

    monkeypatch.setattr(doctor, "_doctor", trip)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["doctor"]) == status
    assert capsys.readouterr().err.startswith(said)

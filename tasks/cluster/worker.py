"""What a Ray worker does with a part: check that it has the run's code and model, then work in its own KILN_HOME."""

import os
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.events.worker import EventsWorker

from kiln import core
from kiln.core.checkpoint.digests import hash_files
from kiln.core.disk.cache import cache_entry
from kiln.core.disk.files import file_sha256, fingerprint
from kiln.core.disk.home import Home, open_home
from kiln.core.errors import InputError
from kiln.core.host.card_locks import hold_device
from kiln.core.parts import Part
from kiln.kernels.cores import THREADS_VARIABLE
from kiln.kernels.registry import native

REPORT_TIMEOUT_S = 10


@cache
def code_fingerprint() -> str:
    """Identify the code of `core`, whose objects a part carries. In a clone it changes under one version number."""
    return fingerprint([file_sha256(path) for path in sorted(Path(core.__file__).parent.rglob("*.py"))])


@dataclass(frozen=True)
class Assignment:
    """What all the parts of one stage share."""

    key: str  # of the stage's inputs
    code: str  # code_fingerprint() where the run is
    checkpoint: Path
    digests: dict[str, str]
    device: str
    threads: int

    def carry_out(self, part: Part) -> bytes:
        home = open_home()
        self._check_host(home)
        os.environ[THREADS_VARIABLE] = str(self.threads)
        torch.set_num_threads(self.threads)
        native().set_threads(self.threads)
        scratch = cache_entry(home.cache, "journal", fingerprint(self.key, part.name))
        with scratch.locked(), hold_device(self.device):
            scratch.folder.mkdir(exist_ok=True)
            try:
                return part.work(scratch.folder)
            finally:
                shutil.rmtree(scratch.folder, ignore_errors=True)

    def _check_host(self, home: Home) -> None:
        node = f"The Ray node {socket.gethostname()}"
        if code_fingerprint() != self.code:
            raise InputError(f"{node} has another Kiln than this run. Install the same one on every node.")
        advice = "Mount or copy the model to that path on every node."
        try:
            found, _ = hash_files({name: self.checkpoint / name for name in self.digests}, home.cache / "digests")
        except OSError as error:
            raise InputError(f"{node} cannot read {error.filename}: {error.strerror}. {advice}") from None
        if others := [name for name in self.digests if found[name] != self.digests[name]]:
            raise InputError(f"{node} has another {self.checkpoint / others[0]} than this run. {advice}")


def _report_state(*_: object, **__: object) -> None:
    """Send the task's state now, since Ray may end this process as soon as the result is out."""
    EventsWorker.drain_all(timeout=REPORT_TIMEOUT_S, at_exit=False)


@task(
    name="part",
    cache_policy=NO_CACHE,
    persist_result=False,
    on_completion=[_report_state],
    on_failure=[_report_state],
)
def do_part(work: Callable[[], bytes]) -> bytes:
    """Do a part. It is one callable, which Prefect cannot search token by token for futures."""
    return work()

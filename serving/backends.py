"""The table of backends. Other code reads a row's fields, and never compares a backend's name."""

from collections.abc import Callable
from dataclasses import dataclass

from kiln.core.choices import Backend, BackendChoice, Target
from kiln.core.host.accelerators import find_cards
from kiln.serving import simulated
from kiln.serving.cpu import engine as cpu
from kiln.serving.deployment import Deployment
from kiln.serving.emulated import engine as emulated
from kiln.serving.engine_python import vllm_python
from kiln.serving.gaudi import engine as gaudi
from kiln.serving.gaudi import launch as gaudi_launch


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    # How near it is to production. A champion gives way only to what passed at its own rank or above.
    rank: int
    # It takes Gaudi cards of the bundle's generation. If not, it uses this host's cores and memory, and its speed
    # says nothing about a Gaudi's.
    on_cards: bool
    # It runs vllm-gaudi, which brings INC, bucket files, the fork, any FP8 checkpoint, and that plugin's faults.
    gaudi_plugin: bool
    # The software and hardware for a target and a number of workers. Raises InputError if this host cannot serve.
    describe: Callable[[Target | None, int], tuple[str, str]]
    flags: Callable[[Deployment], list[str]]  # beyond those that every backend gets
    environment: Callable[[Deployment], dict[str, str | None]]  # None removes a variable
    warnings: Callable[[], list[str]] = list  # about what is installed
    site: Callable[[], dict[str, str]] = dict  # files that only its server may import, by their paths
    is_timed: bool = True  # if not, its speed means nothing, and is neither recorded nor judged
    serves: bool = True  # if not, Kiln scores texts by itself, in one layer's memory
    python: Callable[[], str] = vllm_python  # that runs its server


BACKENDS: dict[Backend, BackendSpec] = {
    "simulated": BackendSpec(
        rank=0,
        on_cards=False,
        gaudi_plugin=False,
        describe=simulated.describe,
        flags=simulated.refuse_to_serve,
        environment=simulated.refuse_to_serve,
        is_timed=False,
        serves=False,
    ),
    "cpu": BackendSpec(
        rank=1,
        on_cards=False,
        gaudi_plugin=False,
        describe=cpu.describe,
        flags=cpu.flags,
        environment=cpu.environment,
        python=cpu.python,
    ),
    "emulated": BackendSpec(
        rank=2,
        on_cards=False,
        gaudi_plugin=True,
        describe=emulated.describe,
        flags=gaudi_launch.flags,
        environment=emulated.environment,
        site=emulated.site,
        is_timed=False,
    ),
    "hpu": BackendSpec(
        rank=3,
        on_cards=True,
        gaudi_plugin=True,
        describe=gaudi.describe,
        flags=gaudi_launch.flags,
        environment=gaudi_launch.environment,
        warnings=gaudi.warnings,
        site=gaudi_launch.site,
    ),
}
REFERENCE_BACKEND: Backend = "cpu"  # serves every original with logprobs, and takes no card
LEAN_BACKEND: Backend = "simulated"  # what `auto` judges on where a server would not fit


@dataclass(frozen=True)
class Engine:
    """What a benchmark ran on. Speeds on other hardware are not comparable."""

    backend: Backend
    software: str
    hardware: str


def choose_backend(choice: BackendChoice) -> Backend:
    if choice == "auto":
        return "hpu" if find_cards() else "cpu"
    return choice


def find_engine(backend: Backend, target: Target | None, workers: int) -> Engine:
    """Check that this host can serve, which a boot would show only minutes later. `target` None suits any cards."""
    return Engine(backend, *BACKENDS[backend].describe(target, workers))


def backend_rank(name: str | None) -> int:
    """The rank of a name from a record: -1 if there is none, or if this Kiln does not know it."""
    return next((spec.rank for known, spec in BACKENDS.items() if known == name), -1)

"""Where vLLM runs: on Gaudi cards, or on this CPU through Kiln's plugin."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from kiln.core.accelerators import find_cards
from kiln.core.choices import Backend, BackendChoice, Target
from kiln.core.errors import InputError
from kiln.core.numerics.devices import DEVICES
from kiln.kernels.registry import KernelChoice, describe_choice

CPU_VLLM_VERSION = "0.35.0"


@dataclass(frozen=True)
class Engine:
    """What a benchmark ran on. Figures from different engines are not comparable."""

    backend: Backend
    software: str
    hardware: str


def choose_backend(choice: BackendChoice) -> Backend:
    if choice == "auto":
        return "hpu" if find_cards() else "cpu"
    return choice


def find_engine(backend: Backend, target: Target | None, workers: int) -> Engine:
    """Refuse now what would otherwise fail minutes into a boot. `target` is None for a plain checkpoint."""
    return _gaudi_engine(target, workers) if backend == "hpu" else _cpu_engine()


def _gaudi_engine(target: Target | None, workers: int) -> Engine:
    cards = find_cards()
    if cards is None:
        raise InputError("The backend is hpu, but no Gaudi was found. Run in Intel's container, or use --backend cpu.")
    label = DEVICES[cards.generation].label
    if target and target != cards.generation:
        raise InputError(
            f"The target is {target}, but this host has {label} cards. "
            f"Use --target {cards.generation}, or --backend cpu."
        )
    if workers > cards.count:
        raise InputError(f"{workers} cards are needed, and this host shows {cards.count}. Lower --tp or --pp.")
    vllm, plugin = installed_version("vllm"), installed_version("vllm-gaudi")
    if not (vllm and plugin):
        raise InputError(
            "The backend hpu needs vllm and vllm-gaudi beside Kiln. Install Kiln in Intel's vLLM container."
        )
    return Engine("hpu", f"vllm {vllm}, vllm-gaudi {plugin}, torch {version('torch')}", f"{workers} x {label}")


def _cpu_engine() -> Engine:
    vllm = installed_version("vllm")
    if vllm is None or vllm.partition("+")[0] != CPU_VLLM_VERSION:
        raise InputError(
            f"The backend cpu needs vLLM {CPU_VLLM_VERSION}, and {f'{vllm} is' if vllm else 'none is'} installed. "
            "Install Kiln with its cpu extra, or stop before serving with --until prepare."
        )
    choice = kernel_choice()
    kernels = f"{choice.variant} kernels{', a fallback' if choice.fallback else ''}"
    software = f"vllm {vllm}, kiln {version('gaudi-kiln')} ({kernels}), torch {version('torch')}"
    return Engine("cpu", software, f"{choice.threads} {platform.machine()} cores")


def kernel_choice() -> KernelChoice:
    try:
        return describe_choice()
    except (ValueError, ImportError) as error:
        raise InputError(f"{error}.") from None


def installed_version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None

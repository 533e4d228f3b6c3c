"""Where vLLM runs: on Gaudi cards, or on this CPU through Kiln's plugin."""

import platform
from dataclasses import dataclass
from pathlib import Path

from kiln.core.choices import Backend, BackendChoice, Target
from kiln.core.errors import InputError
from kiln.core.host.accelerators import find_cards
from kiln.core.host.hl_smi import list_modules
from kiln.core.numerics.devices import DEVICES
from kiln.kernels.registry import KernelChoice, describe_choice
from kiln.serving.engine_python import PYTHON_VARIABLE, engine_versions
from kiln.serving.engine_python import installed_version as installed_version
from kiln.serving.gaudi.compatibility import Stack, check_stack

CPU_VLLM_VERSION = "0.35.0"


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
            f"Prepare for them with `kiln run --target {cards.generation}`, or use --backend cpu."
        )
    if workers > cards.count:
        raise InputError(f"{workers} cards are needed, and this host shows {cards.count}. Lower --tp, --pp or --dp.")
    stack = gaudi_stack()
    if problems := [finding.text for finding in check_stack(stack) if finding.fatal]:
        raise InputError(" ".join(problems))
    software = f"vllm {stack.vllm}, vllm-gaudi {stack.plugin}, torch {stack.torch}"
    software += f", Gaudi software {stack.gaudi_software}" * bool(stack.gaudi_software)
    return Engine("hpu", software + f", driver {stack.driver}" * bool(stack.driver), f"{workers} x {label}")


def gaudi_stack() -> Stack:
    versions, modules = engine_versions(), list_modules()
    if not ((vllm := versions["vllm"]) and (plugin := versions["vllm-gaudi"])):
        raise InputError(
            "The backend hpu needs vllm and vllm-gaudi. Install Kiln in Intel's vLLM container, "
            f"or set {PYTHON_VARIABLE} to the python that has them."
        )
    driver = modules[0].driver if modules else None
    return Stack(plugin, vllm, versions["habana-torch-plugin"], versions["torch"], driver)


def engine_warnings(backend: Backend) -> list[str]:
    findings = check_stack(gaudi_stack()) if backend == "hpu" else []
    return [finding.text for finding in findings if not finding.fatal]


def _cpu_engine() -> Engine:
    versions = engine_versions()
    vllm = versions["vllm"]
    if vllm is None or vllm.partition("+")[0] != CPU_VLLM_VERSION:
        raise InputError(
            f"The backend cpu needs vLLM {CPU_VLLM_VERSION}, and {f'{vllm} is' if vllm else 'none is'} installed. "
            "Install Kiln with its cpu extra, or stop before serving with `kiln run --until prepare`."
        )
    if not versions["gaudi-kiln"]:
        raise InputError(f"The backend cpu is a plugin of Kiln's. Install Kiln where {PYTHON_VARIABLE} points too.")
    choice = kernel_choice()
    kernels = f"{choice.variant} kernels{', a fallback' if choice.fallback else ''}"
    software = f"vllm {vllm}, kiln {versions['gaudi-kiln']} ({kernels}), torch {versions['torch']}"
    return Engine("cpu", software, f"{choice.threads} {_processor()} cores")


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def kernel_choice() -> KernelChoice:
    try:
        return describe_choice()
    except (ValueError, ImportError) as error:
        raise InputError(f"{error}.") from None

"""Check that this host's cards and Intel's software can serve, and name them."""

from kiln.core.choices import Target
from kiln.core.errors import InputError
from kiln.core.host.accelerators import find_cards
from kiln.core.host.hl_smi import list_modules
from kiln.core.numerics.devices import DEVICES
from kiln.serving.engine_python import PYTHON_VARIABLE, engine_versions
from kiln.serving.gaudi.compatibility import Mismatch, Stack, check_stack
from kiln.serving.gaudi.fork_launchers import installed_launchers


def describe(target: Target | None, workers: int) -> tuple[str, str]:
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
    stack = _installed_stack()
    if problems := [mismatch.text for mismatch in _mismatches(stack) if mismatch.fatal]:
        raise InputError(" ".join(problems))
    software = f"vllm {stack.vllm}, vllm-gaudi {stack.plugin}, torch {stack.torch}"
    if stack.gaudi_software:
        software += f", Gaudi software {stack.gaudi_software}"
    if stack.driver:
        software += f", driver {stack.driver}"
    return software, f"{workers} x {label}"


def warnings() -> list[str]:
    return [mismatch.text for mismatch in _mismatches(_installed_stack()) if not mismatch.fatal]


def _mismatches(stack: Stack) -> list[Mismatch]:
    if not installed_launchers():
        return check_stack(stack)
    fork = f"vllm-gaudi {stack.plugin} is the fork 1Cat-vLLM-Gaudi, which has its own versions. Kiln checks none."
    return [Mismatch(fork, fatal=False)]


def _installed_stack() -> Stack:
    versions, modules = engine_versions(), list_modules()
    if not ((vllm := versions["vllm"]) and (plugin := versions["vllm-gaudi"])):
        raise InputError(
            "The backend hpu needs vllm and vllm-gaudi. Install Kiln in Intel's vLLM container, "
            f"or set {PYTHON_VARIABLE} to the python that has them."
        )
    driver = modules[0].driver if modules else None
    return Stack(plugin, vllm, versions["habana-torch-plugin"], versions["torch"], driver)

"""What this machine can compute on. The only module that imports habana_frameworks."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from kiln.core.choices import DeviceChoice, Target
from kiln.core.errors import InputError
from kiln.core.host.hl_smi import list_modules
from kiln.core.host.isolation import run_isolated

if TYPE_CHECKING:
    import torch

DeviceName = Literal["hpu", "cuda", "cpu"]
GENERATIONS: dict[str, Target] = {"GAUDI2": "gaudi2", "HL-22": "gaudi2", "GAUDI3": "gaudi3", "HL-3": "gaudi3"}


@dataclass(frozen=True)
class Cards:
    generation: Target
    count: int


@cache
def find_cards() -> Cards | None:
    """The Gaudi cards that this process may use. hl-smi also serves where vLLM has an environment of its own."""
    if (modules := list_modules()) is not None:
        name, count = modules[0].name if modules else "", len(modules)
    elif find_spec("habana_frameworks"):
        name, count = run_isolated(_ask_driver)  # in a child, because asking takes hold of a card
    else:
        return None
    if count == 0:
        return None
    for prefix, generation in GENERATIONS.items():
        if name.upper().startswith(prefix):
            return Cards(generation, count)
    raise InputError(f"This host has a {name} card, and FP8 needs a Gaudi 2 or 3. Run Kiln on another host.")


def _ask_driver() -> tuple[str, int]:
    try:
        from habana_frameworks.torch import hpu

        return (hpu.get_device_name(), hpu.device_count()) if hpu.is_available() else ("", 0)
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(f"habana_frameworks is installed but cannot reach a card: {error}. Check `hl-smi`.") from None


def choose_device(choice: DeviceChoice) -> DeviceName:
    """`auto` never takes a Gaudi: it compiles each new shape, and measuring has many. No card has run it."""
    if choice == "hpu" and find_spec("habana_frameworks") and find_cards():
        return "hpu"
    if choice in ("auto", "cuda"):
        import torch

        if torch.cuda.device_count():  # unlike is_available(), this does not start the driver
            return "cuda"
    if choice in ("auto", "cpu"):
        return "cpu"
    raise InputError(f"Measuring on {choice} was asked for, but no such device was found. Use the device auto or cpu.")


def open_device(name: DeviceName) -> "torch.device":
    import torch

    if name == "hpu":
        import habana_frameworks.torch.core  # noqa: F401  (registers the device with torch)
    return torch.device(name)

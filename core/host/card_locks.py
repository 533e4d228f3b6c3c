"""Share a host's cards between runs. A lock is an open file, so it ends with the last process that holds it."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kiln.core.errors import InputError, KilnError
from kiln.core.host.accelerators import find_cards
from kiln.core.host.environment import temporary_environment
from kiln.core.host.hl_smi import VISIBLE_VARIABLE, list_modules, visible_ids

log = logging.getLogger(__name__)

MODULE_VARIABLE = "HLS_MODULE_ID"
FOLDER_VARIABLE = "KILN_CARD_LOCKS"
DEFAULT_FOLDER = "/tmp/kiln-card-locks"  # not TMPDIR, which differs between users of one host
POLL_S = 1.0
RELEASE_WAIT_S = 20  # the driver frees a card's memory some seconds after its process has ended
_LEASED: set[int] = set()  # by this process, at any time


@dataclass
class Lease:
    modules: tuple[int, ...]
    descriptors: tuple[int, ...]  # a child that inherits them holds the cards too

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.descriptors = ()


@dataclass(frozen=True)
class CardUse:
    free: list[int]
    locked: list[int]  # by a Kiln run, which will give them back
    busy: list[int]  # held by some other program, or by `kiln serve`


def card_use() -> CardUse:
    use, lease = _survey()
    lease.release()
    return use


def check_free(count: int) -> None:
    """Refuse if waiting for other runs would not help: at once, unless this process has itself used a busy card."""
    deadline = time.monotonic() + RELEASE_WAIT_S
    while _usable(use := card_use()) < count and _LEASED & set(use.busy) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    _refuse_if_held_by_others(use, count)


def try_lease(count: int) -> Lease | None:
    """Lock all the cards or none, so that two runs never wait for each other."""
    use, everything = _survey()
    held = dict(zip(everything.modules, everything.descriptors, strict=True))
    chosen = _neighbours(use.free, count)
    lease = Lease(chosen, tuple(held.pop(module) for module in chosen))
    Lease(tuple(held), tuple(held.values())).release()
    _LEASED.update(chosen)
    return lease if chosen else None


def lease_cards(count: int, *, lasting: bool = False) -> Lease:
    """Lock this many cards.

    Waits for other Kiln runs for as long as they take. Nobody waits for a `lasting` lease, which has no end.
    """
    last_hope, told = time.monotonic(), False
    while not (lease := try_lease(count)):
        use = card_use()
        if _usable(use) >= count:
            last_hope = time.monotonic()
            if use.locked and not told:
                log.info("Another Kiln process holds module(s) %s. Waiting for it.", _listed(use.locked))
                told = True
        elif not use.busy or time.monotonic() - last_hope > RELEASE_WAIT_S:
            _refuse_if_held_by_others(use, count)
        time.sleep(POLL_S)
    if lasting:
        lease.descriptors += tuple(filter(None, (_lock(f"served-{one}", fcntl.LOCK_EX) for one in lease.modules)))
    return lease


def likely_modules(count: int) -> tuple[int, ...]:
    """The modules that a launch would take now; on a host without enough of them, the first."""
    free = card_use().free if find_cards() else []
    return _neighbours(free, count) or tuple((visible_ids() or range(count))[:count])


@contextmanager
def hold_device(device: str) -> Iterator[None]:
    """For work in a child process: on `hpu`, lock one card and show the child that one alone."""
    if device != "hpu":
        yield
        return
    with lease_cards(1) as lease:
        module = str(lease.modules[0])
        # In lazy mode, nothing would run until a result is read.
        with temporary_environment({VISIBLE_VARIABLE: module, MODULE_VARIABLE: module, "PT_HPU_LAZY_MODE": "0"}):
            yield


def check_taken(leased: tuple[int, ...]) -> None:
    """Refuse a server that has booted on other cards than its own. Only hl-smi can tell."""
    if idle := [module.id for module in list_modules() or () if module.id in leased and not module.is_busy]:
        raise KilnError(
            f"The server was given module(s) {_listed(list(leased))}, but left {_listed(idle)} idle, so it runs on "
            f"cards that Kiln did not lock. Make sure that nothing else sets {MODULE_VARIABLE} for it, such as "
            "a wrapper round its python."
        )


def _survey() -> tuple[CardUse, Lease]:
    """Find who uses which card, and lease every free one."""
    if (modules := list_modules()) is not None:
        is_busy = {module.id: module.is_busy for module in modules}
    else:
        cards = find_cards()
        is_busy = dict.fromkeys(visible_ids() or range(cards.count if cards else 0), False)
    use, descriptors = CardUse([], [], []), []
    for module, busy in is_busy.items():
        descriptor = _lock(f"module-{module}", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if descriptor is None:
            (use.busy if _is_served(module) else use.locked).append(module)
        elif busy:
            use.busy.append(module)
            os.close(descriptor)
        else:
            use.free.append(module)
            descriptors.append(descriptor)
    return use, Lease(tuple(use.free), tuple(descriptors))


def _is_served(module: int) -> bool:
    if (descriptor := _lock(f"served-{module}", fcntl.LOCK_SH | fcntl.LOCK_NB)) is not None:
        os.close(descriptor)
    return descriptor is None


def _usable(use: CardUse) -> int:
    return len(use.free) + len(use.locked)


def _lock(name: str, how: int) -> int | None:
    folder = Path(os.environ.get(FOLDER_VARIABLE) or DEFAULT_FOLDER)
    path = folder / name
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        with suppress(FileExistsError):  # apart from opening: Linux refuses O_CREAT on another user's file in /tmp
            path.touch(exist_ok=False)
            path.chmod(0o444)
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise InputError(
            f"Cannot lock cards in {folder}: {error.strerror}. Set {FOLDER_VARIABLE} to a folder that all runs share."
        ) from None
    try:
        fcntl.flock(descriptor, how)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _neighbours(free: list[int], count: int) -> tuple[int, ...]:
    """Choose cards. Intel advises aligned runs, such as 0-3 or 4-7. Failing that, any. Empty if there are too few."""
    for first in free:
        run = tuple(range(first, first + count))
        if first % count == 0 and set(run) <= set(free):
            return run
    return tuple(free[:count]) if len(free) >= count else ()


def _refuse_if_held_by_others(use: CardUse, count: int) -> None:
    if (usable := _usable(use)) < count:
        advice = f"Another program holds module(s) {_listed(use.busy)}: `hl-smi` names it. Stop it, or lower --tp."
        lack = f"Lower --tp, or widen {VISIBLE_VARIABLE}."
        raise InputError(f"{count} card(s) are needed, and {usable} can be had. {advice if use.busy else lack}")


def _listed(modules: list[int]) -> str:
    return ", ".join(map(str, modules))

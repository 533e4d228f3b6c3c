"""Start and end a process sooner. A quarter of its time with torch, vLLM or Prefect goes to collecting no garbage."""

import atexit
import gc

FIRST_FULL_COLLECTION = 150  # in collections of the middle generation: a million objects, more than those imports make


def spare_full_collections() -> None:
    """Put off the first full collection, and skip those at exit. Call it before the large imports."""
    young, middle, old = gc.get_threshold()
    if not 0 < old < FIRST_FULL_COLLECTION:  # done already, or a Python that collects in steps
        return

    def as_before(phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2:
            gc.set_threshold(*gc.get_threshold()[:2], old)

    gc.set_threshold(young, middle, FIRST_FULL_COLLECTION)
    gc.callbacks.append(as_before)
    atexit.register(gc.freeze)

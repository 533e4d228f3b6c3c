"""Start and end a process sooner. A quarter of its time with torch, vLLM or Prefect goes to collecting no garbage."""

import atexit
import gc

FULL_COLLECTION_EVERY = 150  # collections of the middle generation: a million objects, more than those imports make


def spare_full_collections() -> None:
    """Make full collections rare, and skip those at exit. Call it before the large imports.

    No entry in `gc.callbacks` sets the threshold back: a Ctrl-C during a collection would be raised there, and lost.
    """
    young, middle, old = gc.get_threshold()
    if 0 < old < FULL_COLLECTION_EVERY:  # else done already, or a Python that collects in steps
        gc.set_threshold(young, middle, FULL_COLLECTION_EVERY)
        atexit.register(gc.freeze)

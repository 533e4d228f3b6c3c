"""Make this host look like one of Intel's containers, to Kiln and to the processes that it starts."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from kiln.core.accelerators import find_cards

STAND_INS = Path(__file__).with_name("gaudi_host")


@contextmanager
def gaudi_host(scratch, card="GAUDI2", count=8):
    metadata = scratch / "site" / "vllm_gaudi-0.26.0.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True, exist_ok=True)
    metadata.write_text("Name: vllm-gaudi\nVersion: 0.26.0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(STAND_INS)
        patch.syspath_prepend(scratch / "site")
        patch.setenv("PYTHONPATH", str(STAND_INS))
        patch.setenv("STAND_IN_CARDS", f"{card},{count}")
        find_cards.cache_clear()
        try:
            yield
        finally:
            find_cards.cache_clear()

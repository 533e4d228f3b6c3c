import os
import subprocess
import sys

import pytest

SCRIPT = """
import gc
from kiln.core.host.startup import spare_full_collections

full = lambda: gc.get_stats()[2]["collections"]
spare_full_collections()
spare_full_collections()
before, kept = full(), [[] for _ in range(500_000)]
assert full() == before
kept += [[] for _ in range(3_000_000)]
assert full() > before
assert not gc.callbacks  # Ctrl-C gets lost in them
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector works in steps")
def test_full_collections_are_rare_but_still_happen():
    subprocess.run([sys.executable, "-P", "-c", SCRIPT], env=os.environ | {"PYTHONPATH": ""}, check=True)

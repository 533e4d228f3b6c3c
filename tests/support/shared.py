"""Reference data that lives beside the repository. Tests that read it skip where it is absent."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("KILN_TEST_SHARED", Path(__file__).parents[3] / "shared"))
GOLDEN = SHARED / "golden"
DATA = SHARED / "data"

needs_golden = pytest.mark.skipif(not GOLDEN.is_dir(), reason="the golden files are not beside the repository")
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public texts are not beside the repository")

"""A Python that has Intel's vllm-gaudi, which the project neither contains nor fetches."""

import os

import pytest

VARIABLE = "KILN_TEST_PLUGIN_PYTHON"
PLUGIN_PYTHON = os.environ.get(VARIABLE)
needs_plugin = pytest.mark.skipif(not PLUGIN_PYTHON, reason=f"{VARIABLE} names no Python that has vllm-gaudi")

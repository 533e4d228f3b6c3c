"""The real models that benchmarks run on."""

from pathlib import Path

from kiln.core.checkpoint.source import locate_model
from kiln.core.recipe import DEMO


def fetch_model(name: str) -> Path:
    """The demo's model is taken at the demo's commit."""
    return locate_model(name, DEMO.revision if name == DEMO.model else None).fetch()

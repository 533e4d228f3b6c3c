"""Kiln from Python. Importing this is quick: torch, Prefect and MLflow load only when a function needs them."""

from kiln.api.benchmarking import BenchResult, bench
from kiln.api.exporting import Export, export
from kiln.api.releasing import calibrate, promote, quantize, release, verify
from kiln.api.seeing import history, status
from kiln.api.serving import serve
from kiln.api.settings import load_recipe
from kiln.core.errors import InputError, KilnError, UnsoundBundle, WriteError
from kiln.core.recipe import Recipe
from kiln.flows.outcome import Outcome
from kiln.serving.environment import switch_telemetry_off

switch_telemetry_off()  # now, since those libraries read them once, whoever imports them first

__all__ = [
    "BenchResult",
    "Export",
    "InputError",
    "KilnError",
    "Outcome",
    "Recipe",
    "UnsoundBundle",
    "WriteError",
    "bench",
    "calibrate",
    "export",
    "history",
    "load_recipe",
    "promote",
    "quantize",
    "release",
    "serve",
    "status",
    "verify",
]

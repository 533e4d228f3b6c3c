"""Have Intel Neural Compressor (INC) convert a model from Kiln's files, as a server does at start-up.

INC works on copies, so the files stay as they are. `inc_acceptance_card.py` says what is real and what stands in.
"""

import importlib.util
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from safetensors.torch import save_file

from kiln.core.inc.nodes import ScaleNode
from kiln.core.numerics.scale_rules import SCALE_FLOOR

needs_inc = pytest.mark.skipif(
    importlib.util.find_spec("neural_compressor") is None, reason="neural-compressor-pt is not installed"
)


@dataclass(frozen=True)
class Start:
    """One rank of a server, about to start."""

    config: Path
    modules: dict  # name -> weight, from `inc_acceptance_model.rank_modules`
    rank: int = 0
    world_size: int = 1


@dataclass(frozen=True)
class Outcome:
    error: str = ""  # INC's traceback
    derived: dict = field(default_factory=dict)  # scales from the measurements and live weights, with no scale file
    loaded: dict = field(default_factory=dict)  # scales with the files as they are
    unmeasured: list = field(default_factory=list)  # selected but without a node: each would raise at its first call

    @property
    def faults(self):
        """Beside fused attention softmax is never called, so cards record no node for it either."""
        faults = [self.error] if self.error else []
        faults += [f"{name} has no measurement" for name in self.unmeasured if not name.endswith(".softmax")]
        disputed = [name for name, scales in self.derived.items() if self.loaded.get(name) != scales]
        return faults + [f"{name} has other scales than INC derives" for name in disputed]


def run_inc(target, starts):
    """Key -> `Start` in, key -> `Outcome` out. All share one process, which takes seconds to launch."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs = []
        for index, start in enumerate(starts.values()):
            weights = Path(scratch, f"{index}.safetensors")
            save_file({name: weight.contiguous().clone() for name, weight in start.modules.items()}, weights)
            jobs.append([str(start.config.resolve()), str(weights), start.rank, start.world_size])
        command = [sys.executable, "-P", str(Path(__file__).with_name("inc_acceptance_card.py")), "results.json"]
        request = json.dumps({"target": target, "jobs": jobs})
        done = subprocess.run(command, input=request, cwd=scratch, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        results = json.loads(Path(scratch, "results.json").read_text())
    return dict(zip(starts, map(_outcome, results), strict=True))


def _outcome(result):
    if "error" in result:
        return Outcome(result["error"])
    # From a maximum of 0, which every expert matrix records, INC can derive a scale of 0. Kiln writes its floor.
    derived = _scale_nodes(result["derived"], zero=SCALE_FLOOR)
    return Outcome("", derived, _scale_nodes(result["loaded"], zero=0.0), result["unmeasured"])


def _scale_nodes(entries, zero):
    def frozen(value):
        if isinstance(value, dict):
            return {int(axis): frozen(scales) for axis, scales in value.items()}
        if isinstance(value, list):
            return tuple(map(frozen, value))
        return zero if value == 0 else value

    return {name: ScaleNode(*map(frozen, entry)) for name, entry in entries.items()}

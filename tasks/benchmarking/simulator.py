"""A run's simulator. It needs no registry, so a search can use it without MLflow."""

from kiln.core.bundle.manifest import Bundle
from kiln.core.host.accelerators import choose_device
from kiln.core.host.precision import multiplies_in_bf16
from kiln.core.models.pinned import Model
from kiln.core.recipe import Recipe
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Subject
from kiln.tasks.runtime.run import Run


def open_simulator(run: Run, recipe: Recipe, model: Model, limit: int) -> Simulator:
    device, checkpoint = choose_device(recipe.measure.device), model.checkpoint
    bf16 = device == "cpu" and multiplies_in_bf16(recipe.measure.precision, checkpoint.architecture.hidden)
    how = Subject(checkpoint.folder, is_bundle=False, context=limit, device=device, bf16=bf16)
    original = Simulated("original", checkpoint.folder, model.weights_key)
    return Simulator(run.home.cache, checkpoint.architecture, original, how, run.progress)


def as_simulated(role: str, bundle: Bundle) -> Simulated:
    return Simulated(role, bundle.folder, bundle.manifest.model_fingerprint, bundle.manifest.launch.kv_cache == "fp8")

"""Measure, once for each set of answers, how far the engine's original is from Kiln's own pass."""

from dataclasses import asdict

from kiln.core.disk.cache import input_key
from kiln.core.disk.stored import load_results, save_results
from kiln.core.evaluation.reference import EngineError, Probe, measure_engine
from kiln.tasks.benchmarking.served_model import RESULTS_FILE, ServedModel


def engine_errors(original: ServedModel, probes: list[Probe]) -> dict[str, float]:
    """Empty for a model that Kiln has no pass for."""
    run, plan = original.run, original.plan
    if not (probes and plan.recipe.gate.max_engine_error and any(layer.linears for layer in plan.architecture.layers)):
        return {}
    kind = dict[str, EngineError]
    entry = run.entry("benchmark", input_key("reference", original.fingerprint, [asdict(probe) for probe in probes]))
    entry.ensure(
        lambda into: save_results(
            into / RESULTS_FILE, kind, measure_engine(original.deployment.folder, probes, run.progress)
        )
    )
    return {part: error.ratio for part, error in load_results(entry.folder / RESULTS_FILE, kind).items()}

"""Measure, once for each set of answers, how far the engine's original is from Kiln's own pass."""

from dataclasses import asdict

from kiln.core.disk.cache import input_key
from kiln.core.disk.stored import load_results, save_results
from kiln.core.evaluation.reference import EngineError, choose_probes, measure_engine
from kiln.core.evaluation.suite import Answers, Suite
from kiln.tasks.benchmarking.served_model import RESULTS_FILE, ServedModel


def engine_errors(original: ServedModel, suite: Suite, answers: Answers) -> dict[str, float]:
    """Empty for a model that Kiln has no pass for."""
    run, plan, probes = original.run, original.plan, choose_probes(suite, answers)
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

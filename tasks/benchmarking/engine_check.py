"""Measure, once for each set of answers, how far the engine's original is from Kiln's own pass."""

from dataclasses import asdict

from kiln.core.disk.cache import input_key
from kiln.core.disk.stored import load_results, save_results
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.reference import EngineError, Probe, measure_engine
from kiln.serving.deployment import config_in
from kiln.tasks.benchmarking.served_model import RESULTS_FILE, ServedModel

OTHER_REFERENCE = Gap(
    "the reference",
    "the server at the reference URL does not compute this model as Kiln does, so it can judge nothing; have it serve "
    "the original in BF16, or raise gate.max_engine_error",
    "faithful",
)


def check_engine(findings: Findings, original: ServedModel, probes: list[Probe], *, is_remote: bool) -> None:
    """Add the engine's errors to the findings. With `is_remote`, the probes are from the operator's reference."""
    plan = original.plan
    if not (probes and plan.recipe.gate.max_engine_error and any(layer.linears for layer in plan.architecture.layers)):
        return
    if config_in(original.deployment.folder).get("quantization_config"):  # BF16's rounding is no yardstick for FP8's
        findings.notes.append("The engine itself was not checked, since the original was served in FP8.")
        return
    errors = _errors(original, probes)
    if is_remote and not max(errors.values()) <= plan.recipe.gate.max_engine_error:
        findings.gaps.append(OTHER_REFERENCE)
        findings.generation.clear()  # or the candidate would fail for the reference's fault
    else:
        findings.engine_errors = errors


def _errors(original: ServedModel, probes: list[Probe]) -> dict[str, float]:
    run, limit, kind = original.run, original.plan.served_limit, dict[str, EngineError]
    key = input_key("reference", original.fingerprint, limit, [asdict(probe) for probe in probes])
    (entry := run.entry("benchmark", key)).ensure(
        lambda into: save_results(
            into / RESULTS_FILE, kind, measure_engine(original.deployment.folder, probes, limit, run.progress)
        )
    )
    return {part: error.ratio for part, error in load_results(entry.folder / RESULTS_FILE, kind).items()}

"""One command to type after a verdict."""

import shlex
from pathlib import Path

import yaml

from kiln.core.evaluation.checks import SAMPLED, Decision
from kiln.core.evaluation.diagnosis import samples_to_settle
from kiln.core.evaluation.gate import REQUIRED_BACKEND
from kiln.core.planning.plan import Plan
from kiln.core.planning.recipe_file import with_absolute_paths
from kiln.core.recipe import changed
from kiln.tasks.benchmarking.figures import Figures

RECIPE_FILE = "recipe.yaml"
READS_THE_CACHE = {"decoding", "load", "length"}


def after_refusal(plan: Plan, figures: Figures, decision: Decision, bundle: Path, logs: Path) -> str:
    """The likeliest way to a pass. The run's recipe is saved in `logs`, since it may have come from flags or a form."""
    recipe = with_absolute_paths(changed(plan.recipe, {"name": plan.name}))
    (saved := logs / RECIPE_FILE).write_text(yaml.safe_dump(recipe.model_dump(mode="json", exclude_defaults=True)))
    findings, kv_cache = figures.findings, figures.kv_cache
    again: list[object] = ["promote", bundle, saved]
    if decision.verdict == "fail":
        flags = _gentler_flags(plan, decision, kv_cache)
        words = ["run", saved, *flags] if flags else ["serve", bundle, "--allow-failed"]
    elif needed := samples_to_settle(findings, decision):
        words = [
            *again,
            "--max-eval-samples",
            needed,
            *([] if findings.has_spare_rows else ["--eval-data", "MORE_TEXT"]),
        ]
    elif decision.unsettled and (flags := _gentler_flags(plan, decision, kv_cache)):
        words = ["run", saved, *flags]
    elif any(gap.name == REQUIRED_BACKEND for gap in decision.gaps):
        words = [*again, "--backend", recipe.gate.require_backend]
    else:
        words = again
    return shlex.join(["kiln", *map(str, words)])


def _gentler_flags(plan: Plan, decision: Decision, kv_cache: str) -> list[str]:
    """The next way of quantizing that loses less. Empty if FP8 is not the cause, or this run made no bundle."""
    config = plan.recipe.quantization
    subjects = {check.subject for check in decision.checks if check.verdict == decision.verdict}
    is_made_here = (plan.quant.data or plan.quant.recording) and plan.quant.kind.has_own_scales
    if not (is_made_here and subjects & {*SAMPLED, "task", "cases", "scales"}) or "engine" in subjects:
        return []
    if kv_cache == "fp8" and subjects <= READS_THE_CACHE:
        return ["--kv-cache", "bf16"]
    if "scales" in subjects and plan.quant.scheme.scale_method != "maxabs_pow2":
        return ["--scale-method", "maxabs_pow2"]
    if subjects <= {"load"} or (subjects <= {"cases"} and decision.causes) or not plan.quant.data:
        return []
    if config.preset == "intel":
        return ["--preset", "tuned"]
    if kv_cache == "fp8":
        return ["--kv-cache", "bf16"]
    if config.preset != "dynamic" and not config.scale_method:
        return ["--preset", "dynamic"]
    return ["--keep-share", f"{min((config.keep_share or 0) + 0.1, 1):g}"]

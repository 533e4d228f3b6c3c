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


def after_refusal(plan: Plan, figures: Figures, decision: Decision, bundle: Path, logs: Path) -> str:
    """The likeliest way to a pass. The run's recipe is saved in `logs`, since it may have come from flags or a form."""
    recipe, saved, findings = plan.recipe, _save_recipe(plan, logs), figures.findings
    again: list[object] = ["promote", bundle, saved]
    if decision.verdict == "fail":
        flags = _gentler_flags(plan, decision)
        words = ["run", saved, *flags] if flags else ["serve", bundle, "--allow-failed"]
    elif needed := samples_to_settle(findings, decision):
        words = [
            *again,
            "--max-eval-samples",
            needed,
            *([] if findings.has_spare_rows else ["--eval-data", "MORE_TEXT"]),
        ]
    elif decision.unsettled and (flags := _gentler_flags(plan, decision)):
        words = ["run", saved, *flags]
    elif any(gap.name == REQUIRED_BACKEND for gap in decision.gaps):
        words = [*again, "--backend", recipe.gate.require_backend]
    else:
        words = again
    return shlex.join(["kiln", *map(str, words)])


def after_search(plan: Plan, decision: Decision, logs: Path) -> str:
    """The likeliest way to a pass after no trial passed."""
    cards, flags = plan.recipe.quantization.cards, ["--until", "plan"]
    if decision.verdict == "inconclusive":
        flags = ["--eval-data", "MORE_TEXT"]
    elif cards:
        flags = ["--cards", str(2 * cards)]
    elif plan.recipe.quantization.effort == "standard":
        flags = ["--effort", "thorough"]
    return shlex.join(["kiln", "run", str(_save_recipe(plan, logs)), *flags])


def _save_recipe(plan: Plan, logs: Path) -> Path:
    """Without what the plan chose itself, which another preset or other cards would change."""
    chosen: dict[str, object] = {"serving.tp": 1} if plan.recipe.quantization.cards else {}
    chosen |= {"gate.defaults": None} if plan.quant.scheme.weight_format == plan.recipe.gate.defaults else {}
    recipe = with_absolute_paths(changed(plan.recipe, {"name": plan.name, **chosen}))
    logs.mkdir(parents=True, exist_ok=True)
    (saved := logs / RECIPE_FILE).write_text(yaml.safe_dump(recipe.model_dump(mode="json", exclude_defaults=True)))
    return saved


def _gentler_flags(plan: Plan, decision: Decision) -> list[str]:
    """A way of quantizing that loses less. Empty if rounding is not the cause, or this run made no bundle."""
    config = plan.recipe.quantization
    subjects = {check.subject for check in decision.checks if check.verdict == decision.verdict}
    is_made_here = (plan.quant.data or plan.quant.recording) and plan.quant.kind.has_own_scales
    if not (is_made_here and subjects & {*SAMPLED, "task", "cases", "scales"}) or "engine" in subjects:
        return []
    if "scales" in subjects and plan.quant.scheme.scale_method != "maxabs_pow2":
        return ["--scale-method", "maxabs_pow2"]
    if subjects <= {"load"}:
        return ["--kv-cache", "bf16"] if plan.quant.scheme.kv_cache == "fp8" else []
    if subjects <= {"cases"} and decision.causes:
        return []
    if config.searches:
        return ["--effort", "thorough"] if config.effort == "standard" else []
    return ["--preset", "auto"]

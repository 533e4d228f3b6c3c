"""Stage `gate`: judge the figures, look for the cause of a refusal, and note the verdict in the bundle."""

from dataclasses import replace

from kiln.core.checkpoint.checkpoint import Checkpoint
from kiln.core.checkpoint.manifest import MANIFEST, Verification, read_manifest
from kiln.core.errors import KilnError
from kiln.core.evaluation.diagnosis import inspect_bundle, read_symptoms
from kiln.core.evaluation.gate import Decision, judge
from kiln.tasks.benchmark import Figures
from kiln.tasks.dataset import Datasets
from kiln.tasks.notifications import announce
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.report import publish_report
from kiln.tasks.run import current_run
from kiln.tasks.scale_check import check_scales
from kiln.tasks.stage import stage


@stage("gate")
def apply_gate(plan: Plan, bundle: Bundle, figures: Figures, datasets: Datasets | None = None) -> Decision:
    assert plan.engine, "a plan that serves has an engine"
    if read_manifest(bundle.folder).files != bundle.manifest.files:
        raise KilnError(f"{bundle.folder} was replaced while it was benchmarked. Give each run its own --output.")
    tracker, limits, serving = current_run().tracker, plan.recipe.gate, plan.recipe.serving
    decision = judge(figures.findings, limits, plan.backend)
    causes = []
    if bundle.manifest.kind == "compressed-tensors":
        source = Checkpoint(plan.source.fetch())
        checks, faults = check_scales(plan, bundle, source, datasets)
        decision = replace(decision, checks=(*decision.checks, *checks))
        if any(check.subject != "speed" and not check.passed for check in decision.checks):
            causes = inspect_bundle(bundle.folder, bundle.manifest, source, faults)
    causes += read_symptoms(figures.findings, decision, limits)
    decision = replace(decision, causes=tuple(causes))
    verification = Verification(
        backend=plan.backend,
        engine=plan.engine.software,
        verdict=decision.verdict,
        extra_flags=serving.extra_flags,
        buckets=serving.buckets,
    )
    bundle.manifest.model_copy(update={"verification": verification}).write(bundle.folder)
    tracker.artifact(bundle.folder / MANIFEST)
    texts = {"reasons": decision.reasons, "causes": decision.causes, "notes": figures.findings.notes}
    tracker.tags({"kiln.verdict": decision.verdict} | {f"kiln.{key}": "; ".join(lines) for key, lines in texts.items()})
    publish_report(plan, figures, decision)
    if decision.verdict != "pass" and plan.recipe.until != "gate":
        announce(
            "refused", plan.name, f"The verdict is {decision.verdict}: {'; '.join(decision.reasons)}.", tracker.run_id
        )
    return decision

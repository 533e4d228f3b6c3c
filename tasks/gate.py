"""Stage `gate`: judge the figures, and note the verdict in the bundle."""

from kiln.core.checkpoint.manifest import MANIFEST, Verification, read_manifest
from kiln.core.errors import KilnError
from kiln.core.evaluation.gate import Decision, decide
from kiln.tasks.benchmark import Figures
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage


@stage("gate")
def apply_gate(plan: Plan, bundle: Bundle, figures: Figures) -> Decision:
    assert plan.engine, "a plan that serves has an engine"
    if read_manifest(bundle.folder).files != bundle.manifest.files:
        raise KilnError(f"{bundle.folder} was replaced while it was benchmarked. Give each run its own --output.")
    tracker, decision = current_run().tracker, decide(figures.quality, plan.recipe.gate)
    verification = Verification(backend=plan.backend, engine=plan.engine.software, verdict=decision.verdict)
    bundle.manifest.model_copy(update={"verification": verification}).write(bundle.folder)
    tracker.artifact(bundle.folder / MANIFEST)
    tracker.tags({"kiln.verdict": decision.verdict, "kiln.reasons": "; ".join(decision.reasons)})
    return decision

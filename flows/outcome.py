"""What a flow returns."""

from dataclasses import dataclass, field
from pathlib import Path

from kiln.core.bundle.estimate import Estimate
from kiln.core.choices import Backend, Target
from kiln.core.evaluation.gate import Decision, Verdict
from kiln.serving.backends import Engine
from kiln.tasks.benchmark import Figures
from kiln.tasks.plan import Plan
from kiln.tasks.registry.versions import Release
from kiln.tasks.runtime.listener import StageRecord
from kiln.tasks.runtime.run import Run


@dataclass
class Outcome:
    """Filled in as the stages go. `--json` prints it as it is."""

    model: str
    target: Target
    backend: Backend
    engine: Engine | None
    mlflow_experiment_id: str
    mlflow_run_id: str
    stages: dict[str, StageRecord]
    estimate: Estimate
    bundle: Path | None = None
    figures: Figures | None = None
    verdict: Verdict | None = None
    reasons: list[str] = field(default_factory=list)
    release: Release | None = None
    tree: Path | None = None  # this and the next come from the flow `calibrate`
    card_counts: list[int] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    report: Path | None = None
    handed_over_to: str | None = None  # the id of a flow run
    faithful: Verdict | None = None  # to its own source
    replace: Verdict | None = None  # the champion? `verdict` is the worse of these two
    waits: bool = False  # it is faithful, and only a person can say that it should replace the champion
    challenger: Release | None = None  # where it waits

    def note(self, decision: Decision) -> None:
        self.verdict, self.reasons, self.causes = decision.verdict, decision.reasons, list(decision.causes)
        self.faithful, self.replace, self.waits = (
            decision.answer("faithful"),
            decision.answer("replace"),
            decision.waits,
        )


def begin_outcome(run: Run, plan: Plan) -> Outcome:
    return Outcome(
        model=plan.source.model,
        target=plan.scheme.target,
        backend=plan.backend,
        engine=plan.engine,
        mlflow_experiment_id=run.tracker.experiment_id,
        mlflow_run_id=run.tracker.run_id,
        stages=run.stages,
        estimate=plan.estimate,
    )

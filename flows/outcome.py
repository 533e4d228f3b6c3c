"""What a flow returns. It imports nothing heavy, since `kiln.api` exports it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kiln.core.bundle.estimate import Estimate
    from kiln.core.bundle.manifest import Bundle, CheckRecord
    from kiln.core.choices import Backend, Target, Verdict
    from kiln.core.evaluation.checks import Decision
    from kiln.core.planning.forecast import Forecast
    from kiln.core.planning.plan import Plan
    from kiln.core.search.trial import SearchTrial
    from kiln.serving.backends import Engine
    from kiln.serving.plan import ServePlan
    from kiln.tasks.benchmarking.figures import Figures
    from kiln.tasks.registry.versions import Release
    from kiln.tasks.runtime.listener import StageRecord
    from kiln.tasks.runtime.run import Run


@dataclass
class Outcome:
    """What a run made, and what the gate said of it. `--json` prints these fields."""

    model: str
    target: Target
    backend: Backend
    engine: Engine | None
    mlflow_experiment_id: str | None
    mlflow_run_id: str | None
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
    checks: list[CheckRecord] = field(default_factory=list)
    next_step: str | None = None  # a command to type
    fp8_share: float | None = None  # of the weights in the layers' matrices
    int4_share: float | None = None
    trials: list[SearchTrial] = field(default_factory=list)  # of the preset auto
    forecast: Forecast = field(default_factory=dict)  # by stage: what the plan expected of it

    @property
    def passed(self) -> bool:
        """Whether the gate passed it. False too if the run stopped before the gate."""
        return self.verdict == "pass"

    def note_bundle(self, bundle: Bundle) -> None:
        self.fp8_share, self.int4_share = bundle.fp8_share, bundle.int4_share

    def note(self, decision: Decision) -> None:
        self.verdict, self.reasons, self.causes = decision.verdict, decision.reasons, list(decision.causes)
        self.checks = list(decision.records)
        self.faithful, self.replace, self.waits = (
            decision.answer("faithful"),
            decision.answer("replace"),
            decision.waits,
        )


def begin_outcome(run: Run, plan: Plan, serving: ServePlan | None) -> Outcome:
    return Outcome(
        model=plan.model.source.model,
        target=plan.quant.scheme.target,
        backend=plan.backend,
        engine=serving.engine if serving else None,
        mlflow_experiment_id=run.tracker.experiment_id,
        mlflow_run_id=run.tracker.run_id,
        stages=run.stages,
        estimate=plan.estimate,
        forecast=plan.forecast,
    )

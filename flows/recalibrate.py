"""The flow `recalibrate`: look at fresh traffic, and make a new release only for a reason."""

import logging
from dataclasses import dataclass, field
from typing import Literal

from filelock import FileLock, Timeout
from prefect import flow

from kiln.core.drift.judgement import Drift
from kiln.core.planning.plan import Plan
from kiln.core.recipe import Recipe, changed
from kiln.flows.judging import concluded, ending
from kiln.flows.outcome import Outcome
from kiln.flows.promote import promote
from kiln.flows.release import release
from kiln.tasks.benchmarking.report import publish_recalibration
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.plan import plan_run
from kiln.tasks.recalibration import measure_drift, remember_release, review_champion
from kiln.tasks.retest import ask_serving_pool
from kiln.tasks.runtime.listener import StageRecord
from kiln.tasks.runtime.tracked_run import TrackedRun, tracked_run
from kiln.tasks.traffic import calibrated_on, collect_traffic, judged_on

log = logging.getLogger(__name__)

Action = Literal["release", "retest", "no change", "no traffic", "held", "skipped"]


@dataclass
class Recalibration:
    mlflow_run_id: str
    stages: dict[str, StageRecord]
    action: Action = "no change"
    reasons: list[str] = field(default_factory=list)
    drift: Drift | None = None
    outcome: Outcome | None = None  # of the release or retest
    handed_over_to: str | None = None  # the id of the flow run that checks the serving pool's engine


@flow(name="recalibrate", persist_result=False)
def recalibrate(recipe: Recipe, force: bool = False) -> Recalibration:
    """Measure fresh traffic against the champion's scales. Release, retest, or record that nothing has changed.

    Args:
        recipe: The release, with the traffic and the limits of drift under `schedule`.
        force: Make a release without a reason, even after a rollback.
    """
    with tracked_run(recipe) as run:
        plan, _ = plan_run(run, changed(recipe, {"until": "plan"}))
        result = Recalibration(run.tracker.run_id, run.stages)
        try:
            run.resources.enter_context(FileLock(run.home.running / f"{plan.name}.recalibrating").acquire(timeout=0))
        except Timeout:
            result.action, result.reasons = "skipped", [f"another recalibration of {plan.name} is running"]
        else:
            _act(run, result, plan, changed(recipe, {"until": None}), force)
        return published(run, result, recipe)


def published(run: TrackedRun, result: Recalibration, recipe: Recipe) -> Recalibration:
    log.info("%s: %s.", result.action.capitalize(), "; ".join(result.reasons))
    verdict = result.outcome.verdict if result.outcome else None
    publish_recalibration(run, result.action, result.reasons, result.drift, recipe.schedule, verdict)
    if result.action == "held":
        return ending(result, "Held", "; ".join(result.reasons))
    if result.outcome and result.action == "retest" and not (result.outcome.release or result.outcome.challenger):
        why = "; ".join(result.outcome.reasons)
        return ending(
            result, "RetestFailed", f"The champion did not pass, and is still the champion: {why}.", alarming=True
        )
    return concluded(result.outcome, result) if result.outcome else result


def _act(run: TrackedRun, result: Recalibration, plan: Plan, recipe: Recipe, force: bool) -> None:
    traffic = collect_traffic(run, plan.recipe)
    review = review_champion(run, plan, fetch_checkpoint(run, plan.model), recipe)
    reasons = [*review.release_for, "it was asked for"] if force else review.release_for
    if traffic and review.champion and not reasons:
        result.drift = measure_drift(run, plan, review.champion, traffic)
        reasons = result.drift.reasons

    if review.held_by and (reasons or review.retest_for) and not force:
        result.action = "held"
        result.reasons = [f"{review.held_by}, so only a forced run may act on this", *reasons, *review.retest_for]
    elif reasons:
        result.action, result.reasons = "release", reasons
        made = result.outcome = release(calibrated_on(run, traffic, plan, recipe))
        if made.bundle and (made.release or made.challenger or made.handed_over_to):
            remember_release(run, plan, made.bundle, made.release or made.challenger, traffic)
    elif review.retest_for and review.champion:
        result.action, result.reasons = "retest", review.retest_for
        result.outcome = promote(f"models:/{plan.name}/{review.champion.number}", judged_on(run, traffic, recipe))
    elif traffic:
        checked = "checkpoint and recipe" if recipe.hand_over else "checkpoint, recipe and engine"
        result.reasons = [f"the traffic fits the champion, and {checked} are as they were"]
    else:
        result.action = "no traffic"
        result.reasons = [f"the window has fewer than {recipe.schedule.min_requests} different requests"]

    if recipe.hand_over and not reasons:
        result.handed_over_to = ask_serving_pool(run, plan, recipe)
        result.reasons.append("the serving pool will check its engine")

"""The flow `retest`: the part of a recalibration that needs the engine, for a work pool that serves."""

from prefect import flow

from kiln.core.recipe import Recipe, changed
from kiln.flows.promote import promote
from kiln.flows.recalibrate import Recalibration, published
from kiln.tasks.bundle import inputs_to_judge
from kiln.tasks.plan import plan_run
from kiln.tasks.registry.holds import standing_rollback
from kiln.tasks.registry.versions import find_version, no_such
from kiln.tasks.retest import retest_reasons
from kiln.tasks.runtime.tracked_run import tracked_run


@flow(name="retest", persist_result=False)
def retest(recipe: Recipe) -> Recalibration:
    """Judge the champion again if this host's engine, or the recipe's serving, benchmark or gate, has changed.

    Args:
        recipe: The release whose champion is meant.
    """
    with tracked_run(recipe) as run:
        inputs, client = inputs_to_judge(changed(recipe, {"until": "plan"})), run.tracker.client
        plan, _ = plan_run(run, inputs.recipe, inputs)
        if not (champion := find_version(client, plan.name)):
            raise no_such(client, f"champion of {plan.name}")
        result = Recalibration(run.tracker.run_id, run.stages, reasons=retest_reasons(plan, champion.tags))
        if not result.reasons:
            result.reasons = ["the engine, and the recipe's serving, benchmark and gate, are as they were"]
        elif undone := standing_rollback(client, plan.name):
            result.action = "held"
            result.reasons.insert(0, f"version {undone.version} was rolled back, so only `promote` may act on this")
        else:
            result.action = "retest"
            result.outcome = promote(f"models:/{plan.name}/{champion.version}", changed(recipe, {"until": None}))
        return published(run, result, recipe)

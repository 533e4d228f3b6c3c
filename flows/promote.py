"""The flow `promote`: judge a bundle that is already prepared, as on a Gaudi host after a rehearsal on a CPU."""

from dataclasses import replace

from prefect import flow

from kiln.core.recipe import Recipe, model_slug
from kiln.flows.judging import concluded, judge_and_promote
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.tasks.benchmark import enter_original
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.dataset import covering, draw_datasets
from kiln.tasks.plan import plan_run
from kiln.tasks.prepare import verify_prepared
from kiln.tasks.prepared import find_prepared, missing_texts, take_bundle, without_preparation
from kiln.tasks.register import note_failed_retest
from kiln.tasks.run import failure_announced, tracked_run
from kiln.tasks.traffic import with_traffic_here


@flow(name="promote", persist_result=False)
def promote(bundle: str, recipe: Recipe) -> Outcome:
    """Verify a prepared bundle, benchmark it on this host, and promote it if it holds.

    Args:
        bundle: A bundle's folder, or an address such as models:/NAME@candidate.
        recipe: Where the original is, and how to serve and judge. What made the bundle comes from its manifest.
    """
    with failure_announced(recipe.name or model_slug(recipe.model)):
        prepared = find_prepared(bundle)
        settled = prepared.settle(recipe)
    with tracked_run(settled) as run:
        judging = without_preparation(settled)
        plan = replace(plan_run(with_traffic_here(judging)), data=None)
        outcome = begin_outcome(run, plan)
        model = fetch_checkpoint(plan)
        outcome.bundle, texts = take_bundle(prepared, model, recipe)
        datasets = draw_datasets(plan, model, texts, missing_texts(prepared, texts, recipe, plan))
        plan = covering(plan, datasets)
        original = enter_original(plan, model, datasets)
        assert original, "a settled recipe serves"
        judge_and_promote(
            outcome, plan, datasets, original, replace(verify_prepared(outcome.bundle), spares_release=False)
        )
        if prepared.version and settled.until != "gate" and not (outcome.release or outcome.challenger):
            note_failed_retest(prepared.version, outcome.reasons)
        return concluded(outcome, outcome)

"""The flow `promote`: judge a bundle that is already prepared, as on a Gaudi host after a rehearsal on a CPU."""

from dataclasses import replace

from prefect import flow

from kiln.core.recipe import Recipe, changed, model_slug
from kiln.flows.judging import concluded, judge_and_promote
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.tasks.benchmark import enter_original
from kiln.tasks.bundle import find_prepared, missing_texts, plan_to_judge, take_bundle
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.dataset import covering, draw_datasets
from kiln.tasks.prepare import verify_prepared
from kiln.tasks.runtime.run import failure_announced, tracked_run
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
        plan = plan_to_judge(with_traffic_here(changed(settled, {"hand_over": None})))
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
        return concluded(outcome, outcome)

"""The flow `release`: from a checkpoint to a registered bundle."""

from prefect import flow

from kiln.core.recipe import Recipe
from kiln.flows.building import find_ranges, find_scheme
from kiln.flows.judging import concluded, judge_and_promote, refuse_search
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.serving.plan import served_limit
from kiln.tasks.benchmark import start_original
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.dataset import draw_datasets
from kiln.tasks.plan import plan_run
from kiln.tasks.prepare import prepare_bundle, verify_prepared
from kiln.tasks.register import hand_over
from kiln.tasks.registry.champion import install_if_champion
from kiln.tasks.rival import same_sourced_champion
from kiln.tasks.runtime.tracked_run import tracked_run


@flow(name="release", persist_result=False)
def release(recipe: Recipe) -> Outcome:
    """Calibrate a model, prepare its weights, benchmark them against the original, and promote them if they hold.

    Args:
        recipe: Everything that decides the release.
    """
    with tracked_run(recipe) as run:
        plan, serving = plan_run(run, recipe)
        outcome = begin_outcome(run, plan, serving)
        if recipe.until == "plan":
            return concluded(outcome, outcome)
        model = fetch_checkpoint(run, plan.model)
        datasets = draw_datasets(run, plan, model)
        original = start_original(run, serving, model, datasets, plan.quant.data) if serving else None
        model = model.served_at(original.plan.served_limit if original else served_limit(plan, datasets.longest))
        ranges = find_ranges(run, plan.quant, model, datasets.calibration)
        if recipe.until == "measure":
            return concluded(outcome, outcome)
        rival = same_sourced_champion(run, plan, model) if plan.space else None
        plan, scales, found = find_scheme(run, plan, model, datasets, ranges, rival)
        outcome.estimate, outcome.trials = plan.estimate, found.trials if found else []
        if found and not found.passed:
            refuse_search(run, outcome, found)
            return concluded(outcome, outcome)
        if plan.output:
            install_if_champion(run, plan.name, plan.output)
        outcome.bundle = prepare_bundle(run, plan, plan.quant, model, datasets.texts, ranges, scales)
        bundle = verify_prepared(run, outcome.bundle, scales)
        outcome.note_bundle(bundle)
        if original:
            judge_and_promote(run, outcome, plan, model, datasets, original, bundle)
        elif recipe.hand_over and not recipe.until:
            outcome.handed_over_to = hand_over(run, plan, bundle)
        return concluded(outcome, outcome)

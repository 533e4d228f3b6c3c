"""The flow `release`: from a checkpoint to a registered FP8 bundle."""

from prefect import flow

from kiln.core.recipe import Recipe
from kiln.flows.judging import concluded, judge_and_promote
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.tasks.benchmark import enter_original
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.dataset import covering, draw_datasets
from kiln.tasks.measure import UNMEASURED, measure_ranges
from kiln.tasks.plan import plan_run
from kiln.tasks.prepare import prepare_bundle, verify_prepared
from kiln.tasks.recordings import expand_recordings, postprocess_recordings, unify_recordings
from kiln.tasks.register import hand_over
from kiln.tasks.runtime.run import tracked_run
from kiln.tasks.scales import choose_scales, no_scales
from kiln.tasks.sensitivity import spare_sensitive_layers
from kiln.tasks.tune import tune_rounding


@flow(name="release", persist_result=False)
def release(recipe: Recipe) -> Outcome:
    """Calibrate a model, prepare its FP8 weights, benchmark them against the original, and promote them if they hold.

    Args:
        recipe: Everything that decides the release.
    """
    with tracked_run(recipe) as run:
        plan = plan_run(recipe)
        outcome = begin_outcome(run, plan)
        if recipe.until == "plan":
            return outcome

        model = fetch_checkpoint(plan)
        datasets = draw_datasets(plan, model)
        plan = covering(plan, datasets)
        original = enter_original(plan, model, datasets)
        if plan.recording:
            recorded = postprocess_recordings(plan)
            ranges = expand_recordings(plan, recorded, unify_recordings(plan, model, recorded))
        else:
            ranges = measure_ranges(plan, model, datasets) if plan.data else UNMEASURED
        if recipe.until == "measure":
            return outcome

        wish = plan.recipe.quantization
        if wish.ranks_layers:
            plan = spare_sensitive_layers(plan, model, datasets, ranges)
        scales = choose_scales(plan, model, ranges) if plan.scheme.needs_ranges(plan.architecture) else no_scales(plan)
        if wish.preset != "intel" and not plan.scheme.keeps_source:
            scales = tune_rounding(plan, model, datasets, ranges, scales)
        outcome.bundle = prepare_bundle(plan, model, datasets, ranges, scales)
        bundle = verify_prepared(outcome.bundle, scales)
        if original:
            judge_and_promote(outcome, plan, datasets, original, bundle)
        elif recipe.hand_over and not recipe.until:
            outcome.handed_over_to = hand_over(plan, bundle)
        return concluded(outcome, outcome)

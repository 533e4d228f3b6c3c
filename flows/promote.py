"""The flow `promote`: judge a bundle that is already prepared, as on a Gaudi host after a rehearsal on a CPU."""

from dataclasses import replace

from prefect import flow

from kiln.core.recipe import Recipe, changed, model_slug
from kiln.flows.judging import concluded, judge_and_promote
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.tasks.adopt import ForeignCheckpoint, adopt_checkpoint
from kiln.tasks.benchmark import start_original
from kiln.tasks.bundle import find_prepared, inputs_to_judge, missing_held_out, missing_texts, take_bundle
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.dataset import draw_datasets
from kiln.tasks.plan import plan_run
from kiln.tasks.prepare import verify_prepared
from kiln.tasks.registry.version_tags import lineage_of
from kiln.tasks.runtime.tracked_run import failure_announced, tracked_run
from kiln.tasks.traffic import with_traffic_here


@flow(name="promote", persist_result=False)
def promote(bundle: str, recipe: Recipe) -> Outcome:
    """Verify a prepared bundle, benchmark it on this host, and promote it if it holds.

    Args:
        bundle: A bundle's folder, a checkpoint that another tool quantized, or an address such as models:/NAME/3.
        recipe: Where the original is, and how to serve and judge. What made the bundle comes from its manifest.
    """
    with failure_announced(recipe.name or model_slug(recipe.model)):
        prepared = find_prepared(bundle)
        resolved = prepared.resolve(recipe)
    with tracked_run(resolved) as run:
        inputs = inputs_to_judge(with_traffic_here(run, changed(resolved, {"hand_over": None})))
        plan, serving = plan_run(run, inputs.recipe, inputs)
        assert serving, "a resolved recipe serves"
        outcome = begin_outcome(run, plan, serving)
        model = fetch_checkpoint(run, plan.model)
        if isinstance(prepared, ForeignCheckpoint):
            outcome.bundle, texts = adopt_checkpoint(run, plan, prepared, model), None
            gaps = missing_held_out(serving)
        else:
            run.lineage = lineage_of(prepared.version.tags) if prepared.version else {}
            outcome.bundle, texts = take_bundle(run, prepared, model, recipe)
            gaps = missing_held_out(serving) or missing_texts(prepared, texts, recipe, serving)
        datasets = draw_datasets(run, plan, model, texts, gaps)
        original = start_original(run, serving, model, datasets, None)
        verified = replace(verify_prepared(run, outcome.bundle), spares_release=False)
        outcome.note_bundle(verified)
        judge_and_promote(run, outcome, plan, model, datasets, original, verified)
        return concluded(outcome, outcome)

"""Stage `plan`: decide everything that needs no weights, so that a mistake costs seconds."""

import logging
from dataclasses import replace
from pathlib import Path

from kiln.core.bundle.estimate import LIBRARY_BYTES
from kiln.core.inc.selection import half_matched
from kiln.core.planning.forecast import StageCost, costs_of
from kiln.core.planning.inputs import Inputs, find_inputs
from kiln.core.planning.plan import Plan, explain_changes, plan_release
from kiln.core.planning.shortages import check_disk, check_memory, warn_of_cards
from kiln.core.progress import duration
from kiln.core.recipe import Recipe
from kiln.kernels.registry import describe_choice
from kiln.serving.backends import BACKENDS
from kiln.serving.forecast import with_benchmark
from kiln.serving.gaudi.buckets.bucket_file import DERIVE, read_buckets
from kiln.serving.plan import ServePlan, engine_facts, plan_serving
from kiln.serving.process.ports import claim_port, release_port
from kiln.tasks.checkpoint import source_tags
from kiln.tasks.cluster.address import check_ray
from kiln.tasks.locating import SOURCE_PAGE, locate
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)

WORTH_SAYING_S = 60


@stage("plan")
def plan_run(run: Run, recipe: Recipe, inputs: Inputs | None = None) -> tuple[Plan, ServePlan | None]:
    """`inputs` stand in for those that the recipe names."""
    if recipe.serving.port:
        run.resources.callback(release_port, recipe.serving.port)
    plan, serving = make_plan(inputs or find_inputs(recipe, locate))
    explain_changes(recipe, plan)
    if recipe.serving.backend == "auto" and not BACKENDS[plan.backend].serves:
        log.info("A server for this model would not fit this host's memory, so it is judged on %s.", plan.backend)
    if recipe.until in (None, "plan"):
        plan = replace(plan, forecast=plan.forecast | {"register": _registering(run, plan)})
    warn_of_cards(plan)
    check_disk(plan, run.home)
    _report_forecast(run, plan)
    for warning in BACKENDS[plan.backend].warnings() if serving else ():
        log.warning("%s", warning)
    kernels, scheme = describe_choice(), plan.quant.scheme
    if kernels.fallback:
        log.warning("The kernels run on a fallback: %s.", kernels.fallback)
    run.tracker.tags(
        {
            **source_tags(plan.model.source),
            "kiln.name": plan.name,
            "kiln.commit": plan.model.source.commit,
            "kiln.family": plan.model.architecture.model_type,
            "kiln.target": scheme.target,
            "kiln.preset": plan.quant.config.preset,
            "kiln.scale_method": scheme.scale_method if scheme.needs_method else "none",
            "kiln.kv_cache": scheme.kv_cache,
            "kiln.kernels": kernels.variant,
            "kiln.kernels_fallback": kernels.fallback or "no",
        }
    )
    if page := plan.model.source.links.get(SOURCE_PAGE):
        run.tracker.describe(f"[The run that made the model]({page})")
    for pattern, module in half_matched(plan.quant.config.block_names or (), plan.model.architecture):
        log.warning(
            "The block list's pattern '%s' also keeps %s in BF16. If that is not meant, end it with $.", pattern, module
        )
    return plan, serving


def make_plan(inputs: Inputs) -> tuple[Plan, ServePlan | None]:
    """Plan without a run, as the API does before it starts any server."""
    recipe, serving = inputs.recipe, inputs.recipe.serving
    if recipe.serves and serving.port:
        claim_port(serving.port)
    check_ray(recipe.workers)
    if inputs.held_out and serving.buckets not in (None, DERIVE):
        read_buckets(Path(str(serving.buckets)).expanduser())
    plan = plan_release(inputs, engine_facts(recipe))
    if not (inputs.data or inputs.recording):  # it only judges
        plan = replace(plan, forecast={})
    served = plan_serving(plan := with_benchmark(plan))
    check_memory(plan)
    return plan, served


def _registering(run: Run, plan: Plan) -> StageCost:
    from kiln.tasks.registry.copies import is_on_the_disk_of  # and with it MLflow

    if not is_on_the_disk_of(run.home):
        return StageCost(None, LIBRARY_BYTES)
    size = plan.estimate.bundle_bytes
    copied = size if plan.output else 0  # a bundle under KILN_HOME is linked
    return StageCost(1 + (size + copied) / costs_of(plan.quant).rates.hashed_bytes, LIBRARY_BYTES, copied)


def _report_forecast(run: Run, plan: Plan) -> None:
    known = {name: cost.seconds for name, cost in plan.forecast.items() if cost.seconds is not None}
    run.tracker.metrics({f"forecast/seconds/{name}": seconds for name, seconds in known.items()})
    if (total := sum(known.values())) >= WORTH_SAYING_S and plan.recipe.until != "plan":
        parts = ", ".join(f"{name} {duration(seconds)}" for name, seconds in known.items() if seconds >= total / 20)
        log.info("If nothing is reused, expect about %s: %s.", duration(total), parts)

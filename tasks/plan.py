"""Stage `plan`: decide everything that needs no weights, so that a mistake costs seconds."""

import logging
from pathlib import Path

from kiln.core.inc.selection import half_matched
from kiln.core.planning.inputs import Inputs, find_inputs
from kiln.core.planning.plan import Plan, explain_changes, plan_release, warn_of_shortages
from kiln.core.recipe import Recipe
from kiln.kernels.registry import describe_choice
from kiln.serving.backends import BACKENDS
from kiln.serving.gaudi.buckets.bucket_file import DERIVE, read_buckets
from kiln.serving.plan import ServePlan, engine_facts, plan_serving
from kiln.serving.process.ports import claim_port, release_port
from kiln.tasks.checkpoint import source_tags
from kiln.tasks.cluster.address import check_ray
from kiln.tasks.locating import SOURCE_PAGE, locate
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)


@stage("plan")
def plan_run(run: Run, recipe: Recipe, inputs: Inputs | None = None) -> tuple[Plan, ServePlan | None]:
    """`inputs` stand in for those that the recipe names."""
    if recipe.serving.port:
        run.resources.callback(release_port, recipe.serving.port)
    plan, serving = make_plan(inputs or find_inputs(recipe, locate))
    explain_changes(recipe, plan)
    registry_bytes = 0
    if not recipe.until:
        from kiln.tasks.registry.copies import copy_bytes_under_home  # and with it MLflow

        registry_bytes = copy_bytes_under_home(run.home, plan.estimate.bundle_bytes)
    warn_of_shortages(plan, run.home.root, registry_bytes)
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
            "kiln.scale_method": scheme.scale_method,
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
    return plan, plan_serving(plan)

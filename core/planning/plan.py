"""Join the parts of a plan. Making one changes nothing, and needs no weights."""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.core.bundle.estimate import Estimate, describe_layouts
from kiln.core.bundle.kinds import kind_for
from kiln.core.choices import Backend
from kiln.core.data.sampling import check_total
from kiln.core.planning.inputs import HeldOut, Inputs
from kiln.core.planning.model import ModelPlan, check_folder, fit_lengths, plan_model
from kiln.core.planning.quantization import CorruptsCache, QuantPlan, plan_quantization
from kiln.core.recipe import Recipe, default_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineFacts:
    """What planning must know of the engine that will judge the bundle."""

    backend: Backend
    is_gaudi_plugin: bool  # on this host, or for a bundle that is handed over, possibly on the other
    corrupts_cache: CorruptsCache
    is_emulated: bool = False  # it is that plugin without a card


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with its lengths fitted to the model, and its preset to the data
    name: str
    backend: Backend
    model: ModelPlan
    quant: QuantPlan
    held_out: HeldOut | None
    output: Path | None
    estimate: Estimate


def plan_release(inputs: Inputs, engine: EngineFacts) -> Plan:
    recipe, model = inputs.recipe, plan_model(inputs.model)
    architecture = model.architecture
    kind = kind_for(architecture, recipe.quantization)
    recipe = kind.fit_recipe(recipe, architecture, engine.is_emulated and (recipe.serves or not recipe.until))
    check_folder(
        model,
        kind,
        inputs.output,
        needs_weights=recipe.until != "plan",
        needs_text=bool(inputs.held_out or (inputs.data and kind.loader == "stock")),
    )
    quant = plan_quantization(recipe, architecture, inputs.data, inputs.recording, engine.corrupts_cache)
    recipe = fit_lengths(recipe, architecture)
    if quant.data:
        check_total(recipe.data.samples, recipe.data.max_tokens)
    if inputs.held_out:
        check_total(recipe.benchmark.budget, recipe.benchmark.max_tokens)
    estimate = kind.estimate(recipe, architecture, quant.scheme, model.is_fp8)
    if model.is_fp8 and inputs.held_out:
        estimate = replace(estimate, scratch_bytes=estimate.scratch_bytes + kind.dequantized_bytes(estimate))
    name = recipe.name or default_name(model.source.label, quant.scheme.target)
    return Plan(recipe, name, engine.backend, model, quant, inputs.held_out, inputs.output, estimate)


def explain_changes(asked: Recipe, plan: Plan) -> None:
    before = asked.flat()
    for key, value in plan.recipe.flat().items():
        if value == before[key]:
            continue
        if key != "quantization.preset":
            positions = plan.model.architecture.max_positions
            log.info("%s is lowered to %s: the model has %d positions.", key, value, positions)
        elif plan.quant.recording:
            log.info("Recordings with no data beside them imply the preset %s.", value)
        else:
            log.info("This model comes quantized, with dynamic scales, so nothing is calibrated or tuned.")


def warn_of_shortages(plan: Plan, home: Path, registry_bytes: int) -> None:
    """`registry_bytes` is what the registry's copy will take from the disk of `home`."""
    estimate, serving = plan.estimate, plan.recipe.serving
    if not estimate.fits:
        cards = f"{serving.tp * serving.pp} {plan.quant.scheme.device.label} card(s)"
        log.warning("The FP8 model does not fit on %s. These fit: %s.", cards, describe_layouts(estimate))
    if plan.recipe.until == "measure":
        return
    needs = [(home, estimate.scratch_bytes + registry_bytes), (plan.output or home, estimate.bundle_bytes)]
    for folder, needed in needs if plan.output else [(home, sum(size for _, size in needs))]:
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            log.warning("%s needs about %.1f GB, and %.1f GB are free there.", folder, needed / 1e9, free / 1e9)

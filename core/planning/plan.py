"""Join the parts of a plan. Making one changes nothing, and needs no weights."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.core.bundle.estimate import Estimate
from kiln.core.bundle.kinds import kind_for
from kiln.core.choices import Backend
from kiln.core.data.sampling import check_total
from kiln.core.planning.forecast import Forecast, forecast_building
from kiln.core.planning.inputs import HeldOut, Inputs
from kiln.core.planning.model import ModelPlan, check_folder, fit_lengths, plan_model
from kiln.core.planning.quantization import CorruptsCache, QuantPlan, plan_quantization
from kiln.core.planning.workload import Workload, guess_workload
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
    workload: Workload
    forecast: Forecast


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
        check_total(recipe.data.drawn, recipe.data.max_tokens)
    if inputs.held_out:
        check_total(recipe.benchmark.budget, recipe.benchmark.max_tokens)
    estimate = kind.estimate(recipe, architecture, quant.scheme, model.is_fp8)
    workload = guess_workload(recipe, quant, inputs.held_out)
    forecast = forecast_building(recipe, quant, estimate, workload)
    scratch = estimate.scratch_bytes + sum(cost.disk_bytes for stage, cost in forecast.items() if stage != "prepare")
    scratch += kind.dequantized_bytes(estimate) if model.is_fp8 and inputs.held_out else 0
    estimate = replace(estimate, scratch_bytes=scratch, memory_bytes=max(one.memory_bytes for one in forecast.values()))
    name = recipe.name or default_name(model.source.label, quant.scheme.target)
    return Plan(
        recipe, name, engine.backend, model, quant, inputs.held_out, inputs.output, estimate, workload, forecast
    )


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

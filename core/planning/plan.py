"""Join the parts of a plan. Making one changes nothing, and needs no weights."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.core.bundle.estimate import Estimate
from kiln.core.bundle.kinds import kind_for
from kiln.core.choices import Backend
from kiln.core.data.sampling import check_total
from kiln.core.data.sources import Source
from kiln.core.planning.forecast import Forecast, forecast_building, with_search
from kiln.core.planning.inputs import HeldOut, Inputs
from kiln.core.planning.model import ModelPlan, check_folder, fit_lengths, plan_model
from kiln.core.planning.quantization import CorruptsCache, QuantPlan, plan_quantization
from kiln.core.planning.searching import check_search_keys, spread_over_cards
from kiln.core.planning.workload import Workload, guess_workload
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Recipe, changed, default_name
from kiln.core.search.space import Space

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
    search: Source | None = None  # this and the next are for the preset auto
    space: Space | None = None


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
    check_search_keys(recipe)
    recipe = spread_over_cards(recipe, architecture) if inputs.search else recipe
    quant = plan_quantization(recipe, architecture, inputs.data, inputs.recording, engine.corrupts_cache)
    recipe = fit_lengths(recipe, architecture)
    if quant.data:
        check_total(recipe.data.drawn, recipe.data.max_tokens)
    if inputs.held_out:
        check_total(recipe.benchmark.budget, recipe.benchmark.max_tokens)
    if quant.scheme.weight_format != "fp8" and not recipe.gate.defaults:
        recipe = changed(recipe, {"gate.defaults": quant.scheme.weight_format})
    workload, space = guess_workload(recipe, quant, inputs.held_out), None
    estimate = kind.estimate(recipe, architecture, quant.scheme, workload.demand, model.is_fp8)
    forecast = forecast_building(recipe, quant, estimate, workload)
    if inputs.search:
        space = Space(architecture, kind, quant.config, quant.scheme, quant.layout, workload.demand)
        space.check_any_fits()
        forecast = with_search(forecast, quant, guess_workload(recipe, quant, HeldOut(inputs.search, None, None)))
    scratch = estimate.scratch_bytes + sum(cost.disk_bytes for stage, cost in forecast.items() if stage != "prepare")
    scratch += kind.dequantized_bytes(estimate) if model.is_fp8 and inputs.held_out else 0
    estimate = replace(estimate, scratch_bytes=scratch, memory_bytes=max(one.memory_bytes for one in forecast.values()))
    name = recipe.name or default_name(model.source.label, quant.scheme.target)
    where = inputs.held_out, inputs.output
    return Plan(recipe, name, engine.backend, model, quant, *where, estimate, workload, forecast, inputs.search, space)


def with_scheme(plan: Plan, scheme: Scheme, limit: int | None = None) -> Plan:
    """The plan for another scheme, or for the served limit that the data turned out to need."""
    quant, demand = replace(plan.quant, scheme=scheme), plan.estimate.demand
    demand = demand.up_to(limit) if limit else demand
    estimate = quant.kind.estimate(plan.recipe, quant.architecture, scheme, demand, plan.model.is_fp8)
    estimate = replace(estimate, scratch_bytes=plan.estimate.scratch_bytes, memory_bytes=plan.estimate.memory_bytes)
    return replace(plan, quant=quant, estimate=estimate, space=plan.space and replace(plan.space, demand=demand))


def explain_changes(asked: Recipe, plan: Plan) -> None:
    before = asked.flat()
    for key, value in plan.recipe.flat().items():
        if value == before[key]:
            continue
        if key == "gate.defaults":
            log.info("Limits that are not set are those for %s.", value)
        elif key == "serving.tp":
            log.info("The model is split over %d cards.", value)
        elif key != "quantization.preset":
            positions = plan.model.architecture.max_positions
            log.info("%s is lowered to %s: the model has %d positions.", key, value, positions)
        elif plan.quant.recording:
            log.info("Recordings with no data beside them imply the preset %s.", value)
        else:
            log.info("This model comes quantized, with dynamic scales, so nothing is calibrated or tuned.")

"""The time, memory and disk of each stage on this host, if nothing is reused."""

import math
from dataclasses import dataclass, replace

from kiln.core.bundle.estimate import LIBRARY_BYTES, Estimate
from kiln.core.calibration.rounds import round_tokens
from kiln.core.checkpoint.shard_writer import LEAST_LINKED_BYTES
from kiln.core.planning.costs import Costs
from kiln.core.planning.probe import probe
from kiln.core.planning.quantization import QuantPlan
from kiln.core.planning.workload import Workload
from kiln.core.quantization.sensitivity import estimate as sensitivity
from kiln.core.quantization.tuning import fisher
from kiln.core.quantization.tuning.settings import BUDGETS
from kiln.core.quantization.tuning.texts import BATCH_TOKENS
from kiln.core.recipe import Recipe

REPORTING_S = 3  # of a stage that draws plots and writes to MLflow
TENSOR_S = 0.004  # for each tensor that is scaled, written or checked


@dataclass(frozen=True)
class StageCost:
    seconds: float | None  # None where this host cannot tell, as on a Gaudi
    memory_bytes: int  # of all processes. It errs on the high side
    disk_bytes: int = 0  # that it adds


Forecast = dict[str, StageCost]  # by stage


def costs_of(quant: QuantPlan) -> Costs:
    """A Gaudi is not probed: it would compile for minutes."""
    rates = probe(quant.architecture.hidden, "cuda" if quant.device == "cuda" else "cpu", quant.bf16)
    return Costs(quant.architecture, rates, quant.device, quant.bf16)


def forecast_building(recipe: Recipe, quant: QuantPlan, estimate: Estimate, work: Workload) -> Forecast:
    """The stages up to a verified bundle."""
    costs, architecture = costs_of(quant), quant.architecture
    hashed = costs.rates.hashed_bytes
    stages = {"checkpoint": StageCost(estimate.source_bytes / hashed, LIBRARY_BYTES)}
    if quant.data and not quant.recording:
        stages["measure"] = _measuring(costs, quant, work)
    if recipe.until == "measure":
        return stages
    if quant.data and quant.config.ranks_layers:
        stages["sensitivity"] = _ranking(costs, work)
    tensors = sum(
        len(layer.linears) * 2 + 3 * (layer.experts.count if layer.experts else 0) for layer in architecture.layers
    )
    linked = 0
    if quant.data and quant.tunes:
        tokens, weights = (
            BUDGETS[quant.config.effort].tokens(work.offered.tokens),
            [one.size for one in architecture.layers],
        )
        seconds = costs.tuning_seconds(tokens, work.offered.mean / 2) + sum(weights) / hashed
        disk = sum(weights) + max(weights) + 4 * tokens * architecture.hidden
        stages["tune"] = StageCost(seconds, LIBRARY_BYTES + costs.tuning_bytes(tokens), disk)
        if BUDGETS[quant.config.effort].whole_model:
            stages["tune"] = _after(_ranking(costs, work, min(tokens, fisher.MOST_TOKENS)), stages["tune"])
        linked = 0 if recipe.output else sum(size for size in weights if size >= LEAST_LINKED_BYTES)
    written, fixed = max(estimate.bundle_bytes - linked, 0), REPORTING_S / 2 + TENSOR_S * tensors
    seconds = (estimate.bundle_bytes + 2 * written) / hashed + fixed
    stages["prepare"] = StageCost(seconds, estimate.memory_bytes, written + estimate.scratch_bytes)
    stages["verify"] = StageCost(2 * estimate.bundle_bytes / hashed + fixed, estimate.memory_bytes)
    on_card = ("measure", "sensitivity", "tune") if quant.device != "cpu" else ()
    return {name: _on_a_card(cost, quant) if name in on_card else cost for name, cost in stages.items()}


def with_search(stages: Forecast, quant: QuantPlan, work: Workload) -> Forecast:
    """With the stage `search` in the place of tuning. Its time is that of the first trial, so it is the least."""
    stages = dict(stages)
    ranking = stages.pop("sensitivity", None) or _ranking(costs_of(quant), work)
    parts = [stages.pop("tune"), stages["prepare"], forecast_simulation(quant, work, quant.scheme.kv_cache == "fp8")]
    seconds = None if any(one.seconds is None for one in parts) else sum(one.seconds or 0 for one in parts)
    memory = max(one.memory_bytes for one in (*parts, ranking if quant.device == "cpu" else parts[0]))
    disk = 3 * parts[0].disk_bytes + 2 * parts[1].disk_bytes + parts[2].disk_bytes + ranking.disk_bytes
    later = {name: stages.pop(name) for name in ("prepare", "verify")}
    return stages | {"search": StageCost(seconds, memory, disk)} | later


def forecast_simulation(quant: QuantPlan, work: Workload, decodes: bool) -> StageCost:
    costs, architecture, texts = costs_of(quant), quant.architecture, (work.held_out, work.long)
    tokens, step = sum(text.tokens for text in texts), round_tokens(architecture, quant.device, may_stop=False)
    models = 2.25 if decodes else 2
    seconds = sum(costs.pass_seconds(text.tokens, text.mean, text.tokens / step + 0.5) for text in texts)
    seconds = models * seconds + (2.5 if decodes else 2) * costs.head_seconds(tokens) + REPORTING_S
    memory = max(costs.pass_bytes(max(text.longest for text in texts), min(step, tokens)), costs.head_bytes())
    cost = StageCost(seconds, LIBRARY_BYTES + memory, 4 * architecture.hidden * (tokens + 2 * min(step, tokens)))
    return cost if quant.device == "cpu" else _on_a_card(cost, quant)


def _measuring(costs: Costs, quant: QuantPlan, work: Workload) -> StageCost:
    text, stated = work.offered, quant.measure.round_samples
    step = round_tokens(quant.architecture, quant.device, may_stop=quant.stops_when_settled)
    held = min(stated * text.longest if stated else step + text.longest, text.rows * text.longest)
    rounds = math.ceil(work.measured / max(stated * text.mean if stated else step, 1))
    seconds = costs.pass_seconds(work.measured, text.mean, rounds + 1) + REPORTING_S  # the weights' ranges are one more
    journal = 2 * 4 * held * quant.architecture.hidden  # one layer's input and output
    return StageCost(seconds, LIBRARY_BYTES + costs.pass_bytes(text.longest, held), journal)


def _after(first: StageCost, second: StageCost) -> StageCost:
    seconds = (first.seconds or 0) + (second.seconds or 0)
    return StageCost(seconds, max(first.memory_bytes, second.memory_bytes), first.disk_bytes + second.disk_bytes)


def _ranking(costs: Costs, work: Workload, tokens: int = 0) -> StageCost:
    """Of a backward pass."""
    architecture = costs.architecture
    tokens = tokens or min(sensitivity.token_budget(work.offered.tokens), work.offered.tokens)
    seconds = costs.pass_seconds(4 * tokens, work.offered.mean, 6) + costs.head_seconds(2 * tokens)
    # A graph holds every activation of a layer, beside the layer's FP8 form in float32.
    graph = costs.pass_bytes(BATCH_TOKENS, tokens, at_once=4) + 8 * max(layer.size for layer in architecture.layers)
    graph += 4 * architecture.heads * BATCH_TOKENS**2 + 3 * 4 * tokens * architecture.hidden
    disk = 4 * tokens * architecture.hidden * len(architecture.layers)
    return StageCost(seconds, LIBRARY_BYTES + graph + costs.head_bytes(), disk)


def _on_a_card(cost: StageCost, quant: QuantPlan) -> StageCost:
    """The host then holds a second process with torch, a layer on its way, and the Hessian of a Gaudi's solver."""
    layers = quant.architecture.layers
    depth = max(linear.shape[1] for layer in layers for linear in layer.linears)
    memory = 3 * LIBRARY_BYTES + 3 * max(layer.size for layer in layers) + 4 * depth**2 * (quant.device == "hpu")
    return replace(cost, seconds=cost.seconds if quant.device == "cuda" else None, memory_bytes=memory)

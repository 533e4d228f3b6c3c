"""What the stage `benchmark` will cost on this host, and the backend that `auto` takes in the light of that."""

from dataclasses import replace
from functools import cache, partial

import torch

from kiln.core.bundle.estimate import LIBRARY_BYTES
from kiln.core.evaluation.loads import headline_load, plan_loads
from kiln.core.evaluation.reference import SAMPLE_TOKENS, SAMPLES
from kiln.core.host.memory import host_memory
from kiln.core.planning.forecast import StageCost, costs_of, forecast_simulation
from kiln.core.planning.plan import Plan
from kiln.core.planning.probe import MOST_WIDTH, TOKENS, product_rate
from kiln.kernels.linear import Weight, linear, pack
from kiln.serving.backends import BACKENDS, LEAN_BACKEND
from kiln.serving.describe import cache_bytes_for
from kiln.serving.plan import timing_for, why_not_simulated

SERVER_BYTES = 2 << 30  # vLLM's processes, without weights and cache
BOOT_S = 30.0
READ_SHARE = 0.4  # of the probe's rate, which a cache helps, at which weights come from memory
REQUEST_S, SCORED_TOKEN_S, STEP_S = 0.03, 0.0003, 0.003  # of Python and HTTP


def with_benchmark(plan: Plan) -> Plan:
    """The plan with that stage in its forecast, and on the backend `simulated` if `auto` finds no room for a server."""
    if not plan.held_out:
        return plan
    spec, is_open = BACKENDS[plan.backend], plan.recipe.serving.backend == "auto"
    if is_open and not spec.on_cards and _serving_bytes(plan) > host_memory() and not why_not_simulated(plan):
        plan, spec = replace(plan, backend=LEAN_BACKEND), BACKENDS[LEAN_BACKEND]
    stages = dict(plan.forecast)
    if spec.on_cards:
        cost = StageCost(None, LIBRARY_BYTES + plan.recipe.serving.cards * SERVER_BYTES, _dequantized_bytes(plan))
    elif spec.serves:
        cost = _serving(plan)
        # Where there is room, the original boots while the bundle is made, and a champion runs beside the candidate.
        server = _server_bytes(plan, _original_bytes(plan))
        stages = {name: _beside(one, server * (name != "checkpoint")) for name, one in stages.items()}
        cost = _beside(cost, max(2 * _server_bytes(plan, plan.estimate.bundle_bytes) - server, 0))
    else:
        cost = forecast_simulation(plan.quant, plan.workload, plan.quant.scheme.kv_cache == "fp8")
    return replace(plan, forecast=stages | {"benchmark": cost})


def _beside(cost: StageCost, more: int) -> StageCost:
    return replace(cost, memory_bytes=max(cost.memory_bytes, min(cost.memory_bytes + more, host_memory())))


def _serving(plan: Plan) -> StageCost:
    if plan.quant.kind.loader != "stock":
        return StageCost(None, _serving_bytes(plan))
    has_tests = plan.held_out and plan.held_out.has_tests
    is_known = BACKENDS[plan.backend].is_timed and plan.quant.device == "cpu" and not has_tests
    return StageCost(_seconds(plan) if is_known else None, _serving_bytes(plan), _dequantized_bytes(plan))


def _serving_bytes(plan: Plan) -> int:
    memory = _server_bytes(plan, _original_bytes(plan))
    if plan.quant.kind.loader == "stock":  # the engine's check
        costs = replace(costs_of(plan.quant), device="cpu", bf16=False)
        memory = max(memory, costs.pass_bytes(plan.workload.held_out.longest, 0, at_once=2) + costs.head_bytes())
    return LIBRARY_BYTES + memory


def _seconds(plan: Plan) -> float:
    """Of the first look, without a champion."""
    costs, config, work = costs_of(plan.quant), plan.recipe.benchmark, plan.workload
    flop = _kernel_flop(min(costs.architecture.hidden, MOST_WIDTH))
    costs = replace(costs, rates=replace(costs.rates, flop=flop, float32_flop=flop), bf16=True)
    architecture, rates = costs.architecture, costs.rates
    active, head = (
        sum(map(architecture.active_size, architecture.layers)),
        architecture.config.vocab_size * architecture.hidden,
    )

    def decoding(requests: float, tokens: int, weight_bytes: int, at_once: int = 1) -> float:
        step = max(
            (weight_bytes * active + 2 * head) / (READ_SHARE * rates.streamed_bytes),
            at_once * 2 * (active + head) / rates.flop,
        )
        return requests * (REQUEST_S + tokens * (step + STEP_S) / at_once)

    seconds = 2 * BOOT_S
    for text, continued, share in (
        (work.held_out, min(work.held_out.rows, config.continuations), 0.75),
        (work.long, work.long.rows, 1),
    ):
        seconds += 2 * (
            costs.pass_seconds(text.tokens, text.mean, 0)
            + costs.head_seconds(text.tokens)
            + SCORED_TOKEN_S * text.tokens
        )
        seconds += 3 * costs.pass_seconds(share * continued * text.mean, text.mean, 0)
        seconds += sum(
            decoding(continued, config.continuation_tokens, *how) for how in ((2,), (1,), (1, config.concurrency))
        )
    timing, limit = timing_for(plan.recipe, plan.backend), work.long.longest
    for weight_bytes, load in ((2, headline_load(timing, limit)), *((1, load) for load in plan_loads(timing, limit))):
        requests = timing.repeats * load.requests + load.concurrency
        seconds += costs.pass_seconds(requests * load.prompt_tokens, load.prompt_tokens, 0)
        seconds += decoding(requests, load.output_tokens, weight_bytes, load.concurrency)
    checked = SAMPLES * (
        min(SAMPLE_TOKENS, work.held_out.mean) + 0.75 * work.held_out.mean + config.continuation_tokens
    )
    return seconds + costs.pass_seconds(2 * checked, work.held_out.mean)


@cache
def _kernel_flop(width: int) -> float:
    """The server multiplies with Kiln's kernels, whose rate can be a multiple or a fraction of torch's."""
    rows = torch.ones(TOKENS, width, dtype=torch.bfloat16)
    return product_rate(lambda weight: partial(linear, weight=pack(Weight(weight))), rows)


def _server_bytes(plan: Plan, weights: int) -> int:
    serving, architecture = plan.recipe.serving, plan.model.architecture
    config, longest = plan.recipe.benchmark, plan.workload.long.longest
    needs = (longest, 1), (min(2 * config.prompt_tokens + config.output_tokens, longest), config.concurrency)
    cached = max(cache_bytes_for(architecture, *need) for need in needs)
    # vLLM holds a step's logits in float32, and their logprobs.
    return serving.cards * (SERVER_BYTES + cached) + serving.dp * weights + 8 * 1024 * architecture.config.vocab_size


def _original_bytes(plan: Plan) -> int:
    return 2 * plan.estimate.parameters if plan.quant.kind.loader == "stock" else plan.estimate.source_bytes


def _dequantized_bytes(plan: Plan) -> int:
    return plan.quant.kind.dequantized_bytes(plan.estimate) if plan.model.is_fp8 else 0

"""How much text each stage will take, guessed before any is tokenized."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from kiln.core.bundle.estimate import Demand
from kiln.core.calibration.convergence import EXPERT_TOKENS, RARE_SHARE
from kiln.core.calibration.rounds import round_tokens
from kiln.core.data.options import split_options
from kiln.core.data.sources import resolve_source
from kiln.core.data.survey import RowSizes, guess_row_sizes
from kiln.core.errors import InputError
from kiln.core.evaluation.loads import needed_context
from kiln.core.models.architecture import Architecture
from kiln.core.planning.inputs import HeldOut
from kiln.core.planning.quantization import QuantPlan
from kiln.core.recipe import Recipe

USUAL_ROUNDS = 2.4  # scales settle after two rounds, and now and then after three


@dataclass(frozen=True)
class Text:
    rows: int = 0
    mean: float = 0  # tokens in a row
    longest: int = 0  # an upper bound

    @property
    def tokens(self) -> int:
        return round(self.rows * self.mean)


@dataclass(frozen=True)
class Workload:
    offered: Text  # for calibration
    measured: int  # of its tokens
    held_out: Text  # at the gate's first look
    long: Text
    demand: Demand


def guess_workload(recipe: Recipe, quant: QuantPlan, held_out: HeldOut | None) -> Workload:
    data, config = recipe.data, recipe.benchmark
    offered = _text(guess_row_sizes(quant.data, data.column), data.drawn, data.max_tokens) if quant.data else Text()
    may_stop = quant.data and quant.stops_when_settled
    measured = min(offered.tokens, _tokens_to_settle(quant)) if may_stop else offered.tokens
    sizes = guess_row_sizes(held_out.source, recipe.held_out[1]) if held_out else None
    drawn = _text(sizes, config.budget, config.max_tokens) if held_out else Text()
    sets = 2 if held_out and held_out.fresh else 1
    needed = max(needed_context(config), 2 * max(sizes.tokens) if sizes else 0)  # long rows raise the served limit
    limit = recipe.serving.max_model_len or min(needed, quant.architecture.max_positions)
    count = min(config.long_samples, max(drawn.tokens // limit, 1)) if drawn.rows else 0
    scored = Text(sets * min(drawn.rows, config.samples), drawn.mean, drawn.longest)
    long = Text(sets * count, min(limit, drawn.tokens), limit)
    return Workload(offered, measured, scored, long, guess_demand(recipe, quant.architecture))


def guess_demand(recipe: Recipe, architecture: Architecture) -> Demand:
    """Requests are taken to fill the served limit, unless the recipe's traffic or data shows how long they are."""
    config, sizes = recipe.benchmark, _request_sizes(recipe)
    needed = max(needed_context(config), max(sizes.tokens) + config.output_tokens if sizes else 0)
    limit = recipe.serving.max_model_len or min(needed, architecture.max_positions)
    typical = round(fmean(min(tokens + config.output_tokens, limit) for tokens in sizes.tokens)) if sizes else limit
    return Demand(limit, recipe.serving.max_num_seqs or config.concurrency, typical)


def _request_sizes(recipe: Recipe) -> RowSizes | None:
    named = recipe.schedule.traffic, recipe.benchmark.fresh_source, recipe.data.source
    for name in (name for name in named if name and os.path.lexists(os.path.expanduser(split_options(name)[0]))):  # noqa: PTH111
        with suppress(InputError):
            if (sizes := guess_row_sizes(resolve_source(name), recipe.data.column)) and sizes.are_requests:
                return sizes
    return None


def _text(sizes: RowSizes | None, rows: int, max_tokens: int) -> Text:
    """Rows that cannot be read in a moment are taken to fill the limit."""
    if not sizes:
        return Text(rows, max_tokens, max_tokens)
    mean = sum(min(tokens, max_tokens) for tokens in sizes.tokens) / len(sizes.tokens)
    return Text(min(rows, sizes.rows), mean, min(max_tokens, sizes.most_tokens))


def _tokens_to_settle(quant: QuantPlan) -> int:
    architecture = quant.architecture
    step, needed = round_tokens(architecture, quant.device, may_stop=True), 0.0
    for layer in architecture.layers:
        if experts := layer.experts:  # until the rarest that is waited for has enough
            chosen = 1 - (layer.size - architecture.active_size(layer)) / experts.size
            needed = max(needed, EXPERT_TOKENS / RARE_SHARE / chosen)
    return round(step * max(USUAL_ROUNDS, math.ceil(needed / step)))

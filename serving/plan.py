"""Plan the servers of a benchmark: their engine, their cards, and the context that they are judged up to."""

import math
from dataclasses import dataclass

from kiln.core.choices import Backend, Target
from kiln.core.errors import InputError
from kiln.core.evaluation.loads import needed_context
from kiln.core.host.accelerators import find_cards
from kiln.core.host.card_locks import check_free
from kiln.core.models.architecture import Architecture
from kiln.core.planning.inputs import HeldOut
from kiln.core.planning.plan import EngineFacts, Plan
from kiln.core.recipe import Recipe, changed
from kiln.serving.backends import BACKENDS, Engine, choose_backend, find_engine
from kiln.serving.engine_python import engine_versions
from kiln.serving.gaudi.compatibility import corrupts_fp8_cache

CONTEXT_STEP = 1024  # so that the served limit does not move with every new request


@dataclass(frozen=True)
class ServePlan:
    name: str
    recipe: Recipe
    architecture: Architecture
    target: Target
    engine: Engine
    held_out: HeldOut
    original_tp: int | None = None  # if the original needs more cards than its FP8 form
    longest_request: int = 0  # tokens, in the user's data; known once that has been read
    least_context: int = 0  # that to which the champion was judged

    @property
    def backend(self) -> Backend:
        return self.engine.backend

    @property
    def served_limit(self) -> int:
        """The context that is judged, and that the bundle is then served up to."""
        config = self.recipe.benchmark
        needed, requested = needed_context(config), self.longest_request + config.output_tokens
        if self.longest_request and requested > needed:
            needed = CONTEXT_STEP * math.ceil(requested / CONTEXT_STEP)
        return self.recipe.serving.max_model_len or min(
            max(needed, self.least_context), self.architecture.max_positions
        )


def plan_serving(plan: Plan) -> ServePlan | None:
    """Check that this host can serve the run. None if the run stops before that."""
    if not (plan.recipe.serves and plan.held_out):
        return None
    serving, target, original_tp = plan.recipe.serving, plan.quant.scheme.target, None
    engine = find_engine(plan.backend, target, serving.cards)
    if BACKENDS[plan.backend].on_cards:
        original_tp = None if plan.estimate.original_fits else _room_for_original(plan)
        check_free(max(serving.cards, (original_tp or 1) * serving.pp))
    return ServePlan(plan.name, plan.recipe, plan.model.architecture, target, engine, plan.held_out, original_tp)


def engine_facts(recipe: Recipe) -> EngineFacts:
    backend = choose_backend(recipe.serving.backend)
    is_left_to_others = bool(recipe.hand_over) and not recipe.until and recipe.serving.backend == "auto"
    return EngineFacts(backend, is_left_to_others or BACKENDS[backend].gaudi_plugin, plugin_corrupts_cache)


def plugin_corrupts_cache(target: Target) -> bool:
    return corrupts_fp8_cache(target, engine_versions()["vllm-gaudi"])


def _room_for_original(plan: Plan) -> int:
    """The least tensor parallel size at which it fits on this host."""
    serving, quant, cards = plan.recipe.serving, plan.quant, find_cards()
    for tp in quant.architecture.parallel_sizes(serving.expert_parallel):
        recipe = changed(plan.recipe, {"serving.tp": tp})
        estimate = quant.kind.estimate(recipe, quant.architecture, quant.scheme, plan.model.is_fp8)
        if cards and tp * serving.pp <= cards.count and estimate.original_fits:
            return tp
    raise InputError(
        f"The benchmark serves the original too, which does not fit on this host's {quant.scheme.device.label} cards. "
        "Raise --pp if cards are left over, or stop with --until prepare."
    )

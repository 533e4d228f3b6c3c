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
from kiln.serving.gaudi import limits
from kiln.serving.gaudi.quirks import has_quirk

CONTEXT_STEP = 1024  # so that the served limit does not move with every new request


@dataclass(frozen=True)
class ServePlan:
    name: str
    recipe: Recipe
    architecture: Architecture
    target: Target
    engine: Engine
    held_out: HeldOut
    max_positions: int  # the longest context that this engine computes rightly
    dequantizes: bool  # whether the original is served as a BF16 copy of its FP8 source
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
        return self.recipe.serving.max_model_len or min(max(needed, self.least_context), self.max_positions)


def plan_serving(plan: Plan) -> ServePlan | None:
    """Check that this host can serve the run. None if the run stops before that."""
    spec, architecture = BACKENDS[plan.backend], plan.model.architecture
    positions = architecture.max_positions
    if (
        engine_facts(plan.recipe).is_gaudi_plugin
        and plan.quant.kind.loader == "stock"
        and plan.recipe.until != "measure"
    ):
        _check_plugin_serves(plan)
        positions = min(positions, limits.ignored_window(architecture) or positions)
    if not (plan.recipe.serves and plan.held_out):
        return None
    serving, target, original_tp = plan.recipe.serving, plan.quant.scheme.target, None
    engine = find_engine(plan.backend, target, serving.cards)
    dequantizes = plan.model.is_fp8 and bool(plan.quant.kind.dequantized_bytes(plan.estimate))
    if spec.on_cards:
        # An FP8 source is served as it is only where BF16 does not fit: the plugin loads few of its formats rightly.
        if not (original_tp := _room_for_original(plan, in_fp8=False)) and plan.model.is_fp8:
            limits.check_format(plan.model.source.read_config())
            original_tp, dequantizes = _room_for_original(plan, in_fp8=True), False
        if not original_tp:
            raise InputError(
                "The benchmark serves the original too, which does not fit on this host's "
                f"{plan.quant.scheme.device.label} cards. Stop with --until prepare, and judge it on a larger host."
            )
        check_free(max(serving.cards, original_tp))
    original_tp = None if original_tp == serving.tp else original_tp
    return ServePlan(
        plan.name, plan.recipe, architecture, target, engine, plan.held_out, positions, dequantizes, original_tp
    )


def _check_plugin_serves(plan: Plan) -> None:
    serving, architecture = plan.recipe.serving, plan.model.architecture
    limits.check_pipeline(serving.pp)
    limits.check_model(architecture, serving.max_model_len)
    scheme = plan.quant.scheme
    has_fp8_experts = bool(scheme.experts(architecture) if scheme.rounds_weights else architecture.experts)
    limits.check_bundle(architecture.config.model_type, has_fp8_experts, serving.dp)


def engine_facts(recipe: Recipe) -> EngineFacts:
    backend = choose_backend(recipe.serving.backend)
    is_left_to_others = bool(recipe.hand_over) and not recipe.until and recipe.serving.backend == "auto"
    return EngineFacts(backend, is_left_to_others or BACKENDS[backend].gaudi_plugin, plugin_corrupts_cache)


def plugin_corrupts_cache(target: Target) -> bool:
    return target == "gaudi2" and has_quirk("fp8_cache", engine_versions()["vllm-gaudi"])


def _room_for_original(plan: Plan, *, in_fp8: bool) -> int | None:
    """The recipe's tensor parallel size if the original fits at that, or else the least at which it fits here."""
    serving, quant, cards = plan.recipe.serving, plan.quant, find_cards()
    for tp in (serving.tp, *quant.architecture.parallel_sizes(serving.expert_parallel)):
        estimate = quant.kind.estimate(
            changed(plan.recipe, {"serving.tp": tp}), quant.architecture, quant.scheme, in_fp8
        )
        if cards and tp <= cards.count and estimate.original_fits:
            return tp
    return None

"""Plan the servers of a benchmark: their engine, their cards, and the context that they are judged up to."""

import math
from dataclasses import dataclass, replace

from kiln.core.choices import Backend, Target
from kiln.core.errors import InputError
from kiln.core.evaluation.loads import needed_context, short_check
from kiln.core.evaluation.remote_reference import reference_url
from kiln.core.host.accelerators import find_cards
from kiln.core.host.card_locks import check_free
from kiln.core.models.architecture import Architecture
from kiln.core.planning.inputs import HeldOut
from kiln.core.planning.plan import EngineFacts, Plan
from kiln.core.recipe import Benchmark, Recipe, changed
from kiln.serving.backends import BACKENDS, Engine, choose_backend, find_engine
from kiln.serving.deployment import Deployment
from kiln.serving.engine_python import engine_versions
from kiln.serving.gaudi import limits
from kiln.serving.gaudi.fork import SHORT_CONTEXT, check_servable, missing_part
from kiln.serving.gaudi.fork_launchers import LAUNCHERS, Launcher
from kiln.serving.gaudi.fork_revision import fork_revision
from kiln.serving.gaudi.fork_settings import profile_flags, profile_hash
from kiln.serving.gaudi.quirks import has_quirk
from kiln.serving.reference import check_reference_here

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
    launcher: Launcher | None = None  # if the fork serves it, which has no second form to serve as the original

    @property
    def backend(self) -> Backend:
        return self.engine.backend

    @property
    def judges_original(self) -> bool:
        """Whether the published checkpoint is served in the bundle's place."""
        return bool(self.launcher and self.launcher.loads_original)

    @property
    def judges_speed(self) -> bool:
        return judges_speed(self.recipe, self.backend)

    @property
    def timing(self) -> Benchmark:
        return timing_for(self.recipe, self.backend)

    @property
    def served_limit(self) -> int:
        """The context that is judged, and that the bundle is then served up to."""
        return _limit(self.recipe, self.longest_request, self.least_context, self.max_positions)


def judges_speed(recipe: Recipe, backend: Backend) -> bool:
    """Off a card, speed says nothing of a Gaudi's, and timing it takes longer than all the rest."""
    return BACKENDS[backend].on_cards or recipe.asks_for_speed


def timing_for(recipe: Recipe, backend: Backend) -> Benchmark:
    """What the loads follow from."""
    return recipe.benchmark if judges_speed(recipe, backend) else short_check(recipe.benchmark)


def served_limit(plan: Plan, longest_request: int) -> int:
    """That of a run which serves nothing: the limit that a gate would choose for it."""
    return _limit(plan.recipe, longest_request, 0, _sound_positions(plan))


def _limit(recipe: Recipe, longest_request: int, least: int, most: int) -> int:
    needed, requested = needed_context(recipe.benchmark), longest_request + recipe.benchmark.output_tokens
    if longest_request and requested > needed:
        needed = CONTEXT_STEP * math.ceil(requested / CONTEXT_STEP)
    return recipe.serving.max_model_len or min(max(needed, least), most)


def _is_for_the_plugin(plan: Plan) -> bool:
    return (
        engine_facts(plan.recipe).is_gaudi_plugin
        and plan.quant.kind.loader == "stock"
        and plan.recipe.until != "measure"
    )


def _sound_positions(plan: Plan) -> int:
    positions = plan.model.architecture.max_positions
    return min(positions, (_is_for_the_plugin(plan) and limits.sound_context(plan.model.architecture)) or positions)


def plan_serving(plan: Plan) -> ServePlan | None:
    """Check that this host can serve the run. None if the run stops before that."""
    spec, architecture, positions = BACKENDS[plan.backend], plan.model.architecture, _sound_positions(plan)
    if _is_for_the_plugin(plan):
        _check_plugin_serves(plan)
    if not (plan.recipe.serves and plan.held_out):
        return None
    serving, target, original_tp = plan.recipe.serving, plan.quant.scheme.target, None
    engine = plan_engine(plan)
    if not spec.serves and (obstacle := why_not_simulated(plan)):
        raise InputError(f"The backend {plan.backend} cannot judge this: {obstacle}.")
    reference_url()  # refuses a mistyped one now, though only a server without logprobs will need it
    if launcher := _launcher(plan):
        positions = min(positions, SHORT_CONTEXT) if launcher.loads_original else positions
        served = ServePlan(
            plan.name, plan.recipe, architecture, target, engine, plan.held_out, positions, False, launcher=launcher
        )
        _check_fork_serves(plan, launcher, served.served_limit)
        return served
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


def why_not_simulated(plan: Plan) -> str | None:
    if plan.quant.kind.loader != "stock":
        return "transformers has no layers for this model. Use another backend"
    if plan.held_out and plan.held_out.has_tests:
        return "cases and tasks need replies, and it generates none. Use another backend, or leave them out"
    return None


def plan_engine(plan: Plan) -> Engine:
    """The engine that will judge it. The fork's version says nothing, so its code and its profile name it."""
    serving = plan.recipe.serving
    engine = find_engine(plan.backend, plan.quant.scheme.target, serving.cards)
    if not (launcher := _launcher(plan)):
        return engine
    profile = None if launcher.loads_original else profile_hash(list(serving.extra_flags))
    software = f"{engine.software}, fork {fork_revision()}" + (f", profile {profile[:16]}" if profile else "")
    return replace(engine, software=software)


def _launcher(plan: Plan) -> Launcher | None:
    return LAUNCHERS.get(plan.model.architecture.model_type) if BACKENDS[plan.backend].gaudi_plugin else None


def _check_fork_serves(plan: Plan, launcher: Launcher, limit: int) -> None:
    serving, target, flags = plan.recipe.serving, plan.quant.scheme.target, list(plan.recipe.serving.extra_flags)
    if target != "gaudi2":
        raise InputError("The fork that serves this model runs only on Gaudi 2. Gate it with --backend cpu.")
    folder, sizes = plan.model.source.config_path().parent, serving.model_dump(include={"tp", "pp", "max_num_seqs"})
    prepared = not launcher.loads_original
    deployment = Deployment(folder, plan.name, target, prepared, max_model_len=limit, extra_flags=flags, **sizes)
    check_servable(deployment, launcher)
    if missing := missing_part(deployment):
        raise InputError(missing)
    if prepared:
        profile_flags(flags)
    check_reference_here(limit)
    check_free(serving.cards)


def _check_plugin_serves(plan: Plan) -> None:
    serving, architecture = plan.recipe.serving, plan.model.architecture
    limits.check_pipeline(serving.pp)
    limits.check_model(architecture, serving.max_model_len)
    scheme = plan.quant.scheme
    has_fp8_experts = bool(scheme.experts(architecture) if scheme.rounds_weights else architecture.experts)
    limits.check_bundle(architecture.model_type, has_fp8_experts, serving.dp)


def engine_facts(recipe: Recipe) -> EngineFacts:
    backend = choose_backend(recipe.serving.backend)
    is_left_to_others = bool(recipe.hand_over) and not recipe.until and recipe.serving.backend == "auto"
    spec = BACKENDS[backend]
    is_emulated = spec.gaudi_plugin and not spec.on_cards
    return EngineFacts(backend, is_left_to_others or spec.gaudi_plugin, plugin_corrupts_cache, is_emulated)


def plugin_corrupts_cache(target: Target) -> bool:
    return target == "gaudi2" and has_quirk("fp8_cache", engine_versions()["vllm-gaudi"])


def _room_for_original(plan: Plan, *, in_fp8: bool) -> int | None:
    """The recipe's tensor parallel size if the original fits at that, or else the least at which it fits here."""
    serving, quant, cards = plan.recipe.serving, plan.quant, find_cards()
    for tp in (serving.tp, *quant.architecture.parallel_sizes(serving.expert_parallel)):
        estimate = quant.kind.estimate(
            changed(plan.recipe, {"serving.tp": tp}), quant.architecture, quant.scheme, plan.estimate.demand, in_fp8
        )
        if cards and tp <= cards.count and estimate.original_fits:
            return tp
    return None

"""Stage `plan`: settle everything that needs no weights, so that a mistake costs seconds."""

import logging
import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.core.bundle.estimate import Estimate, describe_layouts, estimate_release
from kiln.core.bundle.output_folder import check_output
from kiln.core.checkpoint.source import ModelSource, locate_model
from kiln.core.choices import Backend, Target
from kiln.core.data.sources import Source, resolve_source
from kiln.core.errors import InputError
from kiln.core.evaluation.loads import needed_context
from kiln.core.evaluation.task_scores import Tasks, plan_tasks
from kiln.core.host.accelerators import DeviceName, choose_device, find_cards
from kiln.core.host.card_locks import check_free
from kiln.core.inc.recordings import Recording, read_recording
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import QUANTIZATION
from kiln.core.models.deepseek_v4 import V4Architecture
from kiln.core.models.opening import check_index_alone, open_architecture, open_checkpoint
from kiln.core.quantization.scheme import Scheme, check_blocks_split, check_bundle_loads, settle_scheme
from kiln.core.recipe import Data, Quantization, Recipe, changed, default_name, is_packaged
from kiln.kernels.registry import describe_choice
from kiln.serving.backends import Engine, choose_backend, engine_warnings, find_engine
from kiln.serving.engine_python import engine_versions
from kiln.serving.gaudi.buckets.bucket_file import DERIVE, read_buckets
from kiln.serving.gaudi.compatibility import corrupts_fp8_cache
from kiln.serving.process.ports import claim_port, release_port
from kiln.tasks.cluster.address import check_ray
from kiln.tasks.registry.copies import copy_bytes_under_home
from kiln.tasks.runtime.permissions import check_permitted
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage

log = logging.getLogger(__name__)

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
CONTEXT_STEP = 1024  # so that the served limit does not move with every new request


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with its lengths fitted to the model, and its preset to the data
    name: str
    source: ModelSource
    architecture: Architecture
    scheme: Scheme
    backend: Backend
    device: DeviceName  # for measuring
    data: Source | None  # None if recordings are all that the preset needs, or nothing is measured
    recording: Recording | None
    evaluation: Source | None  # None if the run stops at measure or prepare
    engine: Engine | None  # None if it stops before serving
    output: Path | None
    estimate: Estimate
    fresh: Source | None = None  # a second held-out set
    tasks: Tasks | None = None
    original_tp: int | None = None  # if the original needs more cards than its FP8 form
    longest_request: int = 0  # tokens, in the user's data; known once that has been read
    least_context: int = 0  # that to which the champion was judged

    @property
    def served_limit(self) -> int:
        """The context that is judged, and that the bundle is then served up to."""
        wish = self.recipe.benchmark
        needed, requested = needed_context(wish), self.longest_request + wish.output_tokens
        if self.longest_request and requested > needed:
            needed = CONTEXT_STEP * math.ceil(requested / CONTEXT_STEP)
        return self.recipe.serving.max_model_len or min(
            max(needed, self.least_context), self.architecture.max_positions
        )

    @property
    def judges_own_text(self) -> bool:
        return any(source and not is_packaged(source.name) for source in (self.evaluation, self.fresh))


@stage("plan")
def plan_run(recipe: Recipe) -> Plan:
    check_permitted(recipe)
    if recipe.serving.port:
        current_run().resources.callback(release_port, recipe.serving.port)
    plan = make_plan(recipe)
    asked = recipe.flat()
    for key, value in plan.recipe.flat().items():
        if value != asked[key] and key == "quantization.preset" and plan.scheme.keeps_source:
            log.info("This model comes quantized, with dynamic scales, so nothing is calibrated or tuned.")
        elif value != asked[key] and key == "quantization.preset":
            log.info("Recordings with no data beside them imply the preset intel.")
        elif value != asked[key]:
            log.info("%s is lowered to %s: the model has %d positions.", key, value, plan.architecture.max_positions)
    _warn_of_shortages(plan)
    for warning in engine_warnings(plan.backend) if plan.engine else ():
        log.warning("%s", warning)
    kernels = describe_choice()
    if kernels.fallback:
        log.warning("The kernels run on a fallback: %s.", kernels.fallback)
    current_run().tracker.tags(
        {
            "kiln.name": plan.name,
            "kiln.commit": plan.source.commit,
            "kiln.family": plan.architecture.config.model_type,
            "kiln.target": plan.scheme.target,
            "kiln.preset": plan.recipe.quantization.preset,
            "kiln.scale_method": plan.scheme.scale_method,
            "kiln.kv_cache": plan.scheme.kv_cache,
            "kiln.kernels": kernels.variant,
            "kiln.kernels_fallback": kernels.fallback or "no",
        }
    )
    return plan


def make_plan(recipe: Recipe) -> Plan:
    """Changes nothing, so the command line also calls it while Prefect is still starting."""
    serves, serving = recipe.until in (None, "gate") and not recipe.hand_over, recipe.serving
    if serves and serving.port:
        claim_port(serving.port)
    check_ray(recipe.workers)
    output = Path(recipe.output).expanduser().resolve() if recipe.output else None
    if output and recipe.until != "measure":
        check_output(output)

    source = locate_model(recipe.model, recipe.revision)
    recording = read_recording(Path(recipe.measure.recordings).expanduser()) if recipe.measure.recordings else None
    wish = recipe.quantization
    if recording and recipe.data.source == Data().source and wish.preset == "tuned":
        wish = wish.model_copy(update={"preset": "intel"})
        recipe = recipe.model_copy(update={"quantization": wish})
    needs_text = not recording or wish.preset != "intel" or wish.ranks_layers
    data = resolve_source(recipe.data.source) if needs_text else None
    judges, fresh = serves or recipe.until == "plan", recipe.benchmark.fresh_source
    evaluation = resolve_source(recipe.held_out[0]) if judges else None
    if judges and serving.buckets not in (None, DERIVE):
        read_buckets(Path(str(serving.buckets)).expanduser())

    raw_config = source.read_config()
    architecture = open_architecture(raw_config)
    backend = choose_backend(serving.backend)
    if isinstance(architecture, V4Architecture):
        _check_published_run(recipe, architecture.config.label, serves and backend == "hpu")
        recipe = changed(recipe, {"quantization.preset": "dynamic"})
    _check_folder(source, architecture, recipe, output)
    architecture.check_parallel_size(serving.tp, serving.expert_parallel, serving.pp)
    target = _choose_target(recipe.target, recording)
    scheme = (
        settle_scheme(wish, target, architecture)
        if recipe.until == "measure"
        else sound_scheme(wish, target, architecture)
    )
    if recipe.until != "measure":
        check_bundle_loads(scheme, architecture)
        check_blocks_split(scheme, architecture, serving.tp, serving.expert_parallel)
        data = data if scheme.needs_ranges(architecture) else None
    recipe = _fit_lengths(recipe, architecture.max_positions)
    is_fp8 = bool(raw_config.get(QUANTIZATION))
    estimate = estimate_release(recipe, architecture, scheme, is_fp8)
    engine = find_engine(backend, target, serving.cards) if serves else None
    original_tp = None
    if serves and backend == "hpu":
        original_tp = None if estimate.original_fits else _room_for_original(recipe, architecture, scheme, is_fp8)
        check_free(max(serving.cards, (original_tp or 1) * serving.pp))
    elif is_fp8 and judges and backend == "cpu" and not isinstance(architecture, V4Architecture):
        estimate = replace(estimate, scratch_bytes=estimate.scratch_bytes + 2 * estimate.parameters)  # its BF16 copy
    return Plan(
        recipe=recipe,
        name=recipe.name or default_name(source.label, target),
        source=source,
        architecture=architecture,
        scheme=scheme,
        backend=backend,
        device=choose_device(recipe.measure.device),
        data=data,
        recording=recording,
        evaluation=evaluation,
        engine=engine,
        output=output,
        estimate=estimate,
        fresh=resolve_source(fresh) if judges and fresh else None,
        tasks=plan_tasks(recipe.benchmark) if judges else None,
        original_tp=original_tp,
    )


def sound_scheme(wish: Quantization, target: Target, architecture: Architecture) -> Scheme:
    """For a bundle. Unless it is asked for, it has no FP8 cache that this host's plugin could corrupt."""
    scheme = settle_scheme(wish, target, architecture)
    is_chosen_here = wish.kv_cache == "auto" and scheme.kv_cache == "fp8" and not scheme.keeps_source
    if is_chosen_here and corrupts_fp8_cache(target, engine_versions()["vllm-gaudi"]):
        return settle_scheme(wish.model_copy(update={"kv_cache": "bf16"}), target, architecture)
    return scheme


def _room_for_original(recipe: Recipe, architecture: Architecture, scheme: Scheme, is_fp8: bool) -> int:
    """The least tensor parallel size at which it fits on this host."""
    serving, cards = recipe.serving, find_cards()
    for tp in architecture.parallel_sizes(serving.expert_parallel):
        estimate = estimate_release(changed(recipe, {"serving.tp": tp}), architecture, scheme, is_fp8)
        if cards and tp * serving.pp <= cards.count and estimate.original_fits:
            return tp
    raise InputError(
        f"The benchmark serves the original too, which does not fit on this host's {scheme.device.label} cards. "
        "Raise --pp if cards are left over, or stop with --until prepare."
    )


def _check_published_run(recipe: Recipe, label: str, serves_on_cards: bool) -> None:
    if recipe.until == "measure" or recipe.measure.recordings:
        raise InputError(
            f"{label} has dynamic scales, so there is nothing to calibrate. Use `kiln run` with no recordings."
        )
    if recipe.serving.dp > 1:
        raise InputError(f"{label} is served without data parallelism. Use --tp or --pp.")
    if recipe.serving.buckets:
        raise InputError(f"The fork that serves {label} on Gaudi takes no bucket file. Unset serving.buckets.")
    if serves_on_cards or (recipe.hand_over and not recipe.until and recipe.serving.backend != "cpu"):
        raise InputError(
            f"On Gaudi, the fork serves {label} in only one form, so the gate would have no original to compare with. "
            "Gate it with --backend cpu, or stop with --until prepare and then use `kiln serve` and `kiln bench`."
        )


def _check_folder(source: ModelSource, architecture: Architecture, recipe: Recipe, output: Path | None) -> None:
    """A local model's headers are read now. A plan alone can be made from config.json, before the weights arrive."""
    if source.commit:
        return
    folder = Path(source.model)
    if output and folder.is_relative_to(output):
        raise InputError(f"The output {output} holds the model itself. Choose another folder.")
    if recipe.until != "plan" or any(path.suffix in WEIGHT_SUFFIXES for path in folder.iterdir()):
        open_checkpoint(folder)
    else:
        check_index_alone(folder, architecture)


def _warn_of_shortages(plan: Plan) -> None:
    estimate, serving, home = plan.estimate, plan.recipe.serving, current_run().home.root
    if not estimate.fits:
        cards = f"{serving.tp * serving.pp} {plan.scheme.device.label} card(s)"
        log.warning("The FP8 model does not fit on %s. These fit: %s.", cards, describe_layouts(estimate))
    if plan.recipe.until == "measure":
        return
    copy_bytes = 0 if plan.recipe.until else copy_bytes_under_home(current_run().home, estimate.bundle_bytes)
    needs = [(home, estimate.scratch_bytes + copy_bytes), (plan.output or home, estimate.bundle_bytes)]
    for folder, needed in needs if plan.output else [(home, sum(size for _, size in needs))]:
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            log.warning("%s needs about %.1f GB, and %.1f GB are free there.", folder, needed / 1e9, free / 1e9)


def _choose_target(wanted: Target | None, recording: Recording | None) -> Target:
    recorded = recording.device if recording else None
    if wanted and recorded and wanted != recorded:
        # The two generations send different values through the attention's block products.
        raise InputError(f"The recordings are from {recorded}, but the target is {wanted}. Use --target {recorded}.")
    if named := wanted or recorded:
        return named
    cards = find_cards()
    return cards.generation if cards else "gaudi2"


def _fit_lengths(recipe: Recipe, positions: int) -> Recipe:
    benchmark = recipe.benchmark
    if (recipe.serving.max_model_len or 0) > positions:
        raise InputError(f"serving.max_model_len is above the model's {positions} positions. Lower it.")
    output_tokens = min(benchmark.output_tokens, positions // 2)
    lengths = {
        "max_tokens": min(benchmark.max_tokens, positions - 1),  # scoring generates one token
        "prompt_tokens": min(benchmark.prompt_tokens, positions - output_tokens),
        "output_tokens": output_tokens,
    }
    data = recipe.data.model_copy(update={"max_tokens": min(recipe.data.max_tokens, positions)})
    return recipe.model_copy(update={"data": data, "benchmark": benchmark.model_copy(update=lengths)})

"""Stage `plan`: settle everything that needs no weights, so that a mistake costs seconds."""

import logging
from dataclasses import dataclass
from pathlib import Path

from kiln.core.accelerators import DeviceName, choose_device, find_cards
from kiln.core.calibration.datasets.sources import Source, resolve_source
from kiln.core.calibration.inc.recordings import Recording, read_recording
from kiln.core.checkpoint.architecture import Architecture
from kiln.core.checkpoint.checkpoint import source_architecture
from kiln.core.checkpoint.manifest import check_replaceable
from kiln.core.checkpoint.source import ModelSource, locate_model
from kiln.core.choices import Backend, Target
from kiln.core.errors import InputError
from kiln.core.files import check_writable
from kiln.core.quantization.scheme import Scheme, check_bundle_loads, settle_scheme
from kiln.core.recipe import Recipe, model_slug
from kiln.serving.backends import Engine, choose_backend, find_engine
from kiln.serving.server import claim_port
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # with its lengths fitted to the model
    name: str
    source: ModelSource
    architecture: Architecture
    scheme: Scheme
    backend: Backend
    device: DeviceName  # for measuring
    data: Source | None  # None with recordings
    recording: Recording | None
    evaluation: Source | None  # None, like `engine`, if the run stops before serving
    engine: Engine | None
    output: Path | None


@stage("plan")
def plan_run(recipe: Recipe) -> Plan:
    plan = make_plan(recipe)
    asked = recipe.flat()
    for key, value in plan.recipe.flat().items():
        if value != asked[key]:
            log.info("%s is lowered to %s: the model has %d positions.", key, value, plan.architecture.max_positions)
    current_run().tracker.tags(
        {
            "kiln.name": plan.name,
            "kiln.commit": plan.source.commit,
            "kiln.family": plan.architecture.config.model_type,
            "kiln.target": plan.scheme.target,
            "kiln.kv_cache": plan.scheme.kv_cache,
        }
    )
    return plan


def make_plan(recipe: Recipe) -> Plan:
    """Changes nothing, so the command line also calls it while Prefect is still starting."""
    serves = recipe.until is None
    if serves and recipe.serving.port:
        claim_port(recipe.serving.port)
    output = Path(recipe.output).expanduser().resolve() if recipe.output else None
    if output and recipe.until != "measure":
        check_replaceable(output)
        check_writable(output)

    source = locate_model(recipe.model, recipe.revision)
    recording = read_recording(Path(recipe.measure.recordings).expanduser()) if recipe.measure.recordings else None
    data = None if recording else resolve_source(recipe.data.source)
    evaluation = resolve_source(recipe.benchmark.source) if serves else None

    architecture = source_architecture(source.read_config())
    architecture.check_parallel_size(recipe.serving.tp, recipe.serving.expert_parallel)
    target = _choose_target(recipe.target, recording)
    scheme = settle_scheme(recipe.quantization, target, architecture)
    if recipe.until != "measure":
        check_bundle_loads(scheme, architecture)
    backend = choose_backend(recipe.serving.backend)
    return Plan(
        recipe=_fit_lengths(recipe, architecture.max_positions),
        name=recipe.name or f"{model_slug(source.model)}-{target}",
        source=source,
        architecture=architecture,
        scheme=scheme,
        backend=backend,
        device=choose_device(recipe.measure.device),
        data=data,
        recording=recording,
        evaluation=evaluation,
        engine=find_engine(backend, target, recipe.serving.tp) if serves else None,
        output=output,
    )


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
    output_tokens = min(benchmark.output_tokens, positions // 2)
    lengths = {
        "max_tokens": min(benchmark.max_tokens, positions - 1),  # scoring generates one token
        "prompt_tokens": min(benchmark.prompt_tokens, positions - output_tokens),
        "output_tokens": output_tokens,
    }
    data = recipe.data.model_copy(update={"max_tokens": min(recipe.data.max_tokens, positions)})
    return recipe.model_copy(update={"data": data, "benchmark": benchmark.model_copy(update=lengths)})

"""Plan the quantization: the kind of bundle, its scheme, and what its ranges come from."""

from collections.abc import Callable
from dataclasses import dataclass

from kiln.core.bundle.kind import BundleKind
from kiln.core.bundle.kinds import kind_for
from kiln.core.choices import Target
from kiln.core.data.sources import Source
from kiln.core.errors import InputError
from kiln.core.host.accelerators import DeviceName, choose_device, find_cards
from kiln.core.host.precision import multiplies_in_bf16
from kiln.core.inc.recordings import Recording
from kiln.core.models.architecture import Architecture
from kiln.core.models.families import check_has_nodes
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Measuring, Quantization, Recipe, Serving

# Whether the plugin on this host would corrupt an FP8 KV cache on that target.
CorruptsCache = Callable[[Target], bool]


@dataclass(frozen=True)
class QuantPlan:
    architecture: Architecture
    kind: BundleKind
    scheme: Scheme
    config: Quantization
    measure: Measuring
    layout: Serving  # the parallel sizes that the files are for
    workers: int
    device: DeviceName  # for measuring and tuning
    data: Source | None  # None if recordings are all that the preset needs, or nothing is measured
    recording: Recording | None
    stops_when_settled: bool

    @property
    def bf16(self) -> bool:
        """Whether a CPU measures and tunes in it."""
        return self.device == "cpu" and multiplies_in_bf16(self.measure.precision, self.architecture.hidden)

    @property
    def tunes(self) -> bool:
        return self.config.tunes and self.scheme.rounds_weights


def plan_quantization(
    recipe: Recipe,
    architecture: Architecture,
    data: Source | None,
    recording: Recording | None,
    corrupts_cache: CorruptsCache,
) -> QuantPlan:
    config, serving, kind = recipe.quantization, recipe.serving, kind_for(architecture, recipe.quantization)
    architecture.check_parallel_size(serving.tp, serving.expert_parallel, serving.pp)
    if recording:
        check_has_nodes(architecture.model_type, "Recordings", "Give --data in their place.")
    target = choose_target(recipe.target, recording)
    if recipe.until == "measure":
        scheme = kind.scheme(config, target, architecture)
    else:
        scheme = bundle_scheme(config, target, architecture, serving, corrupts_cache)
        data = data if kind.needs_ranges(scheme) else None
    device = choose_device(recipe.measure.device)
    where = serving, recipe.workers, device
    return QuantPlan(
        architecture, kind, scheme, config, recipe.measure, *where, data, recording, recipe.stops_when_settled
    )


def bundle_scheme(
    config: Quantization, target: Target, architecture: Architecture, serving: Serving, corrupts_cache: CorruptsCache
) -> Scheme:
    """A scheme whose bundle loads. Unless it is asked for, it has no FP8 cache that the plugin could corrupt."""
    kind = kind_for(architecture, config)
    scheme = kind.scheme(config, target, architecture)
    if config.kv_cache == "auto" and scheme.kv_cache == "fp8" and scheme.rounds_weights and corrupts_cache(target):
        scheme = kind.scheme(config.model_copy(update={"kv_cache": "bf16"}), target, architecture)
    kind.check_loads(scheme, architecture, serving)
    return scheme


def choose_target(wanted: Target | None, recording: Recording | None) -> Target:
    recorded = recording.device if recording else None
    if wanted and recorded and wanted != recorded:
        # The two generations send different values through the attention's block products.
        raise InputError(f"The recordings are from {recorded}, but the target is {wanted}. Use --target {recorded}.")
    if named := wanted or recorded:
        return named
    cards = find_cards()
    return cards.generation if cards else "gaudi2"

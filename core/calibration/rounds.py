"""How a measurement is cut up: into rounds, which each pass through all layers, and those into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kiln.core.calibration.batching import Sample, by_opening, opening, pack, shared_start
from kiln.core.calibration.convergence import StopRule
from kiln.core.host.accelerators import DeviceName
from kiln.core.models.architecture import Architecture

Round = list[list[Sample]]  # its batches

CARD_BATCH_TOKENS = 16_384
# A CPU is no faster with more tokens than the first. A wide model gets fewer, so that a tensor holds about the last.
CPU_MOST_TOKENS, CPU_LEAST_TOKENS, CPU_BATCH_VALUES = 2048, 512, 1 << 23
# Each round reads all the weights, so rounds are long, unless the run may stop after one.
ROUND_TOKENS, SETTLING_TOKENS, CARD_SETTLING_TOKENS = 131_072, 8192, 65_536
STEP_FLOP = 6e13  # in one layer of one round, which is what a kill loses: at most ten minutes of one core


@dataclass(frozen=True)
class MeasureSettings:
    device: DeviceName = "cpu"
    batch_size: int = 32
    round_samples: int | None = None  # None: rounds go by their tokens
    stop: StopRule | None = None
    context: int | None = None  # as a checkpoint's
    bf16: bool = False  # whether a CPU computes in it


def batch_tokens(architecture: Architecture, device: DeviceName) -> int:
    """The most tokens in one forward pass, unless one sample is longer. 0 if samples go one by one."""
    if not architecture.family.packs:
        return 0
    if device != "cpu":
        return CARD_BATCH_TOKENS
    widest = max(max(linear.shape) for layer in architecture.layers for linear in layer.linears)
    return max(min(CPU_MOST_TOKENS, CPU_BATCH_VALUES // widest), CPU_LEAST_TOKENS)


def round_tokens(architecture: Architecture, device: DeviceName, *, may_stop: bool) -> int:
    """A round ends with the sample that reaches this many."""
    if device != "cpu":
        return CARD_SETTLING_TOKENS if may_stop else ROUND_TOKENS
    step = int(STEP_FLOP / (2 * max(map(architecture.active_size, architecture.layers))))
    return min(SETTLING_TOKENS if may_stop else ROUND_TOKENS, step)


def plan_rounds(samples: Sequence[Sample], settings: MeasureSettings, architecture: Architecture) -> list[Round]:
    most = batch_tokens(architecture, settings.device)
    return [list(pack(by_opening(some), most, settings.batch_size)) for some in _cut(samples, settings, architecture)]


def _cut(samples: Sequence[Sample], settings: MeasureSettings, architecture: Architecture) -> Iterator[list[Sample]]:
    enough = round_tokens(architecture, settings.device, may_stop=bool(settings.stop))
    leads: dict[tuple[int, ...], Sample] = {}
    taken: list[Sample] = []
    tokens = 0
    for sample in samples:
        taken.append(sample)
        shared = shared_start(leads.get(opening(sample), ()), sample)
        leads.setdefault(opening(sample), sample)
        # A shared start moves no scale. But it takes time where samples go one by one, and once in each batch.
        tokens += len(sample) - (shared if settings.stop and architecture.family.packs else 0)
        if len(taken) == settings.round_samples or (not settings.round_samples and tokens >= enough):
            yield taken
            taken, tokens = [], 0
    if taken:
        yield taken

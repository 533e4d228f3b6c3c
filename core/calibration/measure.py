"""Measure a model's ranges: samples go through in rounds, and within a round one layer is resident at a time."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from kiln.core.calibration.convergence import share_moved_since
from kiln.core.calibration.journal import Journal
from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.calibration.observers import LayerObserver, bound_wide_partials, note_history
from kiln.core.calibration.statistics import Statistics
from kiln.core.calibration.threads import map_in_threads
from kiln.core.calibration.weight_ranges import record_head_weights, record_layer_weights
from kiln.core.choices import Target
from kiln.core.errors import KilnError
from kiln.core.host.accelerators import DeviceName, open_device
from kiln.core.host.allocator import return_freed_memory, reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.progress import Progress, no_progress
from kiln.kernels.maxabs import column_maxabs

Sample = Sequence[int]

CARD_BATCH_TOKENS = 16_384
# A CPU is no faster with more tokens than the first. A wide model gets fewer, so that a tensor holds about the last.
CPU_MOST_TOKENS, CPU_LEAST_TOKENS, CPU_BATCH_VALUES = 2048, 512, 1 << 23


@dataclass(frozen=True)
class StopRule:
    """Stop after a round that moved at most `tolerance` of the target's scales."""

    target: Target
    tolerance: float


@dataclass(frozen=True)
class MeasureSettings:
    device: DeviceName = "cpu"
    batch_size: int = 32
    round_samples: int = 128
    stop: StopRule | None = None
    context: int | None = None  # as a checkpoint's


def measure_to_file(
    checkpoint: Path,
    samples: Sequence[Sample],
    settings: MeasureSettings,
    journal: Path,
    output: Path,
    progress: Progress = no_progress,
) -> None:
    """Measure and save the statistics, in a process of its own if the device is a card."""
    run_for_device(settings.device, _measure_and_save, (checkpoint, samples, settings, journal, output), progress)


def _measure_and_save(
    checkpoint: Path,
    samples: Sequence[Sample],
    settings: MeasureSettings,
    journal: Path,
    output: Path,
    progress: Progress,
) -> None:
    measure(Checkpoint(checkpoint).served_at(settings.context), samples, settings, journal, progress).save(output)
    shutil.rmtree(journal, ignore_errors=True)
    return_freed_memory()


@torch.no_grad()
def measure(
    checkpoint: Checkpoint,
    samples: Sequence[Sample],
    settings: MeasureSettings,
    journal_folder: Path,
    progress: Progress = no_progress,
) -> Statistics:
    """Run the samples through the model, and return its statistics.

    Resumes from `journal_folder`, which must belong to this very checkpoint, samples and settings.
    """
    reuse_freed_memory()
    model = LayerwiseModel(checkpoint, open_device(settings.device))
    with closing(Journal(journal_folder)) as journal:
        return _measure_rounds(model, samples, settings, journal, progress).snapshot()


def _measure_rounds(
    model: LayerwiseModel, samples: Sequence[Sample], settings: MeasureSettings, journal: Journal, progress: Progress
) -> Statistics:
    checkpoint = model.checkpoint
    # The keys and values that layers share are not in the journal.
    statistics, first_step = journal.start_again() if checkpoint.architecture.shares_cache else journal.resume()
    statistics.device = settings.device
    if first_step == 0:
        record_head_weights(checkpoint, statistics)

    depth = len(checkpoint.architecture.layers)
    starts = range(0, len(samples), settings.round_samples)
    for number, start in enumerate(starts):
        steps = range(max(first_step, number * depth), (number + 1) * depth)
        groups = list(pack_batches(samples[start : start + settings.round_samples], settings, checkpoint.architecture))
        is_resumed = steps and steps.start % depth
        batches = {at: model.embed(group)[0] for at, group in enumerate(groups)} if is_resumed else {}
        for step in steps:
            progress(step, len(starts) * depth, "layers")
            if number == 0:
                record_layer_weights(checkpoint, checkpoint.architecture.layers[step], statistics)
            _measure_layer(model, step, groups, batches, journal, statistics)
            journal.commit(step, statistics)
        stop = settings.stop
        just_ended = first_step <= (number + 1) * depth
        if stop and start and just_ended and share_moved_since(statistics, stop.target, start) <= stop.tolerance:
            break
    return statistics


def batch_tokens(architecture: Architecture, device: DeviceName) -> int:
    """The most tokens in one forward pass, unless one sample is longer."""
    if device != "cpu":
        return CARD_BATCH_TOKENS
    widest = max(max(linear.shape) for layer in architecture.layers for linear in layer.linears)
    return max(min(CPU_MOST_TOKENS, CPU_BATCH_VALUES // widest), CPU_LEAST_TOKENS)


def every_parallel_size(architecture: Architecture) -> list[int]:
    """The card counts that the statistics must serve, with or without expert parallelism."""
    return sorted({*architecture.parallel_sizes(False), *architecture.parallel_sizes(True)})


def pack_batches(
    samples: Sequence[Sample], settings: MeasureSettings, architecture: Architecture
) -> Iterator[list[Sample]]:
    most_tokens = batch_tokens(architecture, settings.device) if architecture.family.packs else 0
    group: list[Sample] = []
    for sample in samples:
        too_long = sum(map(len, group)) + len(sample) > most_tokens
        if group and (too_long or len(group) == settings.batch_size):
            yield group
            group = []
        group.append(sample)
    yield group


def _measure_layer(
    model: LayerwiseModel,
    step: int,
    groups: list[list[Sample]],
    batches: dict[int, PackedBatch],
    journal: Journal,
    statistics: Statistics,
) -> None:
    architecture = model.checkpoint.architecture
    index = step % len(architecture.layers)
    layer, module = architecture.layers[index], model.load_layer(index)
    sizes = every_parallel_size(architecture)
    is_last = layer is architecture.layers[-1]

    def measure_batch(position: int) -> Statistics:
        found, replica = Statistics(), model.replica(module)
        observer = LayerObserver(layer, replica, sizes, found)
        if index:
            hidden = journal.read(step - 1, position).to(model.device)
        else:
            batches[position], hidden = model.embed(groups[position])
        hidden = model.run_layer(replica, index, batches[position], hidden, observer.see_attention)
        if is_last:
            found.raise_to(f"{HEAD}/input", column_maxabs(model.final_norm(hidden)[0]))
        else:
            journal.write(step, position, hidden)
        return found

    with closing(map_in_threads(measure_batch, len(groups), model.device)) as results:
        for group, found in zip(groups, results, strict=True):
            statistics.merge(found)
            note_history(layer, statistics)
            if is_last:
                statistics.samples_after_batch.append(statistics.samples + len(group))
                statistics.tokens += sum(map(len, group))
    bound_wide_partials(layer, module, sizes, statistics)

    own = (f"{layer.name}.", HEAD)
    for key, values in statistics.maxima.items():
        if key.startswith(own) and not values.isfinite().all():
            raise KilnError(
                f"Measuring met NaN or infinity at {key}. Check the norms and biases before it: "
                "a model that does this in its original precision cannot be quantized."
            )

"""Measure a model's ranges: samples go through in rounds, and within a round one layer is resident at a time."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import torch

from kiln.core.calibration.batching import Sample, shared_starts
from kiln.core.calibration.convergence import has_settled, widen_rare_experts
from kiln.core.calibration.journal import Journal
from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.calibration.observers import LayerObserver, bound_wide_partials, note_history
from kiln.core.calibration.rounds import MeasureSettings, Round, plan_rounds
from kiln.core.calibration.statistics import Statistics
from kiln.core.calibration.threads import map_in_threads
from kiln.core.calibration.weight_ranges import record_head_weights, record_layer_weights
from kiln.core.errors import KilnError
from kiln.core.host.accelerators import open_device
from kiln.core.host.allocator import return_freed_memory, reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.progress import Progress, no_progress, within
from kiln.kernels.maxabs import column_maxabs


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
    model = LayerwiseModel(checkpoint, open_device(settings.device), bf16=settings.bf16)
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
    rounds, stop = plan_rounds(samples, settings, checkpoint.architecture), settings.stop
    for number, groups in enumerate(rounds):
        steps = range(max(first_step, number * depth), (number + 1) * depth)
        is_resumed = steps and steps.start % depth
        batches = {at: model.embed(one, shared_starts(one))[0] for at, one in enumerate(groups)} if is_resumed else {}
        for step in steps:
            if stop and len(rounds) > 1:  # no end is known but that of the round
                report = within(progress, step % depth, depth, f"layers of round {number + 1}")
            else:
                report = within(progress, step, len(rounds) * depth, "layers")
            report(0)
            if number == 0:
                record_layer_weights(checkpoint, checkpoint.architecture.layers[step], statistics)
            _measure_layer(model, step, groups, batches, journal, statistics, report)
            journal.commit(step, statistics)
        just_ended = first_step <= (number + 1) * depth
        if stop and just_ended and groups is not rounds[-1] and has_settled(statistics, stop, sum(map(len, groups))):
            widen_rare_experts(statistics)
            break
    return statistics


def every_parallel_size(architecture: Architecture) -> list[int]:
    """The card counts that the statistics must serve, with or without expert parallelism."""
    return sorted({*architecture.parallel_sizes(False), *architecture.parallel_sizes(True)})


def _measure_layer(
    model: LayerwiseModel,
    step: int,
    groups: Round,
    batches: dict[int, PackedBatch],
    journal: Journal,
    statistics: Statistics,
    report: Callable[[float], None],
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
            batches[position], hidden = model.embed(groups[position], shared_starts(groups[position]))
        hidden = model.run_layer(replica, index, batches[position], hidden, observer.see_attention)
        if is_last:
            found.raise_to(f"{HEAD}/input", column_maxabs(model.final_norm(hidden)[0]))
        else:
            journal.write(step, position, hidden)
        return found

    with closing(map_in_threads(measure_batch, len(groups), model.device)) as results:
        for done, (group, found) in enumerate(zip(groups, results, strict=True), 1):
            if done < len(groups):
                report(done / len(groups))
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

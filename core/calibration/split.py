"""Measure runs of samples apart, and join them into the statistics that one process would have."""

import math
import shutil
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from safetensors.torch import load, save

from kiln.core.calibration.batching import Sample
from kiln.core.calibration.convergence import has_settled, widen_rare_experts
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.calibration.measure import every_parallel_size, measure_to_file
from kiln.core.calibration.observers import EXACT_PARTIALS_UP_TO, bound_wide_partials
from kiln.core.calibration.rounds import MeasureSettings, Round, plan_rounds
from kiln.core.calibration.statistics import Statistics, load_statistics
from kiln.core.disk.ledger import Ledger
from kiln.core.host.accelerators import open_device
from kiln.core.host.isolation import run_for_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.parts import Part, Spread
from kiln.core.progress import Progress, no_progress


def measure_in_parts(
    checkpoint: Checkpoint,
    samples: Sequence[Sample],
    settings: MeasureSettings,
    journal: Path,
    output: Path,
    spread: Spread,
    workers: int,
    progress: Progress = no_progress,
) -> None:
    """Write what `measure_to_file` would, using several workers. Finished parts wait in `journal` for a resume."""
    statistics, stop = Statistics(device=settings.device), settings.stop
    rounds = plan_rounds(samples, settings, checkpoint.architecture)
    samples = [sample for batches in rounds for batch in batches for sample in batch]
    sizes = [sum(map(len, batches)) for batches in rounds[:-1]]
    round_ending_at = dict(zip(accumulate(sizes), sizes, strict=True))
    spans = _cut_samples(rounds, workers, may_stop=bool(stop))
    progress(0, len(samples), "samples")
    with closing(_measured_spans(checkpoint.folder, samples, settings, spans, journal, spread)) as parts:
        for part in parts:
            _append(statistics, part)
            progress(statistics.samples, len(samples), "samples")
            if stop and (last := round_ending_at.get(statistics.samples)) and has_settled(statistics, stop, last):
                widen_rare_experts(statistics)
                break
    _bound_again(checkpoint, statistics, settings, spread, workers)
    statistics.save(output)
    shutil.rmtree(journal, ignore_errors=True)


def _cut_samples(rounds: list[Round], workers: int, *, may_stop: bool) -> list[slice]:
    """Cut between the batches of one process only: a sample's last bits can depend on what it is packed with."""
    # Each part reads every layer, so parts are as long as can be. But a run that may stop needs its first rounds first.
    per_round = workers if may_stop else math.ceil(workers / len(rounds))
    cuts = {0}
    for batches in rounds:
        edges = list(accumulate(map(len, batches), initial=max(cuts)))
        cuts |= {edges[(len(edges) - 1) * part // per_round] for part in range(1, per_round + 1)}
    return [slice(start, stop) for start, stop in pairwise(sorted(cuts))]


def _measured_spans(
    checkpoint: Path,
    samples: Sequence[Sample],
    settings: MeasureSettings,
    spans: list[slice],
    journal: Path,
    spread: Spread,
) -> Generator[Statistics, None, None]:
    ledger, work = (
        Ledger(journal, "parts"),
        partial(_measure_span, checkpoint, replace(settings, stop=None, round_samples=len(samples))),
    )
    files = {journal / f"samples-{span.start + 1}-{span.stop}.safetensors": samples[span] for span in spans}
    missing = [Part(path.stem, partial(work, span)) for path, span in files.items() if not ledger.has(path)]
    with closing(spread(missing)) as fresh:
        for path in files:
            if not ledger.has(path):
                path.write_bytes(next(fresh))
                ledger.add(path)
            yield load_statistics(path)


def _measure_span(checkpoint: Path, settings: MeasureSettings, samples: Sequence[Sample], scratch: Path) -> bytes:
    output = scratch / "statistics.safetensors"
    measure_to_file(checkpoint, samples, settings, scratch / "journal", output)
    return output.read_bytes()


def _append(statistics: Statistics, later: Statistics) -> None:
    statistics.merge(later)
    for layer, ranges in later.history.items():
        earlier = statistics.history.get(layer)
        statistics.history[layer] = ranges if earlier is None else torch.cat([earlier, ranges.maximum(earlier[-1])])
    statistics.samples_after_batch += [statistics.samples + count for count in later.samples_after_batch]
    statistics.tokens += later.tokens


def _bound_again(
    checkpoint: Checkpoint, statistics: Statistics, settings: MeasureSettings, spread: Spread, workers: int
) -> None:
    """Bound the wide partial products anew: they sum over the channels' maxima, so the parts' are too small."""
    layers = checkpoint.architecture.layers
    if every_parallel_size(checkpoint.architecture)[-1] <= EXACT_PARTIALS_UP_TO:
        return
    parts = []
    for first in range(min(workers, len(layers))):
        indices = range(first, len(layers), workers)
        keys = [f"{linear.name}/input" for index in indices for linear in layers[index].linears]
        inputs = save({key: statistics.maxima[key] for key in keys})
        name = f"bounds-{statistics.samples}-{first + 1}-of-{workers}"
        parts.append(Part(name, partial(_bound_part, checkpoint.folder, settings, indices, inputs)))
    for content in spread(parts):
        statistics.merge(Statistics(load(content)))


def _bound_part(checkpoint: Path, settings: MeasureSettings, indices: range, inputs: bytes, scratch: Path) -> bytes:
    return run_for_device(settings.device, _bound_layers, (checkpoint, settings, indices, inputs), no_progress)


@torch.no_grad()
def _bound_layers(
    checkpoint: Path, settings: MeasureSettings, indices: range, inputs: bytes, progress: Progress
) -> bytes:
    model = LayerwiseModel(Checkpoint(checkpoint), open_device(settings.device), bf16=settings.bf16)
    architecture = model.checkpoint.architecture
    statistics = Statistics({key: values.to(model.device) for key, values in load(inputs).items()})
    sizes = every_parallel_size(architecture)
    for index in indices:
        bound_wide_partials(architecture.layers[index], model.load_layer(index), sizes, statistics)
    return save(statistics.snapshot().maxima)

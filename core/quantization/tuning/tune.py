"""Tune how a model's weights are rounded, one decoder layer at a time.

Each layer is tuned on the original model's activations, so no layer depends on how another was rounded.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.errors import InputError
from kiln.core.host.accelerators import open_device
from kiln.core.host.allocator import return_freed_memory, reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.parts import Spread
from kiln.core.progress import Progress, no_progress, within
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.fisher import measure_outputs
from kiln.core.quantization.tuning.report import TuneReport
from kiln.core.quantization.tuning.settings import BUDGETS, TuneSettings
from kiln.core.quantization.tuning.split import tune_in_parts
from kiln.core.quantization.tuning.store import Store
from kiln.core.quantization.tuning.stream import Stream, Tuning
from kiln.core.quantization.tuning.texts import Text, choose_texts, count_tokens

KEEP_EVERY_S = 120  # the finished steps of a layer are written this often
FORWARD_SHARE = 0.4  # of a layer's time, roughly


def tune_weights(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    samples: Sequence[Text],
    settings: TuneSettings,
    folder: Path,
    progress: Progress = no_progress,
    *,
    channels: Mapping[str, Tensor] | None = None,
    spread: Spread | None = None,
    workers: int = 1,
) -> TuneReport:
    """Fill `folder` for `Overrides`, going on from what it holds. The first samples are preferred.

    `channels` are those of `ActivationRanges`. With them, a smaller input scale is known to hold every sample.
    """
    if settings.effort not in BUDGETS:
        raise InputError(f"There is no effort {settings.effort!r}. Choose one of: {', '.join(BUDGETS)}.")
    budget = BUDGETS[settings.effort]
    texts = choose_texts(checkpoint, samples, budget.tokens(count_tokens(samples)))
    tuning = Tuning(checkpoint, scheme, scales, texts, settings, budget, channels or {})
    if budget.whole_model:
        run_for_device(settings.device, _measure_outputs, (tuning, folder), progress)
    if not spread:
        return run_for_device(settings.device, _tune, (tuning, folder), progress)
    if (store := Store(folder, tuning)).missing:
        tune_in_parts(tuning, store, spread, workers, progress)
    return store.finish()


@torch.no_grad()
def _measure_outputs(tuning: Tuning, folder: Path, progress: Progress = no_progress) -> None:
    if (store := Store(folder, tuning)).lacks_outputs:
        reuse_freed_memory()
        model = LayerwiseModel(tuning.checkpoint, open_device(tuning.settings.device), bf16=tuning.settings.bf16)
        measure_outputs(model, tuning.scheme, tuning.texts.fit, store.keep_outputs, folder, progress)


@torch.no_grad()
def _tune(tuning: Tuning, folder: Path, progress: Progress = no_progress) -> TuneReport:
    if (store := Store(folder, tuning)).missing:
        reuse_freed_memory()
        start, hidden = store.resume()
        stream = Stream(tuning, hidden)
        del hidden
        for index in range(start, store.missing[-1] + 1):
            (report := within(progress, index, len(tuning.checkpoint.architecture.layers), "layers"))(0)
            if index in store.missing:
                _tune_layer(stream, store, index, report)
            else:
                stream.skip(index)
            store.keep_hidden(index + 1, stream.hidden)
        del stream
        return_freed_memory()
    return store.finish()


def _tune_layer(stream: Stream, store: Store, index: int, report: Callable[[float], None]) -> None:
    kept_at = time.monotonic()
    tuner = stream.advance(index, store.outputs(index), lambda share: report(FORWARD_SHARE * share))
    kept, tensors, reports = store.steps(index)
    fresh = []
    for step in tuner.steps(kept, lambda share: report(FORWARD_SHARE + (1 - FORWARD_SHARE) * share)):
        tensors |= step.overrides
        reports += step.reports
        fresh.append(step)
        if time.monotonic() - kept_at >= KEEP_EVERY_S:
            made = {name: tensor for one in fresh for name, tensor in one.overrides.items()}
            store.keep_steps(index, range(kept, kept + len(fresh)), made, [row for one in fresh for row in one.reports])
            kept, fresh, kept_at = kept + len(fresh), [], time.monotonic()
    store.keep_layer(index, tensors, reports)

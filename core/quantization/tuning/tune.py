"""Tune a model's FP8 weights, one decoder layer at a time.

Each layer is tuned on the original model's activations, so no layer depends on how another was rounded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.calibration.layerwise import Batch, LayerwiseModel
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.core.host.accelerators import open_device
from kiln.core.host.allocator import reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import LayerInputs
from kiln.core.quantization.tuning.hessians import attention_curvature, head_curvature
from kiln.core.quantization.tuning.layer import Job, LayerTuner
from kiln.core.quantization.tuning.overrides import TuningFolder
from kiln.core.quantization.tuning.report import LayerReport, TuneReport
from kiln.core.quantization.tuning.settings import BUDGETS, TuneSettings
from kiln.core.quantization.tuning.texts import Text, Texts, choose_texts, count_tokens, in_batches

FIT = "fit"


def tune_weights(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    samples: Sequence[Text],
    settings: TuneSettings,
    folder: Path,
    progress: Progress = no_progress,
    *,
    maxima: Mapping[str, Tensor] | None = None,
) -> TuneReport:
    """Fill `folder` for `Overrides`, keeping the layers that an earlier call with these inputs finished.

    `maxima` are those of the measuring pass. With them, a smaller input scale is known to hold every sample.
    """
    if settings.effort not in BUDGETS:
        raise InputError(f"There is no effort {settings.effort!r}. Choose one of: {', '.join(BUDGETS)}.")
    arguments = (checkpoint, scheme, scales, samples, settings, folder, maxima or {})
    return run_for_device(settings.device, _tune, arguments, progress)


@torch.no_grad()
def _tune(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    samples: Sequence[Text],
    settings: TuneSettings,
    folder: Path,
    maxima: Mapping[str, Tensor],
    progress: Progress = no_progress,
) -> TuneReport:
    budget, depth = BUDGETS[settings.effort], len(checkpoint.architecture.layers)
    texts = choose_texts(checkpoint, samples, budget.tokens(count_tokens(samples)))
    parts = {FIT: texts.fit, **texts.held_out}
    ranges = [asdict(row) for row in scales.rows]
    store = TuningFolder(
        folder, fingerprint(scheme.as_json(), ranges, parts, settings.device, asdict(budget), len(maxima))
    )
    reports = store.finished_layers(depth)

    if missing := [index for index in range(depth) if index not in reports]:
        reuse_freed_memory()
        store.begin()
        model = LayerwiseModel(checkpoint, open_device(settings.device))
        groups = {group.node: group for group in fused_groups(checkpoint, scheme)}
        job = Job(checkpoint, scheme, scales, groups, maxima, budget, model.device)
        stream = _Stream(model, texts)
        start = 0
        if (saved := store.read_hidden()) and saved[1] <= missing[0]:
            stream.restore(saved[0])
            start = saved[1]
        for index in range(start, missing[-1] + 1):
            progress(index, depth, "layers")
            tuner = stream.advance(job, index)
            if index in missing:
                tuner.tune()
                reports[index] = LayerReport(tuner.layer.name, tuner.reports)
                store.write_layer(index, tuner.overrides, reports[index])
            del tuner  # before the next layer is loaded
            store.write_hidden(index + 1, stream.named_hidden())

    report = TuneReport({name: count_tokens(part) for name, part in parts.items()}, [reports[i] for i in range(depth)])
    store.finish(report)
    return report


class _Stream:
    """The texts on their way through the original model. Between layers they are BF16, as when serving."""

    def __init__(self, model: LayerwiseModel, texts: Texts) -> None:
        self._model, self._texts = model, texts
        self._batches: dict[str, list[Batch]] = {}
        self._hidden: dict[str, list[Tensor]] = {}
        for name, part in {FIT: texts.fit, **texts.held_out}.items():
            embedded = [model.embed(batch) for batch in in_batches(part)]
            self._batches[name] = [batch for batch, _ in embedded]
            self._hidden[name] = [hidden.bfloat16() for _, hidden in embedded]

    def named_hidden(self) -> dict[str, Tensor]:
        return {f"{name}.{place}": part for name, parts in self._hidden.items() for place, part in enumerate(parts)}

    def restore(self, named: dict[str, Tensor]) -> None:
        for name, parts in self._hidden.items():
            parts[:] = [named[f"{name}.{place}"].to(self._model.device, copy=True) for place in range(len(parts))]

    def advance(self, job: Job, index: int) -> LayerTuner:
        """Go through one layer, and return what can tune it."""
        model, layers = self._model, job.checkpoint.architecture.layers
        layer, module = layers[index], model.load_layer(index)
        outputs = {}
        if (qkv := layer.linears[0].node) in job.groups and not layer.latent:
            outputs[qkv] = attention_curvature(model, layer, index, module, self._batches[FIT][0], self._hidden[FIT][0])
        if layer is layers[-1] and not layer.experts and not hasattr(module, "post_feedforward_layernorm"):
            outputs[layer.linears[-1].node] = head_curvature(model, self._texts.fit)  # down feeds the head directly
        inputs = {
            name: LayerInputs(layer, index, module, batches, self._hidden[name], model.dtype)
            for name, batches in self._batches.items()
        }
        return LayerTuner(job, layer, module, inputs.pop(FIT), inputs, outputs)

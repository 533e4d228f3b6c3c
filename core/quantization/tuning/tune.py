"""Tune a model's FP8 weights, one decoder layer at a time.

Each layer is tuned on the original model's activations, so no layer depends on how another was rounded.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.files import fingerprint, write_json
from kiln.core.disk.ledger import Ledger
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
from kiln.core.quantization.tuning.folds import PROBE_TOKENS, prove_folds
from kiln.core.quantization.tuning.hessians import attention_hessian, head_hessian
from kiln.core.quantization.tuning.layer import Job, LayerTuner
from kiln.core.quantization.tuning.overrides import REPORT_FILE, layer_file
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
    channels: Mapping[str, Tensor] | None = None,
) -> TuneReport:
    """Fill `folder` for `Overrides`. Of what it held, only layers that were tuned from these inputs are kept.

    `channels` are those of `ActivationRanges`. With them, a smaller input scale is known to hold every sample.
    """
    if settings.effort not in BUDGETS:
        raise InputError(f"There is no effort {settings.effort!r}. Choose one of: {', '.join(BUDGETS)}.")
    arguments = (checkpoint, scheme, scales, samples, settings, folder, channels or {})
    return run_for_device(settings.device, _tune, arguments, progress)


@torch.no_grad()
def _tune(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    samples: Sequence[Text],
    settings: TuneSettings,
    folder: Path,
    channels: Mapping[str, Tensor],
    progress: Progress = no_progress,
) -> TuneReport:
    budget, depth = BUDGETS[settings.effort], len(checkpoint.architecture.layers)
    texts = choose_texts(checkpoint, samples, budget.tokens(count_tokens(samples)))
    parts = {FIT: texts.fit, **texts.held_out}
    ranges = [asdict(row) for row in scales.rows]
    ledger = Ledger(
        folder, fingerprint(scheme.as_json(), ranges, parts, settings.device, asdict(budget), len(channels))
    )
    hidden = [folder / f"hidden-{index:04d}.safetensors" for index in range(depth + 1)]  # each layer's input

    if missing := [index for index in range(depth) if not ledger.has(layer_file(folder, index))]:
        reuse_freed_memory()
        ledger.remove(folder / REPORT_FILE)
        model = LayerwiseModel(checkpoint, open_device(settings.device))
        groups = {group.name: group for group in fused_groups(checkpoint, scheme)}
        job = Job(checkpoint, scheme, scales, groups, channels, budget, model.device)
        stream = _Stream(model, texts)
        reached = range(0 if checkpoint.architecture.shares_cache else missing[0] + 1)  # shared keys are not saved
        if start := max((index for index in reached if ledger.has(hidden[index])), default=0):
            stream.restore(load_file(hidden[start]))
        for index in range(start, missing[-1] + 1):
            progress(index, depth, "layers")
            tuner = stream.advance(job, index)
            if index in missing:
                tuner.tune()
                save_tensors(tuner.overrides, layer_file(folder, index), {"format": "pt"})
                ledger.add(layer_file(folder, index), asdict(LayerReport(tuner.layer.name, tuner.reports)))
            del tuner  # before the next layer is loaded
            save_tensors(stream.named_hidden(), hidden[index + 1], {"format": "pt"})
            ledger.add(hidden[index + 1])
            ledger.remove(hidden[index])

    layers = [LayerReport.from_dict(ledger.notes[layer_file(folder, index)]) for index in range(depth)]
    report = TuneReport({name: count_tokens(part) for name, part in parts.items()}, layers)
    ledger.remove(*hidden)
    write_json(folder / REPORT_FILE, report.as_json())
    ledger.add(folder / REPORT_FILE)
    return report


class _Stream:
    """The texts on their way through the original model. Between layers they are BF16, as when serving."""

    def __init__(self, model: LayerwiseModel, texts: Texts) -> None:
        self._model, self._texts = model, texts
        self._probe = model.embed([list(texts.fit[0])[:PROBE_TOKENS]])[0]
        self._batches: dict[str, list[PackedBatch]] = {}
        self._hidden: dict[str, list[Tensor]] = {}
        for name, part in {FIT: texts.fit, **texts.held_out}.items():
            embedded = [model.embed(batch) for batch in in_batches(part, model.checkpoint.architecture)]
            self._batches[name] = [batch for batch, _ in embedded]
            self._hidden[name] = [hidden.bfloat16() for _, hidden in embedded]

    def named_hidden(self) -> dict[str, Tensor]:
        return {
            f"{name}.{place}": part.cpu().contiguous()
            for name, parts in self._hidden.items()
            for place, part in enumerate(parts)
        }

    def restore(self, named: dict[str, Tensor]) -> None:
        for name, parts in self._hidden.items():
            parts[:] = [named[f"{name}.{place}"].to(self._model.device, copy=True) for place in range(len(parts))]

    def advance(self, job: Job, index: int) -> LayerTuner:
        """Go through one layer, and return what can tune it."""
        model, layers = self._model, job.checkpoint.architecture.layers
        layer, module = layers[index], model.load_layer(index)
        outputs = {}
        if layer.head_size and (qkv := layer.linears[0].name) in job.groups:
            outputs[qkv] = attention_hessian(model, layer, index, module, self._batches[FIT][0], self._hidden[FIT][0])
        if (
            layer is layers[-1]
            and layer.linears
            and not layer.experts
            and not hasattr(module, "post_feedforward_layernorm")
        ):
            outputs[layer.linears[-1].name] = head_hessian(model, self._texts.fit)  # down feeds the head directly
        folds = prove_folds(model, layer, index, module, self._probe)
        inputs = {
            name: LayerInputs(layer, index, module, batches, self._hidden[name], model.dtype)
            for name, batches in self._batches.items()
        }
        return LayerTuner(job, layer, module, inputs.pop(FIT), inputs, outputs, folds)

"""Tuning's texts on their way through the original model. Between layers they are BF16, as when serving."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from kiln.core.calibration.batching import shared_starts
from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.host.accelerators import open_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import LayerInputs, layer_output
from kiln.core.quantization.tuning.folds import PROBE_TOKENS, prove_folds
from kiln.core.quantization.tuning.groups import Job
from kiln.core.quantization.tuning.hessians import attention_hessian, head_hessian
from kiln.core.quantization.tuning.layer import LayerTuner
from kiln.core.quantization.tuning.settings import Budget, TuneSettings
from kiln.core.quantization.tuning.texts import Text, Texts, sharing_batches

FIT = "fit"
Hidden = dict[str, Tensor]  # by batch, on the CPU


@dataclass(frozen=True)
class Tuning:
    """All that decides the tuned weights."""

    checkpoint: Checkpoint
    scheme: Scheme
    scales: Scales
    texts: Texts
    settings: TuneSettings
    budget: Budget
    channels: Mapping[str, Tensor]

    @property
    def parts(self) -> dict[str, list[Text]]:
        return {FIT: self.texts.fit, **self.texts.held_out}

    @cached_property
    def batches(self) -> dict[str, list[Text]]:
        """By names such as fit.0."""
        return {
            f"{name}.{place}": batch
            for name, part in self.parts.items()
            for place, batch in enumerate(sharing_batches(part, self.checkpoint.architecture))
        }

    def for_modules(self, prefix: str) -> "Tuning":
        """Without the scales of other modules, of which a mixture of experts has too many to send with each layer."""
        tensors = {name: scale for name, scale in self.scales.tensors.items() if name.startswith(prefix)}
        rows = [row for row in self.scales.rows if row.module.startswith(prefix)]
        channels = {name: ranges for name, ranges in self.channels.items() if name.startswith(prefix)}
        return replace(self, scales=Scales(tensors, rows), channels=channels)


class Stream:
    def __init__(self, tuning: Tuning, hidden: Hidden, names: list[str] | None = None) -> None:
        """It takes the batches that `names` gives, or all. Without `hidden`, they stand before the first layer."""
        settings, self._tuning = tuning.settings, tuning
        self._model = model = LayerwiseModel(tuning.checkpoint, open_device(settings.device), bf16=settings.bf16)
        self._batches: dict[str, PackedBatch] = {}
        self._hidden: Hidden = {}
        for name in names or tuning.batches:
            self._batches[name], first = model.embed(tuning.batches[name], shared_starts(tuning.batches[name]))
            self._hidden[name] = hidden[name].to(model.device, copy=True) if hidden else first.bfloat16()

    @property
    def hidden(self) -> Hidden:
        return {name: part.cpu().contiguous() for name, part in self._hidden.items()}

    def skip(self, index: int) -> None:
        """Go through one layer."""
        module = self._model.load_layer(index)
        for name, batch in self._batches.items():
            self._hidden[name] = layer_output(self._model, index, module, batch, self._hidden[name])

    def advance(self, index: int, known: Mapping[str, Tensor], report: Callable[[float], None]) -> LayerTuner:
        """Go through one layer, and return what can tune it. That does not hold the layer's weights.

        `known` are the whole model's Hessians over its outputs. Without them, two come from this layer alone.
        """
        model, job, layers, first = self._model, self._job, self._model.checkpoint.architecture.layers, f"{FIT}.0"
        layer, module = layers[index], model.load_layer(index)
        outputs = {name: hessian.to(model.device).float() for name, hessian in known.items()}
        if not known and layer.head_size and (qkv := layer.linears[0].name) in job.groups:
            outputs[qkv] = attention_hessian(model, layer, index, module, self._batches[first], self._hidden[first])
        if (
            layer is layers[-1]
            and not known
            and layer.linears
            and not layer.experts
            and not hasattr(module, "post_feedforward_layernorm")
        ):
            # Down feeds the head directly.
            outputs[layer.linears[-1].name] = head_hessian(model, self._tuning.texts.fit)
        folds = prove_folds(model, layer, index, module, self._probe)
        inputs = {name: LayerInputs(layer) for name in self._tuning.parts}
        for done, (name, batch) in enumerate(self._batches.items(), 1):
            with inputs[name.partition(".")[0]].capturing(module, batch):
                self._hidden[name] = layer_output(model, index, module, batch, self._hidden[name])
            report(done / len(self._batches))
        del module
        for captured in inputs.values():
            captured.join()
        return LayerTuner(job, layer, inputs.pop(FIT), inputs, outputs, folds)

    @cached_property
    def _job(self) -> Job:
        tuning, model = self._tuning, self._model
        groups = {group.name: group for group in fused_groups(tuning.checkpoint, tuning.scheme)}
        arguments = tuning.checkpoint, tuning.scheme, tuning.scales, groups, tuning.channels, tuning.budget
        return Job(*arguments, model.device, model.dtype)

    @cached_property
    def _probe(self) -> PackedBatch:
        return self._model.embed([list(self._tuning.texts.fit[0])[:PROBE_TOKENS]])[0]

"""Run a whole model with a bundle's arithmetic, to see how far FP8 moves its output."""

from dataclasses import replace
from functools import partial

import torch

from kiln.core.bundle.manifest import read_manifest
from kiln.core.calibration.layerwise import HEAD_TOKENS
from kiln.core.inc.selection import resolve_scheme
from kiln.core.quantization.sensitivity.simulation import RoundedMatrix, RoundedModel
from kiln.core.quantization.tuning.texts import in_batches
from kiln.core.recipe import Quantization
from kiln.kernels.int4 import from_words, scaled
from support.edits import all_tensors


class StoredModel(RoundedModel):
    """Takes the quantized weights that are among its tensors, such as tuned ones, in place of rounding to nearest."""

    def _matrix(self, name, device):
        group = self._groups[name]
        if f"{group.members[0]}.weight_packed" in self.tensors:
            parts = (
                scaled(from_words(self.tensors[f"{one}.weight_packed"]), self.tensors[f"{one}.weight_scale"])
                for one in group.members
            )
            return replace(super()._matrix(name, device), weight=torch.cat([*parts]).to(device))
        if f"{group.members[0]}.weight" not in self.tensors:
            return super()._matrix(name, device)
        stored = torch.cat([self.tensors[f"{member}.weight"].float() for member in group.members])
        scale, input_scale = group.format.scales(group.members, stored, self.tensors)
        return RoundedMatrix((stored * scale).to(device), input_scale, self._limit)


@torch.no_grad()
def last_hidden(model, texts, fp8=None):
    """[tokens, hidden], of the original or of an `RoundedModel`."""
    embedded = [model.embed(batch) for batch in in_batches(texts, model.checkpoint.architecture)]
    for index, layer in enumerate(model.checkpoint.architecture.layers):
        module = model.load_layer(index)
        if fp8:
            _convert(fp8, layer, module, model.device)
        embedded = [(batch, model.run_layer(module, index, batch, hidden)) for batch, hidden in embedded]
    return torch.cat([hidden[0] for _, hidden in embedded])


@torch.no_grad()
def token_divergences(model, original, candidates):
    """[candidates, tokens]: KL(original || candidate) in nats, from the results of `last_hidden`."""
    columns = []
    for start in range(0, len(original), HEAD_TOKENS):
        here = slice(start, start + HEAD_TOKENS)
        expected = model.logits(original[here]).log_softmax(-1)
        likelihood = expected.exp()
        gaps = (expected - model.logits(candidate[here]).log_softmax(-1) for candidate in candidates)
        columns.append(torch.stack([gap.mul_(likelihood).sum(-1) for gap in gaps]))
    return torch.cat(columns, 1).cpu()


def _convert(fp8, layer, module, device):
    """Turn a loaded layer of the original into the bundle's."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1 and f"{layer.name}.{name}" in fp8.tensors:
            parameter.data = fp8.tensors[f"{layer.name}.{name}"].to(device, parameter.dtype)
    for _, part, forward in fp8.forwards(layer, module, device):
        part.forward = partial(_in_type_of_input, forward)


def _in_type_of_input(forward, *arguments):
    return forward(*arguments).to(arguments[0].dtype)


def bundle_arithmetic(checkpoint, bundle):
    config = Quantization(**read_manifest(bundle).recipe["quantization"])
    scheme = resolve_scheme(config, read_manifest(bundle).target, checkpoint.architecture)
    return StoredModel(checkpoint, scheme, all_tensors(bundle))

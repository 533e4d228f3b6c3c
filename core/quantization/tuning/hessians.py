"""Hessians of the model's loss over a matrix's inputs and over its outputs, which say what errors matter."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.models.layers import Layer
from kiln.core.quantization.tuning.capture import Activations, token_weights
from kiln.core.quantization.tuning.norms import norm_gain
from kiln.core.quantization.tuning.texts import Text

BAND = 512  # at least. Of the symmetric product, only the bands on and above the diagonal are computed
MOST_BANDS = 16


def second_moment(activations: Activations, dtype: torch.dtype = torch.float32, out: Tensor | None = None) -> Tensor:
    """[K, K]: the sum of x x', each token weighted as `token_weights` says. `dtype` is that of the products."""
    width = activations.values.shape[1]
    moment = torch.zeros(width, width, device=activations.values.device) if out is None else out.zero_()
    band = max(-(-width // MOST_BANDS), min(BAND, -(-width // 4)))
    for values, emphasis in activations.chunks():
        values = values.float()
        values = values.mul_(token_weights(values, emphasis).sqrt()).to(dtype)
        for start in range(0, width, band):
            rows, left, right = (
                moment[start : start + band, start:],
                values[:, start : start + band].T,
                values[:, start:],
            )
            if dtype == torch.float32:
                rows.addmm_(left, right)
            else:  # the sums over chunks stay float32, and the damping covers the rounding of each
                rows.add_(left @ right)
    for start in range(band, width, band):
        moment[start:, start - band : start] = moment[start - band : start, start:].T
    return moment


def input_hessian(activations: Activations, prior: Tensor | None, dtype: torch.dtype, out: Tensor) -> Tensor:
    """The Hessian over the inputs: their second moment, trusted less the fewer tokens there are for each channel.

    The damping is what keeps errors out of directions that this text leaves silent and other text does not. It
    follows the median channel: outliers inflate the mean a hundredfold in one layer and not at all in the next.
    `prior` is a moment from more tokens, such as those of all experts, and counts as one token for each channel.
    """
    moment, scarcity = second_moment(activations, dtype, out), activations.values.shape[1] / len(activations)
    moment /= _trace(moment)
    if prior is not None:
        scarcity /= 1 + scarcity
        moment.mul_(1 - scarcity).addcdiv_(prior, _trace(prior), value=scarcity)
    diagonal = moment.diagonal()
    diagonal += (0.02 + 0.5 * scarcity) * diagonal + (0.1 + scarcity) * diagonal.median() + 1e-6 / len(diagonal)
    return moment


def attention_hessian(
    model: LayerwiseModel, layer: Layer, index: int, module: nn.Module, batch: PackedBatch, hidden: Tensor
) -> Tensor:
    """[heads of q, k and v, head size, head size]: how an error in each head reaches attention's output.

    A random vector goes back through attention alone, so no other layer is needed.
    """
    projected: list[Tensor] = []
    attended: list[Tensor] = []

    def start_graph(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
        projected.append(output.requires_grad_())
        return output

    def end_graph(module: nn.Module, arguments: Any, output: Tensor) -> None:
        attended.append(output)
        raise _AttentionDone

    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        for projection in map(module.get_submodule, layer.linears[0].modules):
            stack.enter_context(projection.register_forward_hook(start_graph))
        stack.enter_context(module.get_submodule(layer.linears[1].module).register_forward_hook(end_graph))
        stack.enter_context(suppress(_AttentionDone))
        model.run_layer(module, index, batch, hidden.to(model.dtype))

    probe = torch.randn(attended[0].shape, generator=torch.Generator().manual_seed(index))
    gradients = torch.cat(torch.autograd.grad(attended[0], projected, probe.to(model.device, model.dtype)), -1)[
        0
    ].float()
    gradients /= torch.linalg.vector_norm(gradients, dim=1, keepdim=True) + 1e-20
    by_head = gradients.unflatten(1, (-1, layer.head_size)).transpose(0, 1)
    return damped(by_head.mT @ by_head, 0.05)


def head_hessian(model: LayerwiseModel, texts: Sequence[Text]) -> Tensor:
    """[1, hidden, hidden]: how an error in the last layer's output moves the logits of likely tokens apart."""
    tokens, counts = torch.tensor([token for text in texts for token in text]).unique(return_counts=True)
    rows = model.checkpoint.tensors.read(model.checkpoint.head_weight)[tokens].to(model.device, torch.float32)
    rows = rows * norm_gain(model.final_norm)
    likelihood = (counts.sqrt() / counts.sqrt().sum()).to(model.device)  # flattened, for the sake of other text
    rows = (rows - likelihood @ rows) * likelihood.sqrt()[:, None]
    return damped((rows.T @ rows)[None], 0.2)


class _AttentionDone(Exception):
    """Raised after attention, to spare the rest of the layer."""


def _trace(moment: Tensor) -> Tensor:
    return moment.diagonal().sum() + 1e-30


def damped(blocks: Tensor, share: float) -> Tensor:
    diagonal = blocks.diagonal(0, -2, -1)
    blocks = blocks + torch.diag_embed(share * diagonal + 1e-4 * diagonal.mean() + 1e-20)
    return blocks / blocks.diagonal(0, -2, -1).mean()

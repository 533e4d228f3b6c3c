"""Take texts through a model and gradients back, with one layer in memory at a time.

The gradients are those of a random function of the logits whose covariance is their Fisher matrix. To second order,
an error e in some output then costs (g . e)^2 / 2 of KL, where g is the gradient there.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from kiln.core.calibration.layerwise import HEAD_TOKENS, LayerwiseModel, PackedBatch
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.progress import Progress

# A batch, a layer's input and the gradient at its output -> the gradient at its input.
GoBack = Callable[[PackedBatch, Tensor, Tensor], Tensor]
UNIT = "layers, there and back"


def walk_back(
    model: LayerwiseModel,
    texts: Sequence[Sequence[Sequence[int]]],
    visit: Callable[[int], AbstractContextManager[GoBack]],
    scratch: Path,
    progress: Progress,
) -> None:
    """`texts` come in batches. Each layer is visited once, from the last. Their inputs wait under `scratch`."""
    depth = len(model.checkpoint.architecture.layers)
    batches, hidden = zip(*map(model.embed, texts), strict=True)
    with _spill_folder(scratch) as spill:
        for index in range(depth):
            progress(index, 2 * depth, UNIT)
            parts = {str(place): part.cpu() for place, part in enumerate(hidden)}
            save_tensors(parts, spill / str(index), {"format": "pt"})
            run = partial(model.run_layer, model.load_layer(index), index)
            hidden = tuple(map(run, batches, hidden))
            del run  # before the next layer is loaded

        gradients = _logit_gradients(model, hidden)
        for index in reversed(range(depth)):
            progress(2 * depth - 1 - index, 2 * depth, UNIT)
            inputs = load_file(spill / str(index))
            with visit(index) as go_back:
                gradients = [
                    go_back(batch, inputs[str(place)].to(model.device, copy=True), gradients[place])
                    for place, batch in enumerate(batches)
                ]
            del go_back
            (spill / str(index)).unlink()


@contextmanager
def _spill_folder(scratch: Path) -> Iterator[Path]:
    scratch.mkdir(parents=True, exist_ok=True)
    for leftover in scratch.glob("layer-inputs-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="layer-inputs-", dir=scratch) as spill:
        yield Path(spill)


def _logit_gradients(model: LayerwiseModel, hidden: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of a random function of the logits, at the last layer's output.

    With random signs s, sqrt(p) s - p (sqrt(p) . s) has the Fisher matrix as its covariance. So has the gradient for
    a sampled token, but that one is nearly zero most of the time and now and then huge.
    """
    generator = torch.Generator().manual_seed(0)

    def signs(*shape: int) -> Tensor:
        return (torch.randint(2, shape, generator=generator) * 2.0 - 1).to(model.device)

    table = signs(HEAD_TOKENS, model.checkpoint.architecture.config.vocab_size)  # reused, under a sign for each token

    def gradient(rows: Tensor) -> Tensor:
        with torch.enable_grad():
            rows = rows.detach().requires_grad_()
            logits = model.logits(rows)
        likelihood = logits.softmax(-1)
        probe = likelihood.sqrt().mul_(table[: len(rows)])
        probe -= likelihood.mul_(probe.sum(-1, keepdim=True))
        return torch.autograd.grad(logits, rows, probe)[0] * signs(len(rows), 1).to(rows.dtype)

    return [torch.cat([gradient(rows) for rows in part[0].split(HEAD_TOKENS)])[None] for part in hidden]

"""Hessians of the whole model's KL over the outputs of each matrix, as in YAQA (Tseng et al., 2025)."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.progress import Progress
from kiln.core.quantization.backward import GoBack, walk_back
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.hessians import damped
from kiln.core.quantization.tuning.texts import Text, in_batches, take_tokens

MOST_TOKENS = 32_768
BLOCK_ROWS = 1024  # at most. Only rows of one block make up for each other
DAMPING = 1.0  # of the diagonal: a token gives one random direction, so the rest is noisy


def measure_outputs(
    model: LayerwiseModel,
    scheme: Scheme,
    texts: Sequence[Text],
    keep: Callable[[int, dict[str, Tensor]], None],
    scratch: Path,
    progress: Progress,
) -> None:
    """Give `keep` each layer's Hessians: BF16 [blocks, size, size] by linear. Experts share one, for down."""

    @contextmanager
    def visit(index: int) -> Iterator[GoBack]:
        yield (probe := _Probe(model, scheme, index)).go_back
        sound = {name: moment for name, moment in probe.moments.items() if moment.isfinite().all()}
        keep(index, {name: damped(moment, DAMPING).bfloat16().cpu() for name, moment in sound.items()})

    batches = in_batches(take_tokens(texts, MOST_TOKENS), model.checkpoint.architecture)
    walk_back(model, batches, visit, scratch, progress)


class _Probe:
    def __init__(self, model: LayerwiseModel, scheme: Scheme, index: int) -> None:
        self.moments: dict[str, Tensor] = {}
        self._index, self._module = index, model.load_layer(index)
        self._calls: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)  # each member's input and output
        layer = model.checkpoint.architecture.layers[index]
        self._paths = {linear.name: linear.modules for linear in layer.linears if linear.name in scheme.modules}
        if layer.experts and layer.experts.name in scheme.modules:
            self._paths[layer.experts.name] = (layer.experts.module,)
        for path in (path for paths in self._paths.values() for path in paths):
            self._module.get_submodule(path).register_forward_hook(partial(_note, self._calls, path))

    def go_back(self, batch: PackedBatch, hidden: Tensor, gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            output = LayerwiseModel.run_layer(self._module, self._index, batch, hidden.requires_grad_())
        calls = {path: found[0] for path, found in self._calls.items()}
        earlier, *found = torch.autograd.grad(output, [hidden, *(out for _, out in calls.values())], gradient)
        at = dict(zip(calls, found, strict=True))
        for name, paths in self._paths.items():
            if at.keys() >= set(paths):
                self._add(name, calls[paths[0]][0], torch.cat([at[path].flatten(0, -2) for path in paths], 1))
        self._calls.clear()
        return earlier

    def _add(self, name: str, inputs: Tensor, gradients: Tensor) -> None:
        """A token counts by the root of its true share, or a few would decide all."""
        sizes = [torch.linalg.vector_norm(one.flatten(0, -2).float(), dim=1) for one in (inputs.detach(), gradients)]
        weighted = gradients * (sizes[0] / (sizes[1] + 1e-20)).sqrt()[:, None].to(gradients.dtype)
        size = max(size for size in range(1, BLOCK_ROWS + 1) if gradients.shape[1] % size == 0)
        blocks = weighted.unflatten(1, (-1, size)).transpose(0, 1).contiguous()
        self.moments[name] = (blocks.mT @ blocks).float() + self.moments.get(name, 0)


def _note(
    calls: dict[str, list[tuple[Tensor, Tensor]]], path: str, _: nn.Module, arguments: tuple[Any, ...], output: Tensor
) -> None:
    calls[path].append((arguments[0], output))

"""Make the device `hpu` mean this CPU, and have torch take what a card takes and a CPU refuses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Function = Callable[..., Any]


def _on_cpu(device: Any) -> Any:
    name = device.type if type(device) is torch.device else device
    return "cpu" if type(name) is str and name.partition(":")[0] == "hpu" else device


def _to(move: Function, tensor: Tensor, *args: Any, **options: Any) -> Tensor:
    return move(tensor, *map(_on_cpu, args), **options)


def _indexed(function: Function, tensor: Tensor, dim: int, index: Tensor, *args: Any, **options: Any) -> Tensor:
    """The plugin pads indices with -1, which stands for a spare last row."""
    index = index.long()
    return function(tensor, dim, index.where(index >= 0, index + tensor.shape[dim]), *args, **options)


def _index_copy(copy: Function, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A CPU copies no FP8, so that goes as bytes."""
    kind = torch.uint8 if tensor.dtype == source.dtype == torch.float8_e4m3fn else None
    _indexed(copy, tensor.view(kind) if kind else tensor, dim, index, source.view(kind) if kind else source)
    return tensor


def _embedding(embed: Function, tokens: Tensor, table: Tensor, *args: Any, **options: Any) -> Tensor:
    """Warm-up counts its tokens up, past a small vocabulary. vLLM refuses such tokens in a request."""
    return embed(tokens.long() % len(table), table, *args, **options)


def _one_hot(_: Function, index: Tensor, num_classes: int) -> Tensor:
    """Padding, which is -1, gives a row of zeros."""
    return (index.unsqueeze(-1) == torch.arange(num_classes)).long()


def _product(multiply: Function, first: Tensor, *others: Tensor | None, out: Tensor | None = None) -> Tensor:
    """BF16 is multiplied in float32, which most CPUs do far faster, and `out` may keep that precision."""
    if first.dtype != torch.bfloat16:
        return multiply(first, *others) if out is None else multiply(first, *others, out=out)
    result = multiply(first.float(), *(other if other is None else other.float() for other in others))
    return result.bfloat16() if out is None else out.copy_(result)


ADAPTERS: dict[Function, Function] = {
    Tensor.to: _to,
    Tensor.index_select: _indexed,
    torch.index_select: _indexed,
    Tensor.index_reduce_: _indexed,
    Tensor.index_copy_: _index_copy,
    functional.embedding: _embedding,
    functional.one_hot: _one_hot,
    functional.linear: _product,
    torch.matmul: _product,
    torch.bmm: _product,
}


class _CardIsCpu(TorchFunctionMode):
    def __torch_function__(self, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if "device" in options:
            options["device"] = "cpu" if isinstance(options["device"], int) else _on_cpu(options["device"])
        adapter = ADAPTERS.get(function)
        return adapter(function, *args, **options) if adapter else function(*args, **options)


class _Generator(torch.Generator):
    """For a request with a seed. No function mode sees this constructor."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, _on_cpu(device))  # type: ignore[call-arg]


def take_over() -> None:
    """For the rest of this thread's life."""
    _CardIsCpu().__enter__()
    torch.Generator = _Generator  # type: ignore[misc]
    context: Any = torch.utils._device.DeviceContext
    begin, is_available = context.__init__, torch.distributed.is_backend_available
    context.__init__ = lambda self, device: begin(self, _on_cpu(device))
    # Without Intel's collectives, vLLM takes gloo.
    torch.distributed.is_backend_available = lambda backend: backend != "hccl" and is_available(backend)

"""Every native entry point, with one argument at a time made wrong, raises or computes, and never crashes.

An access out of bounds that happens not to crash is caught when this runs under the address sanitizer.
"""

import itertools

import numpy as np
import pytest
import torch

from kiln.kernels import registry
from kiln.kernels.attention import NO_ROUNDING
from kiln.kernels.fp8 import FP8
from kiln.kernels.launch import raw
from kiln.kernels.linear import Weight, pack

pytestmark = pytest.mark.usefixtures("variant")


def bf16(*shape):
    return torch.randn(shape).bfloat16()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def stack(count, outputs, depth):
    values = torch.randn(count, outputs, depth).to(FP8)
    return pack(Weight(values, torch.ones(count, outputs, 1), 240, torch.ones(count))).arguments


def valid_calls():
    qkv, cache = (bf16(3, 4, 10), bf16(3, 2, 10), bf16(3, 2, 10)), bf16(2, 2, 32, 20)
    batch = (torch.tensor([0, 1, 32]), int32([[0], [1]]), int32([0, 2, 3]), int32([2, 1]))
    choices = (int32([[0, 1], [1, 2], [2, 0]]), torch.ones(3, 2), int32([0, -1, 1]))
    table = (int32([[0, 5], [3, 1]]), torch.tensor([0, 1, 1]))
    latent = (bf16(3, 2, 7), bf16(3, 2, 10), bf16(3, 10), batch[0], *batch[2:], bf16(2, 32, 10), batch[1])
    pooled = (bf16(2, 2, 10), int32([[0], [1]]), int32([[0], [-1], [1]]))
    nibbles = [(torch.ones(3, n, 64, 128, dtype=torch.uint8), bf16(3, n, 4, 128)) for n in (2, 1)]
    calls = {
        "latent_attention": (*latent, *pooled, torch.ones(2), 0.3, 5, *NO_ROUNDING),
        "mxfp4_experts": (bf16(3, 13), bf16(3, 13), *choices[:2], *nibbles[0], *nibbles[1], 10.0, 240.0),
        "stacked_linear": (bf16(4, 37), bf16(4, 13), *stack(2, 37, 13), torch.ones(37)),
        "attention": (bf16(3, 4, 10), *qkv, cache, *batch, torch.ones(4), 0.3, 2.0, 5, *NO_ROUNDING),
        "column_maxabs": (torch.ones(13), bf16(3, 13)),
        "experts": (bf16(3, 13), bf16(3, 13), *choices, *stack(2, 10, 13), *stack(2, 13, 5), 0),
        "gated_activation": (bf16(3, 13), bf16(3, 26), 1),
        "gather_rows": (bf16(3, 13), int32([0, 36, 5]), bf16(2, 13, 32), 37),
        "linear": (bf16(3, 37), bf16(3, 13), *stack(1, 37, 13), torch.ones(37)),
        "rms_norm": (bf16(3, 13), bf16(3, 13), bf16(3, 13), bf16(3, 13), bf16(13), 0.1, 1.0),
        "rotate": (bf16(3, 2, 10), torch.tensor([0, 4, 2]), torch.ones(5, 10)),
        "route": (torch.ones(3, 2), int32([[0, 0]] * 3), bf16(3, 6), torch.ones(6), *table, 2, 1, 2, 1, 1.0),
        "score_tokens": (torch.ones(3, 2), torch.arange(3), bf16(3, 13), torch.arange(6).view(3, 2)),
        "through_fp8": (bf16(3, 13), bf16(3, 13), 0.5, 240.0),
        "to_fp8": (bf16(3, 13).to(FP8), bf16(3, 13), torch.ones(3), 240.0),
        "top_tokens": (torch.arange(6).view(3, 2), bf16(3, 13)),
    }
    return {name: [raw(a) if isinstance(a, torch.Tensor) else a for a in call] for name, call in calls.items()}


def spoiled(argument):
    yield from (None, "text")
    if not isinstance(argument, np.ndarray):
        yield from (-1, 0, 1, 33, 2**31 - 1, 2**70, float("nan"), np.ones(2))
        return
    yield from (argument[None], argument.astype(np.float64), argument[..., ::-1], argument[..., ::2], argument.T)
    for dtype in (np.uint8, np.uint16, np.float32, np.int32, np.int64):
        yield np.ones(argument.shape, dtype)
    for axis, size in enumerate(argument.shape):
        for other in (0, size - 1, size + 1):
            yield np.resize(argument, (*argument.shape[:axis], other, *argument.shape[axis + 1 :]))
    if argument.dtype.kind == "i":
        for value, place in itertools.product((-7, 1000, np.iinfo(argument.dtype).max), range(argument.size)):
            changed = argument.copy()
            changed.flat[place] = value
            yield changed


def test_no_operator_is_left_out():
    exported = {name for name in dir(registry.native()) if not name.startswith("_")}
    assert exported - {"set_threads", "supported_variants", "worker_ids"} == set(valid_calls())


@pytest.mark.parametrize("name", valid_calls())
def test_a_wrong_argument_raises_or_is_harmless(name):
    operator, call = getattr(registry.native(), name), valid_calls()[name]
    operator(*call)()
    for wrong_count in (call[:-1], [*call, 0]):
        with pytest.raises(ValueError, match="arguments"):
            operator(*wrong_count)
    for place, argument in enumerate(call):
        refusals = 0
        for wrong in spoiled(argument):
            try:
                operator(*call[:place], wrong, *call[place + 1 :])()
            except ValueError:
                refusals += 1
        assert refusals >= (7 if isinstance(argument, np.ndarray) else 4), f"argument {place}"


@pytest.mark.parametrize("name", valid_calls())
def test_a_read_only_output_is_refused(name):
    call = valid_calls()[name]
    call[0].flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        getattr(registry.native(), name)(*call)

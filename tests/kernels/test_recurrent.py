"""The chunked scans against their definitions, a token at a time."""

import pytest
import torch

from kiln.kernels.recurrent import causal_conv_, scan_


@pytest.mark.parametrize("has_rate", [False, True], ids=["mamba", "delta rule"])
@pytest.mark.parametrize("tokens", [1, 63, 64, 150])
def test_a_scan_is_its_recurrence(tokens, has_rate):
    torch.manual_seed(tokens)
    q, k = (torch.nn.functional.normalize(torch.randn(tokens, 3, 8), dim=-1) for _ in range(2))
    v, decay, rate, start = (
        torch.randn(tokens, 3, 5),
        -torch.rand(tokens, 3),
        torch.rand(tokens, 3),
        torch.randn(3, 5, 8),
    )
    state, expected = start.clone(), []
    for at in range(tokens):
        state = state * decay[at].exp()[:, None, None]
        update = rate[at, :, None] * (v[at] - (state @ k[at, :, :, None])[..., 0]) if has_rate else v[at]
        state = state + update[..., None] * k[at, :, None]
        expected.append((state @ q[at, :, :, None])[..., 0])
    torch.testing.assert_close(scan_(q, k, v, decay, start, rate if has_rate else None), torch.stack(expected))
    torch.testing.assert_close(start, state)


def test_a_convolution_in_pieces_is_the_whole():
    x, weight, bias = torch.randn(20, 6), torch.randn(6, 1, 4), torch.randn(6)
    earlier = torch.zeros(6, 3)
    pieces = [causal_conv_(piece, earlier, weight, bias) for piece in x.split([1, 2, 17])]
    whole = torch.nn.functional.conv1d(x.T[None], weight, bias, padding=3, groups=6)[0, :, :20].T
    torch.testing.assert_close(torch.cat(pieces), torch.nn.functional.silu(whole))

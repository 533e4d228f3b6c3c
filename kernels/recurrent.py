"""The steps of Mamba 2 and of the gated delta rule, for one request. In torch alone: there is no native code yet."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

CHUNK = 64


def causal_conv_(x: Tensor, earlier: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[T, channels] through each channel's filter and SiLU. `earlier` [channels, taps - 1] is moved on."""
    whole = torch.cat([earlier, x.T.to(earlier.dtype)], 1)
    earlier.copy_(whole[:, len(x) :])
    filtered = conv1d(whole[None].float(), weight.float(), None if bias is None else bias.float(), groups=len(whole))
    return silu(filtered[0].T).to(x.dtype)


def scan_(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, state: Tensor, rate: Tensor | None = None) -> Tensor:
    """For each token: state = exp(decay) * state + u k', and then state q. Returns those, and updates `state`.

    `q` and `k` are [T, heads, K], `v` [T, heads, V], `decay` [T, heads], and `state` [heads, V, K]. In Mamba u is v.
    With a `rate` [T, heads] it is the delta rule's: rate * (v - state k), from the decayed state.
    """
    memory, outputs = state.float(), []
    for start in range(0, len(q), CHUNK):
        queries, keys, values, total = (
            part[start : start + CHUNK].float().transpose(0, 1) for part in (q, k, v, decay)
        )
        total = total.cumsum(1)[..., None]
        later = torch.ones(total.shape[1], total.shape[1], dtype=torch.bool).triu(1)
        fading = (total - total.mT).masked_fill(later, -torch.inf).exp()  # from token j to token i
        if rate is not None:  # each u depends on those before it, which is a triangular system
            rates = rate[start : start + CHUNK].float().T[..., None]
            surprise = rates * (values - total.exp() * (keys @ memory.mT))
            mixing = rates * (keys @ keys.mT) * fading
            values = torch.linalg.solve_triangular(mixing, surprise, upper=False, unitriangular=True)
        outputs.append(((queries @ keys.mT) * fading) @ values + total.exp() * (queries @ memory.mT))
        memory = total[:, -1:].exp() * memory + (values * (total[:, -1:] - total).exp()).mT @ keys
    state.copy_(memory)
    return torch.cat(outputs, 1).transpose(0, 1)

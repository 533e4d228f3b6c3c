"""Round a matrix to FP8 so that later weights make up for the errors of earlier ones.

The aim is the least tr(E' G E H) for the error E: H is the Hessian over the inputs, G that over the outputs. Blocks
of columns follow one another as in GPTQ (Frantar et al., 2022), and slices of rows likewise where G is known. Within a
block, the largest weights go first: FP8's step grows with the value, so small weights can absorb an error finely.
Everything is a product or an elementwise operation on a whole block; nothing loops over single columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.quantization.grid import snap
from kiln.core.quantization.tuning.settings import Budget

# Douglas-Rachford splitting, on a Hessian with a unit diagonal. The results change little round these values.
_PENALTY = 0.7
_RELAXATION = 1.9


@dataclass(frozen=True)
class _Block:
    place: slice
    feedback: Tensor  # [..., size, all before]: turns the errors so far into this block's correction
    hessian: Tensor  # [..., size, size], given that later blocks will make up for what they can


def round_weight(
    weight: Tensor, scale: Tensor, limit: float, inputs: Tensor, outputs: Tensor | None, budget: Budget
) -> Tensor:
    """weight [N, K] and scale [1] or [N, 1] -> the FP8 values as float32, unscaled.

    `inputs` is H, [K, K]. `outputs` holds the diagonal blocks of G, [heads, size, size], or is None for G = I.
    """
    columns = _ColumnRounder(inputs, weight.square().mean(0), limit, budget)
    if outputs is None:
        return columns.round(weight / scale)

    heads, size, _ = outputs.shape
    order, blocks = _eliminate(outputs, weight.square().mean(1).view(heads, size), -(-size // budget.row_slices))
    rows = (order + size * torch.arange(heads, device=order.device)[:, None]).flatten()
    wanted = weight[rows].view(heads, size, -1)
    scales = scale.expand(len(weight), 1)[rows].view(heads, size, 1)
    rounded, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for block in blocks:
        here = block.place
        corrected = wanted[:, here] + block.feedback @ errors[:, : here.start]
        rounded[:, here] = columns.round((corrected / scales[:, here]).flatten(0, 1)).view(corrected.shape)
        errors[:, here] = wanted[:, here] - rounded[:, here] * scales[:, here]
    return rounded.flatten(0, 1)[rows.argsort()]


class _ColumnRounder:
    def __init__(self, hessian: Tensor, energy: Tensor, limit: float, budget: Budget) -> None:
        self._limit, self._stages = limit, budget.stages
        self._order, self._blocks = _eliminate(hessian, energy, budget.block)
        self._restore = self._order.argsort()
        self._relaxers = [_relaxer(block.hessian) for block in self._blocks]

    def round(self, weight: Tensor) -> Tensor:
        wanted = weight.T[self._order].contiguous()  # [K, N], so that a block of columns is contiguous
        rounded, errors = torch.empty_like(wanted), torch.empty_like(wanted)
        for block, (cost, relax) in zip(self._blocks, self._relaxers, strict=True):
            here = block.place
            corrected = wanted[here] + block.feedback @ errors[: here.start]
            rounded[here] = self._round_block(corrected, cost, relax)
            errors[here] = wanted[here] - rounded[here]
        return rounded[self._restore].T

    def _round_block(self, wanted: Tensor, cost: Tensor, relax: Tensor) -> Tensor:
        """Round in stages. Each fixes more of the weights, and moves the free ones towards their best values."""
        size = wanted.abs() * cost
        turn = size.div_(size.mean(0) + 1e-30).mul_(-0.5).exp_().mul_(self._stages)  # 0 for the largest
        rounded, shift = snap(wanted, self._limit), torch.zeros_like(wanted)
        for stage in range(1, self._stages):
            free = (turn - stage).sign_().clamp_min_(0)  # as a factor: on a CPU, `where` is several times slower
            errors = torch.lerp(rounded - wanted, shift, free)
            shift += _RELAXATION * (relax @ (2 * errors - shift) - errors)
            rounded = snap(torch.lerp(rounded, wanted + shift, free), self._limit)
        return rounded


def _eliminate(hessian: Tensor, energy: Tensor, size: int) -> tuple[Tensor, list[_Block]]:
    """The order of rounding, costliest first, and the block LDL' factors of [..., n, n] in that order."""
    device, hessian, energy = hessian.device, _on_solver(hessian), _on_solver(energy)
    backwards = (hessian.diagonal(0, -2, -1) * energy).argsort(stable=True)
    hessian = hessian.gather(-2, backwards[..., :, None].expand_as(hessian))
    hessian = hessian.gather(-1, backwards[..., None, :].expand_as(hessian))
    root = torch.linalg.cholesky(hessian).flip(-2, -1)  # upper triangular, and root @ root' is the Hessian
    blocks = []
    for start in range(0, root.shape[-1], size):
        here = slice(start, start + size)
        corner = root[..., here, here]
        feedback = torch.linalg.solve_triangular(corner, root[..., :start, here], upper=True, left=False).mT
        blocks.append(_Block(here, feedback.to(device), (corner @ corner.mT).to(device)))
    return backwards.flip(-1).to(device), blocks


def _relaxer(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's cost per unit of error, and the proximal step of the quadratic scaling."""
    device, hessian = hessian.device, _on_solver(hessian)
    cost = hessian.diagonal().sqrt()[:, None]
    penalised = hessian / cost / cost.T + _PENALTY * torch.eye(len(cost), device=cost.device)
    relax = _PENALTY * torch.cholesky_inverse(torch.linalg.cholesky(penalised)) / cost * cost.T
    return cost.to(device), relax.to(device)


def _on_solver(matrix: Tensor) -> Tensor:
    """Move a matrix to where it is factorised: the host, since only CUDA's solvers can be relied on."""
    return matrix if matrix.is_cuda else matrix.cpu()

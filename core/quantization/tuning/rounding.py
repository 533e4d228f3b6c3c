"""Round matrices so that later weights make up for the errors of earlier ones.

The aim is the least tr(E' G E H) for the error E: H is the Hessian over the inputs, G that over the outputs. Blocks
of columns follow one another as in GPTQ (Frantar et al., 2022), and slices of rows likewise where G is known. Within a
block, the weights with the coarsest steps go first, so that the others can absorb their errors finely.
Everything is a product or an elementwise operation on a whole block; nothing loops over single columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.calibration.threads import map_in_threads
from kiln.core.quantization.formats.format import WeightFormat
from kiln.core.quantization.tuning.settings import Budget
from kiln.kernels.int4 import scaled

# Douglas-Rachford splitting, on a Hessian with a unit diagonal. The results change little round these values.
_PENALTY = 0.7
_RELAXATION = 1.9
SLAB_ROWS = 1024  # that a CPU rounds at a time: a block of them stays in its cache
PANEL_BLOCKS = 8  # get the earlier errors in one product, which is then tall enough to run at full speed
CHUNK = 512  # rows or columns of a Hessian that are reordered at a time


@dataclass(frozen=True)
class _Factors:
    """The block LDL' factors of Hessians [batch, n, n]. Rounding goes from the last place to the first."""

    order: Tensor  # [batch, n]: what stands at each place, the costliest last
    blocks: list[slice]  # in the order of rounding
    feedback: Tensor  # a block's rows, right of it, turn the errors so far into its correction
    hessians: list[Tensor]  # of each block, given that later ones will make up for what they can


def round_weight(
    weight: Tensor, scale: Tensor, grid: WeightFormat, inputs: Tensor, outputs: Tensor | None, budget: Budget
) -> Tensor:
    """weight [batch, N, K] and scale [batch, 1 or N, groups] -> the grid's values as float32, unscaled.

    `inputs` is H, [batch, K, K]. Both it and `weight` are overwritten: either can take gigabytes. `outputs` holds the
    diagonal blocks of G, [heads, size, size], which the batch shares, or is None for G = I.
    """
    scale = scale.expand(-1, weight.shape[1], -1)
    by_column = torch.stack([rows.square().sum(1) for rows in weight.split(CHUNK, 1)]).sum(0)
    columns = _ColumnRounder(inputs, by_column, grid, budget)
    if outputs is None:
        return columns.round(weight, scale)

    heads, size, _ = outputs.shape
    energy = torch.linalg.vector_norm(weight, dim=2).square().sum(0).view(heads, size)
    factors = _eliminate(outputs.clone(), energy, -(-size // budget.row_slices))
    rows = (factors.order + size * torch.arange(heads, device=weight.device)[:, None]).flatten()
    values, scales = (whole[:, rows].unflatten(1, (heads, size)) for whole in (weight, scale))
    errors = weight.view(values.shape)
    for here in factors.blocks:
        corrected = values[:, :, here] + factors.feedback[:, here, here.stop :] @ errors[:, :, here.stop :]
        rounded = columns.round(corrected.flatten(1, 2), scales[:, :, here].flatten(1, 2)).view(corrected.shape)
        errors[:, :, here] = values[:, :, here] - scaled(rounded, scales[:, :, here])
        values[:, :, here] = rounded
    return values.flatten(1, 2)[:, rows.argsort()]


class _ColumnRounder:
    def __init__(self, hessian: Tensor, energy: Tensor, grid: WeightFormat, budget: Budget) -> None:
        self._grid, self._stages = grid, budget.stages
        self._factors = _eliminate(hessian, energy, budget.block)
        self._relaxers = [*map(_relaxer, self._factors.hessians)]

    def round(self, weight: Tensor, scale: Tensor) -> Tensor:
        """In place. Rows are independent, so slabs of them go side by side."""
        height = SLAB_ROWS if weight.is_cpu else weight.shape[1]
        slabs = [*zip(weight.split(height, 1), scale.split(height, 1), strict=True)]
        for _ in map_in_threads(lambda at: self._round_slab(*slabs[at]), len(slabs), weight.device):
            pass
        return weight

    def _round_slab(self, slab: Tensor, scale: Tensor) -> None:
        order, blocks, feedback = self._factors.order, self._factors.blocks, self._factors.feedback
        groups, steps = order // (slab.shape[2] // scale.shape[2]), scale.mT.contiguous()
        if by_row := scale.shape[2] == 1:
            slab.div_(scale)
        # [batch, K, rows], so that a block of columns is contiguous
        wanted = torch.stack([rows.T.contiguous()[places] for rows, places in zip(slab, order, strict=True)])
        errors, matrices = torch.empty_like(wanted), torch.arange(len(slab), device=slab.device)[:, None]
        for number, (here, (cost, relax)) in enumerate(zip(blocks, self._relaxers, strict=True)):
            if number % PANEL_BLOCKS == 0:
                start, stop = blocks[number : number + PANEL_BLOCKS][-1].start, here.stop
                corrected = torch.baddbmm(wanted[:, start:stop], feedback[:, start:stop, stop:], errors[:, stop:])
            own, since = corrected[:, here.start - start : here.stop - start], slice(here.stop, stop)
            step = None if by_row else steps[matrices, groups[:, here]]
            own = torch.baddbmm(own, feedback[:, here, since], errors[:, since])
            rounded = self._round_block(own, step, cost, relax)
            torch.sub(wanted[:, here], rounded, out=errors[:, here])
            wanted[:, here] = rounded if step is None else rounded.div_(step).round_()
        for rows, values, places in zip(slab, wanted, order.argsort(), strict=True):
            rows.copy_(values[places].T)

    def _round_block(self, wanted: Tensor, step: Tensor | None, cost: Tensor, relax: Tensor) -> Tensor:
        """Round in stages. Each fixes more of the weights, and moves the free ones towards their best values."""

        def snap(values: Tensor) -> Tensor:
            return self._grid.snap(values) if step is None else self._grid.snap(values / step).mul_(step)

        rounded, shift = snap(wanted), torch.zeros_like(wanted)
        turn = self._grid.turns(wanted, rounded, step, cost).mul_(self._stages)
        for stage in range(1, self._stages):
            free = (turn - stage).sign_().clamp_min_(0)  # as a factor: on a CPU, `where` is several times slower
            errors = (rounded - wanted).lerp_(shift, free)
            reflected = torch.lerp(shift, errors, 2.0)
            shift.sub_(errors, alpha=_RELAXATION).baddbmm_(relax, reflected, alpha=_RELAXATION)
            rounded = snap(rounded.lerp_(wanted + shift, free))
        return rounded


def _eliminate(hessian: Tensor, energy: Tensor, size: int) -> _Factors:
    """Factorise in the Hessians' own memory."""
    device, hessian, energy = hessian.device, _on_solver(hessian), _on_solver(energy)
    order = (hessian.diagonal(0, -2, -1) * energy).argsort(stable=True)
    for matrix, places in zip(hessian, order, strict=True):
        for rows in matrix.split(CHUNK):
            rows.copy_(rows.gather(1, places.expand_as(rows)))
        for columns in matrix.split(CHUNK, 1):
            columns.copy_(columns[places])
    lower = hessian.mT  # LAPACK's own order, so that it needs no copy
    torch.linalg.cholesky(lower, out=lower)  # and hessian' @ hessian is what it was
    blocks, corners = [slice(max(stop - size, 0), stop) for stop in range(hessian.shape[-1], 0, -size)], []
    for here in blocks:
        corner, right = hessian[:, here, here], hessian[:, here, here.stop :]
        right.copy_(torch.linalg.solve_triangular(corner, right, upper=True))
        corners.append((corner.mT @ corner).to(device))
    return _Factors(order.to(device), blocks, hessian.to(device), corners)


def _relaxer(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's cost per unit of error, and the proximal step of the quadratic scaling."""
    device, hessian = hessian.device, _on_solver(hessian)
    cost = hessian.diagonal(0, -2, -1).sqrt()[..., None]
    penalised = hessian / cost / cost.mT + _PENALTY * torch.eye(hessian.shape[-1], device=cost.device)
    relax = _PENALTY * torch.cholesky_inverse(torch.linalg.cholesky(penalised)) / cost * cost.mT
    return cost.to(device), relax.to(device)


def _on_solver(matrix: Tensor) -> Tensor:
    """Move a matrix to where it is factorised: the host, since only CUDA's solvers can be relied on."""
    return matrix if matrix.is_cuda else matrix.cpu()

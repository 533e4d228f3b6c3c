"""Find every weight that preparing changed, by comparing the written files with the source."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.bundle.conversion import ConversionReport, Difference
from kiln.core.bundle.deepseek_v4.sidecars import ROWS_AT_ONCE, dequantized_rows, sidecar_matrix
from kiln.core.checkpoint.deepseek.catalog import Catalog
from kiln.core.checkpoint.deepseek.prepared import Prepared, RankFile, StoredTensors
from kiln.core.checkpoint.deepseek.shares import SourceShare
from kiln.core.progress import Progress
from kiln.kernels.mxfp4 import BLOCK, GROUP

# With its row's largest weight just below 240, a group this many octaves further down still has normal FP8 values.
EXACT_OCTAVES = 10


def report_changes(bundle: Path, prepared: Prepared, catalog: Catalog, progress: Progress) -> None:
    report, rule, inexact = ConversionReport(bundle), prepared.manifest["kiln"]["dense_rule"], 0
    for stage in range(prepared.pp):
        ranks = [prepared.rank(stage, rank) for rank in range(prepared.tp)]
        sidecars = [
            {name: file for file in prepared.sidecars(stage, rank) for name in file.info} for rank in range(prepared.tp)
        ]
        names = sorted(filter(catalog.is_block_fp8, ranks[0].specs))
        names = names if rule == "halved blocks" else [name for name in names if name in sidecars[0]]
        for group, matrices in groupby(names, key=lambda name: ".".join(name.split(".")[:2])):
            progress(stage, prepared.pp, f"stages compared with the source ({group})")
            report.add(group, {name: _compare(name, catalog, ranks, sidecars) for name in matrices})
        inexact += sum(_inexact_groups(rank, name) for rank in ranks for name in rank.specs if name.endswith("_s16"))
    report.write(rule, expert_groups_beyond_fp8=inexact)


def _compare(
    name: str, catalog: Catalog, ranks: list[RankFile], sidecars: list[dict[str, StoredTensors]]
) -> Difference:
    difference, spec = Difference(catalog.info[name].shape[1]), ranks[0].specs[name]
    for rank, file in enumerate(ranks if spec.tp_axis is not None else ranks[:1]):
        source = SourceShare(catalog, file.specs, catalog.config.weight_block_size, len(ranks), rank)
        written = _sidecar_rows(sidecars[rank][name], name) if name in sidecars[rank] else dequantized_rows(file, name)
        row, column = (rank * size if axis == spec.tp_axis else 0 for axis, size in enumerate(spec.shape))
        for piece, (before, after) in enumerate(zip(dequantized_rows(source, name), written, strict=True)):
            difference.add(before, after, row + piece * ROWS_AT_ONCE, column)
    return difference


def _sidecar_rows(file: StoredTensors, name: str) -> Iterable[Tensor]:
    codes, scales = sidecar_matrix(file, name)
    return (
        rows.float() * by_row
        for rows, by_row in zip(codes.split(ROWS_AT_ONCE), scales.split(ROWS_AT_ONCE), strict=True)
    )


def _inexact_groups(rank: RankFile, name: str) -> int:
    """Count the MXFP4 groups that would lose weights in FP8 with one scale for their row. Kiln stores them as is."""
    shape = rank.specs[name].original_shape
    assert shape, "the plan gives packed experts their shape"
    count = 0
    for expert in range(shape[0]):
        scales = (
            rank.rows(name, expert, expert + 1)[0].view(torch.int16).unflatten(1, (-1, BLOCK))[:, : shape[2] // GROUP]
        )
        if (far_below := scales < scales.amax(1, keepdim=True) - (EXACT_OCTAVES << 7)).any():
            codes = rank.rows(name.replace("_s16", "_q16"), expert, expert + 1)[0].view(torch.uint8)
            nonzero = (codes.unflatten(1, (-1, GROUP // 2, BLOCK)) & 0x77).amax(2) > 0
            count += int((far_below & nonzero[:, : scales.shape[1]]).sum())
    return count

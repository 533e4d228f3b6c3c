"""Write a V4 or V4.1 bundle: the rank files, all that the fork wants beside them, and the report."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

import torch

from kiln.core.bundle.companions import copy_companions
from kiln.core.bundle.conversion import REPORT_FILE
from kiln.core.bundle.deepseek_v4.changes import report_changes
from kiln.core.bundle.deepseek_v4.engram_files import engram_entries, write_engram_files
from kiln.core.bundle.deepseek_v4.gaudi_range import HalvedSource
from kiln.core.bundle.deepseek_v4.sidecars import PROJECTIONS, sidecar_matrices, write_sidecars
from kiln.core.bundle.manifest import MANIFEST, Manifest
from kiln.core.bundle.model_card import write_card
from kiln.core.checkpoint.deepseek.plan import LAYOUT_VERSION, Specs, plan_stages, rank_name
from kiln.core.checkpoint.deepseek.prepared import (
    FORMAT_VERSION,
    PLAN_FILE,
    PREPARED,
    Prepared,
    RankFile,
    fork_fingerprint,
    rank_metadata,
)
from kiln.core.checkpoint.deepseek.shares import SourceShare
from kiln.core.checkpoint.streamed_file import entry_bytes, write_streamed
from kiln.core.disk.files import file_sha256, fingerprint, write_json
from kiln.core.disk.ledger import Ledger
from kiln.core.models.deepseek_v4 import V4Checkpoint
from kiln.core.progress import Progress
from kiln.kernels.mxfp4 import BLOCK, GROUP


def write_rank_files(
    folder: Path, place: Path | None, checkpoint: V4Checkpoint, manifest: Manifest, progress: Progress
) -> Manifest:
    """Write the bundle. After a kill, the same call goes on from within the file that it was writing."""
    stages = plan_stages(checkpoint.catalog, manifest.launch.tp, manifest.launch.pp)
    ledger = Ledger(folder, manifest.build_key)
    for into in (folder, folder / PREPARED):
        copy_companions(checkpoint.folder, ("config.json", *checkpoint.companions), into)
    _write_prepared(ledger, place, checkpoint, stages, manifest, progress)
    prepared = Prepared(folder / PREPARED, hash_files=False)
    progress(0, 0, "writing sidecars")
    write_sidecars(prepared, ledger)
    report_changes(folder, prepared, checkpoint.catalog, progress)
    _write_card(folder, manifest, prepared)
    files = ledger.digests()
    ledger.close()
    launch = manifest.launch.model_copy(update={"rank_files": False})  # that names the other families' `ranks/`
    return manifest.model_copy(update={"loaded_by": ("kiln",), "launch": launch, "files": files})


def _write_prepared(
    ledger: Ledger,
    address: Path | None,
    checkpoint: V4Checkpoint,
    stages: list[Specs],
    manifest: Manifest,
    progress: Progress,
) -> None:
    folder, catalog, tp = ledger.folder / PREPARED, checkpoint.catalog, manifest.launch.tp
    plan = _describe_plan(folder, checkpoint, stages, manifest)
    write_json(folder / PLAN_FILE, plan)
    published = {key: value for key, value in plan.items() if key != "ranks"} | {
        "plan_fingerprint": fork_fingerprint(plan)
    }
    entries = [{name: (spec.dtype, spec.shape) for name, spec in specs.items()} for specs in stages]
    sizes = [entry_bytes(*entry) for file in (*entries * tp, engram_entries(catalog)) for entry in file.values()]
    advance = _counter(progress, sum(sizes))

    source = HalvedSource(catalog) if plan["kiln"]["dense_rule"] == "halved blocks" else catalog
    records: dict[str, dict[str, Any]] = {}
    normal: dict[str, list[bool]] = {}
    for stage, rank in product(range(len(stages)), range(tp)):
        share = SourceShare(source, stages[stage], catalog.config.weight_block_size, tp, rank)
        path = folder / f"{rank_name(stage, rank)}.safetensors"
        metadata = rank_metadata(published, stage, rank)
        digest = write_streamed(ledger, path, entries[stage], metadata, share.pieces, advance)
        records[path.stem] = {
            "file": path.name,
            "sha256": digest,
            "bytes": path.stat().st_size,
            "tensors": len(share.specs),
        }
        for prefix, is_normal in _normal_scales(RankFile(path, share.specs)).items():
            normal.setdefault(prefix, []).append(is_normal)
    engram = write_engram_files(ledger, address, catalog, tp, plan["model_revision"], advance)
    write_json(folder / MANIFEST, published | {"rank_files": records, "normal_scales": normal} | engram)


def _describe_plan(folder: Path, checkpoint: V4Checkpoint, stages: list[Specs], manifest: Manifest) -> dict[str, Any]:
    config, source, launch = checkpoint.architecture.config, manifest.source, manifest.launch
    quantization = {
        "checkpoint": checkpoint.architecture.raw_config.get("quantization_config"),
        "prepared_layout_version": LAYOUT_VERSION,
        "q16_row_block": BLOCK,
        "q16_k_block": BLOCK,
        "scale_group": GROUP,
        "s16_encoding": "raw_e8m0_bits_shift_left_7",
        "dense_scale_encoding": "raw_u8",
        "expert_tp": "intermediate",
        "w13_order": ["gate", "up"],
    }
    # The fork dequantizes V4.1's dense matrices on the host, so it takes their bytes as published.
    rule = (
        "unchanged" if manifest.target != "gaudi2" else "sidecars with row scales" if config.is_v41 else "halved blocks"
    )
    held = [sidecar for sidecar in PROJECTIONS if any(sidecar_matrices(sidecar, specs) for specs in stages)]
    described = [{name: spec.as_json() for name, spec in sorted(specs.items())} for specs in stages]
    return {
        "format_version": FORMAT_VERSION,
        "prepared_layout_version": LAYOUT_VERSION,
        "kiln": {
            "target": manifest.target,
            "dense_rule": rule,
            "sidecars": held if rule.startswith("sidecars") else [],
        },
        "model_revision": source.revision or fingerprint(source.files),
        "tensor_parallel_size": launch.tp,
        "pipeline_parallel_size": launch.pp,
        "pp_layer_ranges": [[layers.start, layers.stop] for layers in config.stage_layers(launch.pp)],
        "source_tensor_count": len(checkpoint.tensors.info),
        "source_shard_count": len(checkpoint.tensors.files),
        "source_file_sha256": source.files,
        "metadata_sha256": {name: file_sha256(folder / name) for name in ("config.json", *checkpoint.companions)},
        "encoding_sha256": {},  # the publisher's prompt encoder is code, which Kiln does not fetch
        "upstream_lock_sha256": None,  # of the fork's build, which Kiln does not know
        "engram_sharding": "complete_hash_heads",
        "quantization": quantization,
        "quantization_fingerprint": fork_fingerprint(quantization),
        "ranks": {rank_name(stage, rank): described[stage] for stage in range(launch.pp) for rank in range(launch.tp)},
    }


def _normal_scales(rank: RankFile) -> dict[str, bool]:
    """By layer: whether half of every scale is still a normal BF16, which the fork's faster decoder needs."""
    prefixes = sorted(name.removesuffix(".w2_s16") for name in rank.specs if name.endswith(".w2_s16"))
    return {
        prefix: all(
            int(rank.tensor(f"{prefix}.{part}_s16").view(torch.int16).min()) >> 7 >= 2 for part in ("w13", "w2")
        )
        for prefix in prefixes
    }


def _counter(progress: Progress, total: int) -> Callable[[int], None]:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done >> 20, total >> 20, "MiB")

    return advance


def _write_card(bundle: Path, manifest: Manifest, prepared: Prepared) -> None:
    facts = {
        "Ranks": f"tensor parallel {prepared.tp}, pipeline parallel {prepared.pp}, in `{PREPARED}/`",
        "Dense FP8 weights": f"{prepared.manifest['kiln']['dense_rule']}; `{REPORT_FILE}` says what changed",
        "Calibration": "none: activation scales are dynamic",
    }
    advice = (
        "Stock vLLM and transformers do not load this folder. Check it with `kiln verify FOLDER`. Serve it with\n"
        "`kiln serve FOLDER`; `--dry-run` prints the command."
    )
    write_card(bundle, manifest, "tags: [fp8, mxfp4, gaudi]", "rank files", facts, advice)

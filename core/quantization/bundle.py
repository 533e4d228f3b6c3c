"""Assemble a bundle: the FP8 checkpoint, the QUANT_CONFIG files, a model card, and last the manifest."""

from pathlib import Path

from kiln.core.allocator import reuse_freed_memory
from kiln.core.calibration.inc.nodes import Nodes
from kiln.core.calibration.inc.tree import dump_stats_path, quant_config_path
from kiln.core.checkpoint.architecture import Architecture
from kiln.core.checkpoint.checkpoint import Checkpoint
from kiln.core.checkpoint.deepseek.checkpoint import V4Checkpoint
from kiln.core.checkpoint.ledger import Ledger
from kiln.core.checkpoint.manifest import NO_DATA, Manifest, check_replaceable, damaged_files, is_bundle, read_manifest
from kiln.core.checkpoint.rank_files import write_rank_files
from kiln.core.checkpoint.rank_shares import Layout
from kiln.core.checkpoint.source import read_json_object
from kiln.core.files import atomic_folder
from kiln.core.numerics.devices import DEVICES
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.address import Address, named_place
from kiln.core.quantization.conversion import REPORT_FILE
from kiln.core.quantization.deepseek.bundle import write_rank_bundle
from kiln.core.quantization.deepseek.engram_files import tables_lie_at
from kiln.core.quantization.inc_files import write_inc_files
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.weights import Overrides, write_checkpoint

UNSTACKED_EXPERTS = (
    "Granite's FP8 experts are named for Gaudi's vLLM 0.26, and stock vLLM 0.35 skips them without a word. "
    "Serve this bundle with vllm-gaudi or `kiln serve`. In transformers, load it inside "
    "`with kiln.core.quantization.transformers_support.granite_experts():`."
)


def holds_build(folder: Path, build_key: str, address: Address = ...) -> bool:
    """Whether `folder` already is this very bundle, with every file whole, and written for `address`."""
    if not is_bundle(folder):
        return False
    manifest = read_manifest(folder)
    if manifest.build_key != build_key or damaged_files(folder, manifest):
        return False
    place, device = named_place(folder, address), DEVICES[manifest.target]
    if not (config := quant_config_path(folder / "inc", device)).is_file():
        return tables_lie_at(folder, place)
    return read_json_object(config)["dump_stats_path"] == dump_stats_path((place or Path()) / "inc", device)


def write_bundle(
    folder: Path,
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    ranks: list[Nodes],
    manifest: Manifest,
    progress: Progress = no_progress,
    overrides: Overrides | None = None,
    address: Address = ...,
) -> None:
    """`manifest` comes without its file hashes. An earlier bundle in `folder` stays until the new one is whole.

    `ranks` is empty if nothing was measured, and the bundle then has no files for INC.
    `address` is the one absolute path that its files may name: where it will lie in the end.
    """
    if isinstance(checkpoint, V4Checkpoint):
        write_rank_bundle(folder, checkpoint, manifest, progress, address)
        return
    place = named_place(folder, address)
    check_replaceable(folder)
    reuse_freed_memory()
    with atomic_folder(folder, resumable=True) as scratch:
        ledger, launch = Ledger(scratch, manifest.build_key), manifest.launch
        write_checkpoint(checkpoint, scheme, scales, overrides or {}, ledger, progress)
        if launch.rank_files:
            layout = Layout(launch.tp, launch.pp, launch.expert_parallel)
            write_rank_files(checkpoint.architecture, layout, ledger, progress)
        provenance = {
            "model": manifest.source.model,
            "revision": manifest.source.revision,
            **manifest.data.model_dump(),
        }
        if ranks:
            write_inc_files(
                scratch / "inc",
                place / "inc" if place else None,
                checkpoint.architecture,
                scheme,
                [ranks],
                launch.expert_parallel,
                manifest.data.samples,
                provenance,
            )
        (scratch / "README.md").write_text(_model_card(manifest, scheme, checkpoint.architecture), encoding="utf-8")
        manifest.model_copy(update={"files": ledger.digests()}).write(scratch)
        ledger.close()
        check_replaceable(folder)


def _model_card(manifest: Manifest, scheme: Scheme, architecture: Architecture) -> str:
    source, data, device = manifest.source, manifest.data, scheme.device
    name = source.model if source.revision else Path(source.model or "").name
    measured = f"{data.samples} samples, on {data.measured_on}" if data.samples else "recordings from cards"
    measured = "nothing: all activation scales are dynamic" if data == NO_DATA else measured
    gaudi2_note = "\nOn Gaudi 2, vLLM needs `VLLM_SCALE_ADJUSTMENT=false` for these weights; `kiln serve` sets it.\n"
    scales = f"the source's, by block (see `{REPORT_FILE}`)" if scheme.keeps_source else f"`{scheme.scale_method}`"
    caveat = f"\n{UNSTACKED_EXPERTS}\n" if scheme.unstacks_experts(architecture) else ""
    return f"""---
library_name: transformers
tags: [fp8, compressed-tensors, gaudi]
---
# {name} in FP8 for {device.label}

| | |
|---|---|
| Source | `{name}`{f" at `{source.revision}`" if source.revision else ""} |
| Preset | `{manifest.recipe["quantization"]["preset"]}` |
| Scales | {scales}; no value exceeds {device.fp8_max:g} |
| KV cache | {scheme.kv_cache} |
| Measured from | {measured} |

Check it with `kiln verify FOLDER`. Serve it with `kiln serve FOLDER`; `--dry-run` prints the vLLM command.
{gaudi2_note if scheme.target == "gaudi2" else ""}{caveat}
`manifest.json` says on which backend the bundle was benchmarked, if on any. The source model's licence applies.
"""

"""Assemble a bundle: the FP8 checkpoint, the QUANT_CONFIG files, a model card, and last the manifest."""

from pathlib import Path

from kiln.core.bundle.address import Address, named_place
from kiln.core.bundle.compressed.inc_files import write_inc_files
from kiln.core.bundle.compressed.loader_guards import UNSTACKED_EXPERTS as UNSTACKED_EXPERTS
from kiln.core.bundle.compressed.loader_guards import stock_vllm_obstacles
from kiln.core.bundle.compressed.rank_files import write_rank_files
from kiln.core.bundle.compressed.weights import Overrides, write_checkpoint
from kiln.core.bundle.conversion import REPORT_FILE
from kiln.core.bundle.deepseek_v4.bundle import write_rank_bundle
from kiln.core.bundle.deepseek_v4.engram_files import tables_lie_at
from kiln.core.bundle.manifest import NO_DATA, Manifest, check_replaceable, damaged_files, is_bundle, read_manifest
from kiln.core.bundle.model_card import keep_edited_card, public_name, shown, write_card
from kiln.core.checkpoint.ledger import Ledger
from kiln.core.checkpoint.source import read_json_object
from kiln.core.disk.files import atomic_folder
from kiln.core.host.allocator import reuse_freed_memory
from kiln.core.inc.nodes import Nodes
from kiln.core.inc.tree import dump_stats_path, quant_config_path
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.deepseek_v4 import V4Checkpoint
from kiln.core.models.rank_shares import Layout
from kiln.core.numerics.devices import DEVICES
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme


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
            "model": public_name(manifest),
            "revision": manifest.source.revision,
            "expert_parallel": launch.expert_parallel,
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
        obstacles = stock_vllm_obstacles(scheme, checkpoint.architecture)
        _write_card(scratch, manifest, scheme, obstacles)
        loaded_by = ("vllm-gaudi", "kiln") if obstacles else manifest.loaded_by
        manifest.model_copy(update={"files": ledger.digests(), "loaded_by": loaded_by}).write(scratch)
        ledger.close()
        check_replaceable(folder)
        keep_edited_card(folder, scratch)


def _write_card(bundle: Path, manifest: Manifest, scheme: Scheme, obstacles: list[str]) -> None:
    data = manifest.data
    measured = f"{data.samples} samples, on {shown(data.measured_on)}" if data.samples else "recordings from cards"
    scales = f"the source's, by block (see `{REPORT_FILE}`)" if scheme.keeps_source else f"`{scheme.scale_method}`"
    facts = {
        "Preset": shown(manifest.recipe["quantization"]["preset"]),
        "Scales": f"{scales}; no value exceeds {scheme.device.fp8_max:g}",
        "KV cache": scheme.kv_cache,
        "Measured from": "nothing: all activation scales are dynamic" if data == NO_DATA else measured,
    }
    advice = ["Check it with `kiln verify FOLDER`. Serve it with `kiln serve FOLDER`; `--dry-run` prints the command."]
    if scheme.target == "gaudi2":
        advice.append("On Gaudi 2, vLLM needs `VLLM_SCALE_ADJUSTMENT=false` for these weights; `kiln serve` sets it.")
    header = "library_name: transformers\ntags: [fp8, compressed-tensors, gaudi]"
    write_card(bundle, manifest, header, "FP8", facts, "\n\n".join(advice + obstacles))

"""Serve the original checkpoint, which Intel Neural Compressor (INC) quantizes at every start as QUANT_CONFIG says."""

from dataclasses import replace
from pathlib import Path

from kiln.core.bundle.manifest import describe_problems, is_bundle, read_manifest
from kiln.core.disk.files import file_sha256
from kiln.core.disk.text import read_text
from kiln.core.errors import InputError, KilnError
from kiln.core.inc.file_names import FileName, describe_ranks
from kiln.core.inc.nodes import Nodes, local_experts
from kiln.core.inc.quant_config import quantizing_config
from kiln.core.inc.recordings import recorded_device
from kiln.core.inc.tree import stated_expert_layout
from kiln.core.inc.unify import expert_layout
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.serving.deployment import Deployment, IncSettings
from kiln.serving.flags import count_cards
from kiln.serving.gaudi.inc_copies import files_at, read_copies, write_copies

MAX_BYTES = 1 << 20
_CACHE_NODE = ("model.layers.0.self_attn.attn.impl.k_cache", "VLLMKVCache")


def through_inc(
    deployment: Deployment, original: Path, quant_config: Path, cache: Path, expert_parallel: bool | None
) -> Deployment:
    """The deployment that serves `original` through INC. `expert_parallel` is what the user asked for, or None."""
    config, settings = quantizing_config(read_text(quant_config, MAX_BYTES), str(quant_config))
    method = SCALE_METHODS[config.scale_method]
    prefix = _locate(Path(config.dump_stats_path or "stats"), quant_config, deployment)
    present = [name for name in files_at(prefix) if name.method in ("", config.scale_method.upper())]
    if is_measured := not (method.dynamic or method.fixed):
        _check_measured(present, prefix, deployment)
    names = [name for name in present if name.world_size == deployment.tp]
    if bundle := _bundle_above(prefix.parent.parent):
        _check_hashes(bundle, prefix.parent, names)
    copies = read_copies(prefix.parent, names)
    if is_measured and deployment.tp > 1 and local_experts(copies.ranks[0]):
        deployment = replace(deployment, expert_parallel=_follow_layout(prefix.parent, copies.ranks, expert_parallel))
    inc = IncSettings(write_copies(copies, settings, cache), method.per_row and not method.dynamic, copies.digest)
    quantizes_cache = config.modules.selects(*_CACHE_NODE) and not method.dynamic
    return replace(
        deployment,
        folder=original,
        prepared=False,
        rank_files=False,
        quantized_by=None,
        kv_cache="fp8" if quantizes_cache else "bf16",
        inc=inc,
    )


def _bundle_above(inc: Path) -> Path | None:
    return inc.parent if inc.name == "inc" and is_bundle(inc.parent) else None


def _locate(stated: Path, quant_config: Path, deployment: Deployment) -> Path:
    """Where the measurements are. A bundle's config means those that came with it, wherever it was written."""
    if stated.parent.parent.name != "inc":
        return stated
    if bundle := _bundle_above(quant_config.absolute().parent):
        return bundle.joinpath(*stated.parts[-3:])
    return deployment.folder / stated if deployment.prepared else stated


def _check_measured(present: list[FileName], prefix: Path, deployment: Deployment) -> None:
    """Refuse missing measurements, which INC would notice only after the weights have loaded."""
    if deployment.pp * deployment.dp * count_cards(deployment.extra_flags) > 1:
        raise InputError("Measurement files follow --tp alone. For any other parallel size, serve a bundle's weights.")
    size, measured = deployment.tp, {(name.world_size, name.rank) for name in present if not name.method}
    if not (missing := [rank for rank in range(size) if (size, rank) not in measured]):
        return
    if not measured:
        raise InputError(f"There are no measurements at {prefix}. Correct dump_stats_path, or run `kiln calibrate`.")
    whole = sorted({world for world, _ in measured if all((world, rank) in measured for rank in range(world))})
    fixes = [f"measure with `kiln calibrate --tp {size}` and give its config with --quant-config"]
    if any(world % size == 0 for world in whole):
        fixes.append(f"merge ranks with `kiln scales unify -r {size}`")
    fixes += [f"serve with --tp {world}" for world in whole]
    raise InputError(
        f"{prefix.parent} lacks the measurements of {describe_ranks(missing)} of {size}. You can {', or '.join(fixes)}."
    )


def _check_hashes(bundle: Path, folder: Path, names: list[FileName]) -> None:
    listed = read_manifest(bundle).files
    paths = {f"inc/{folder.name}/{file}": folder / file for name in names for file in (name.json, name.npz)}
    found = {name: file_sha256(path) for name, path in paths.items() if name in listed and path.is_file()}
    if changed := [f"{name} does not match its hash" for name, digest in found.items() if digest != listed[name]]:
        raise KilnError(describe_problems(bundle, changed))


def _follow_layout(folder: Path, ranks: list[Nodes], asked: bool | None) -> bool:
    """Whether the ranks were measured with expert parallelism. Served the other way, experts get wrong scales."""
    layout = expert_layout(ranks)
    if not layout and (device := recorded_device(folder)):
        layout = stated_expert_layout(folder, DEVICES[device], len(ranks))
    if not layout and (bundle := _bundle_above(folder.parent)):
        launch = read_manifest(bundle).launch
        layout = (launch.expert_parallel, "so says the manifest") if launch.tp == len(ranks) else None
    if not layout:
        if asked is None:
            raise InputError(
                f"The files in {folder} do not tell whether each rank measured experts of its own. "
                "If so, as Intel's script does for DeepSeek, add --expert-parallel; if not, --no-expert-parallel."
            )
        return asked
    is_parallel, reason = layout
    if asked not in (None, is_parallel):
        raise InputError(
            f"{folder} was measured {'with' if is_parallel else 'without'} expert parallelism: {reason}. "
            "Leave that choice out, or calibrate again for it."
        )
    return is_parallel

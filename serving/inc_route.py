"""Serve the original checkpoint, which Intel Neural Compressor (INC) quantizes at every start as QUANT_CONFIG says."""

from dataclasses import replace
from pathlib import Path

from kiln.core.calibration.inc.file_names import FileName
from kiln.core.calibration.inc.quant_config import QuantConfig, quant_config_in
from kiln.core.calibration.inc.tree import relocated_quant_config
from kiln.core.checkpoint.manifest import Manifest
from kiln.core.errors import InputError
from kiln.core.files import file_sha256, fingerprint, write_json
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.text import read_text
from kiln.serving.launch import Deployment, IncSettings

MAX_BYTES = 1 << 20
_CACHE_NODE = ("model.layers.0.self_attn.attn.impl.k_cache", "VLLMKVCache")


def bundle_quant_config(bundle: Path, manifest: Manifest, cache: Path) -> Path:
    """A copy that points at where the bundle is now: INC takes only absolute paths, and bundles move."""
    config = relocated_quant_config(bundle / "inc", DEVICES[manifest.target])
    path = cache / "quant-configs" / f"{fingerprint(config)[:32]}.json"
    write_json(path, config)
    return path


def through_inc(deployment: Deployment, original: Path, quant_config: Path) -> Deployment:
    """`deployment` gives the name and the parallel sizes."""
    config = quant_config_in(read_text(quant_config, MAX_BYTES), str(quant_config))
    if config is None:
        raise InputError(f"{quant_config} is not a QUANT_CONFIG. Give a maxabs_quant_*.json from `kiln calibrate`.")
    method = SCALE_METHODS[config.scale_method]
    files = [] if method.dynamic or method.fixed else _measurements(config, quant_config, deployment)
    settings = IncSettings(
        quant_config.resolve(),
        static_per_row=method.per_row and not method.dynamic,
        measurements=fingerprint([file_sha256(path) for path in files]),
    )
    quantizes_cache = config.modules.selects(*_CACHE_NODE) and not method.dynamic
    return replace(
        deployment,
        folder=original,
        prepared=False,
        rank_files=False,
        quantized_by=None,
        kv_cache="fp8" if quantizes_cache else "bf16",
        inc=settings,
    )


def _measurements(config: QuantConfig, quant_config: Path, deployment: Deployment) -> list[Path]:
    """INC would notice a missing file only after the weights have loaded."""
    if deployment.pp * deployment.dp > 1:
        raise InputError("Measurement files follow tensor parallel ranks alone. For --pp or --dp, serve the bundle.")
    prefix, size = Path(config.dump_stats_path or ""), deployment.tp
    files = [prefix.parent / FileName(prefix.name, size, rank).npz for rank in range(size)]
    if size == 1 and (unranked := prefix.parent / FileName(prefix.name, 1, 0, ranked=False).npz).is_file():
        return [*filter(Path.is_file, files), unranked]
    if missing := [path for path in files if not path.is_file()]:
        raise InputError(
            f"{quant_config} needs {missing[0]} to serve on {size} card(s). Calibrate for that count, "
            "make it with `kiln scales unify`, or change --tp."
        )
    return files

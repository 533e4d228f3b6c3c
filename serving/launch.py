"""The command and environment that start vLLM on a model, for each backend."""

import logging
import os
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kiln.core.bundle.manifest import read_manifest
from kiln.core.checkpoint.deepseek.sizes import cpu_state_bytes
from kiln.core.checkpoint.source import read_json_object
from kiln.core.choices import Backend, KvCache, Target
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.deepseek_v4 import V4Architecture
from kiln.core.models.families import FAMILIES, OWN_FORMAT_FAMILIES
from kiln.core.models.opening import model_type_in
from kiln.serving.cpu import settings as cpu_settings
from kiln.serving.engine_python import engine_versions, vllm_python
from kiln.serving.flags import flag_value
from kiln.serving.gaudi.buckets.shapes import Limits
from kiln.serving.gaudi.compatibility import skips_numbered_experts
from kiln.serving.gaudi.fork import fork_launch
from kiln.serving.process.server import LOOPBACK, Launch
from kiln.serving.ranks.entry import LOAD_FORMAT, SWITCH_VARIABLE

log = logging.getLogger(__name__)

WEEK_S = 7 * 86_400
GAUDI_BLOCK_SIZE = 128
GAUDI_STOP_GRACE_S = 60  # workers release their cards one by one
# vllm-gaudi's own classes for these are used only when they are asked for. It finds FP8 and MXFP4 by itself.
GAUDI_METHODS = {"awq": "awq_hpu", "gptq": "gptq_hpu"}
CACHE_FLAG, LENGTH_FLAG = "--kv-cache-dtype", "--max-model-len"


@dataclass(frozen=True)
class IncSettings:
    quant_config: Path
    static_per_row: bool
    measurements: str  # their hash


@dataclass(frozen=True)
class Deployment:
    """A model, and how it is to be served."""

    folder: Path
    name: str  # what clients call it
    target: Target
    prepared: bool  # a bundle from Kiln, and not a plain checkpoint
    kv_cache: KvCache = "bf16"
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False
    rank_files: bool = False  # each worker reads its own share
    max_model_len: int | None = None
    cpu_cache_bytes: int = 1 << 30
    extra_flags: list[str] = field(default_factory=list)
    dp: int = 1
    max_num_seqs: int | None = None
    quantized_by: str | None = None  # the quant_method of a checkpoint made elsewhere
    inc: IncSettings | None = None
    buckets: Path | None = None
    bucket_limits: Limits | None = None  # what that file was made for


def cache_bytes_for(architecture: Architecture, length: int, requests: int) -> int:
    """A BF16 KV cache for this many requests at once, with room to spare for partly filled blocks."""
    if isinstance(architecture, V4Architecture):
        return cpu_state_bytes(architecture.config, length, requests, cpu_settings.BLOCK_SIZE, cpu_settings.STEP_TOKENS)
    return 2 * architecture.cached_values * (length + GAUDI_BLOCK_SIZE) * (requests + 1)


def build_launch(deployment: Deployment, backend: Backend, port: int) -> Launch:
    # -P keeps the working folder off the path: a folder there named vllm or kernels would hide the real package.
    python = vllm_python()
    program = [python, *["-P"] * (python == sys.executable)]  # Python 3.10 has no -P
    if backend == "hpu" and (family := model_type_in(deployment.folder)) in OWN_FORMAT_FAMILIES:
        launch = fork_launch(deployment, family, program, port)
        return launch if python == sys.executable else replace(launch, env={**launch.env, "PYTHONSAFEPATH": "1"})
    command = [*program, "-m", "vllm.entrypoints.cli.main", "serve", str(deployment.folder)]
    command += ["--host", LOOPBACK, "--port", str(port), "--served-model-name", deployment.name]
    command += ["--tensor-parallel-size", str(deployment.tp)]
    if deployment.pp > 1:
        command += ["--pipeline-parallel-size", str(deployment.pp)]
    if deployment.dp > 1:
        command += ["--data-parallel-size", str(deployment.dp)]
    if deployment.expert_parallel:
        command.append("--enable-expert-parallel")
    # Merely being set, even to nothing, turns Intel's quantizer on.
    env: dict[str, str | None] = {"QUANT_CONFIG": None}
    if python != sys.executable:
        env["PYTHONSAFEPATH"] = "1"
    if backend == "cpu":
        command += cpu_settings.server_flags(deployment.cpu_cache_bytes)
        env |= cpu_settings.server_environment(deployment.target)
    else:
        _check_experts_load(deployment)
        command += _gaudi_flags(deployment)
        env |= _gaudi_environment(deployment)
    command += _cache_flags(deployment, backend) + _limit_flags(deployment, backend)
    if deployment.rank_files and not engine_versions()["gaudi-kiln"]:
        log.warning("Kiln is not installed where vLLM runs, so workers read the whole checkpoint, not their shares.")
    elif deployment.rank_files:
        command += ["--load-format", LOAD_FORMAT]
        env |= {SWITCH_VARIABLE: "1", "VLLM_PP_LAYER_PARTITION": None}  # the files follow vLLM's own partition
        if allowed := env.get("VLLM_PLUGINS") or os.environ.get("VLLM_PLUGINS"):
            env["VLLM_PLUGINS"] = f"{allowed},{LOAD_FORMAT}"
    launch = Launch(command + deployment.extra_flags, env, port)
    return launch if backend == "cpu" else replace(launch, grace_s=GAUDI_STOP_GRACE_S)


def declares_fp8_cache(folder: Path) -> bool:
    """By compressed-tensors' key, or by ModelOpt's."""
    path = folder / "config.json"
    quantization = read_json_object(path).get("quantization_config") if path.is_file() else None
    return isinstance(quantization, dict) and any(map(quantization.get, ("kv_cache_scheme", "kv_cache_quant_algo")))


def _cache_flags(deployment: Deployment, backend: Backend) -> list[str]:
    if flag_value(deployment.extra_flags, CACHE_FLAG):
        return []
    if deployment.kv_cache == "fp8":
        return [CACHE_FLAG, "fp8_inc"] * (backend == "hpu")
    # vLLM's default, auto, follows the checkpoint's config. Only a type that is named wins over it.
    return [CACHE_FLAG, "bfloat16"] * declares_fp8_cache(deployment.folder)


def _limit_flags(deployment: Deployment, backend: Backend) -> list[str]:
    """Each once: the user's flags win over the deployment's limits, and those over a bucket file's."""
    limits = asdict(deployment.bucket_limits) if deployment.bucket_limits and backend == "hpu" else {}
    limits |= {name: value for name in ("max_model_len", "max_num_seqs") if (value := getattr(deployment, name))}
    flags = {f"--{name.replace('_', '-')}": str(value) for name, value in limits.items()}
    return [word for pair in flags.items() if not flag_value(deployment.extra_flags, pair[0]) for word in pair]


def _check_experts_load(deployment: Deployment) -> None:
    """Before a boot, and for bundles of format 1 at all: nothing in those stops vLLM from skipping the experts."""
    if not (deployment.prepared and model_type_in(deployment.folder) == "granitemoe"):
        return
    plugin = engine_versions()["vllm-gaudi"]
    if skips_numbered_experts(plugin) and "vllm" not in read_manifest(deployment.folder).loaded_by:
        raise InputError(
            f"vllm-gaudi {plugin} cannot load Granite's FP8 experts from a bundle. Use vllm-gaudi 0.26, or prepare "
            "one with `experts` among quantization.block_names, which keeps them in BF16."
        )


def _gaudi_flags(deployment: Deployment) -> list[str]:
    flags = ["--dtype", "bfloat16", "--block-size", str(GAUDI_BLOCK_SIZE)]
    if method := "inc" if deployment.inc else GAUDI_METHODS.get(deployment.quantized_by or ""):
        flags += ["--quantization", method]
    return flags


def _gaudi_environment(deployment: Deployment) -> dict[str, str | None]:
    env: dict[str, str | None] = {
        cpu_settings.TARGET_VARIABLE: None,
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # forked workers can hang at exit
        # With data parallelism, vLLM's own wait ends after ten minutes of warm-up. Kiln's goes by progress.
        "VLLM_ENGINE_READY_TIMEOUT_S": os.environ.get("VLLM_ENGINE_READY_TIMEOUT_S", str(WEEK_S)),
    }
    if deployment.prepared:
        # Left on, Gaudi 2 halves weights that already fit. Turned off, Gaudi 3 shrinks the KV scales and clips.
        env["VLLM_SCALE_ADJUSTMENT"] = "false" if deployment.target == "gaudi2" else None
        env["HPU_ALIGNED_SCALE"] = None  # would round an aligned scale up to the next one
    elif deployment.quantized_by:
        env["VLLM_SCALE_ADJUSTMENT"] = None  # FP8 from elsewhere reaches 448, which a Gaudi 2 must halve
    if (family := FAMILIES.get(model_type_in(deployment.folder))) and family.latent:
        env["VLLM_HPU_FORCE_CHANNEL_FP8"] = "0"  # or block FP8 is rounded again, by row, as it loads
    if deployment.inc:
        env["QUANT_CONFIG"] = str(deployment.inc.quant_config)
        if deployment.inc.static_per_row:
            env["RUNTIME_SCALE_PATCHING"] = "0"  # the plugin turns it on, and INC then refuses these methods
    if deployment.buckets:
        env["VLLM_BUCKETING_FROM_FILE"] = str(deployment.buckets)
    if deployment.tp * deployment.pp * deployment.dp > 1:
        env["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"  # lazy mode needs it; other modes ignore it
    return env

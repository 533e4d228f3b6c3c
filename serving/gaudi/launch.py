"""The flags and environment that vllm-gaudi needs to serve a model."""

import os

from kiln.core.bundle.manifest import read_manifest
from kiln.core.errors import InputError
from kiln.core.models.families import FAMILIES
from kiln.serving.cpu.settings import TARGET_VARIABLE
from kiln.serving.deployment import Deployment, family_in
from kiln.serving.engine_python import engine_versions
from kiln.serving.flags import CACHE_FLAG, flag_value
from kiln.serving.gaudi.buckets.shapes import BLOCK
from kiln.serving.gaudi.compatibility import skips_numbered_experts

WEEK_S = 7 * 86_400
# vllm-gaudi's own classes for these are used only when they are asked for. It finds FP8 and MXFP4 by itself.
METHODS = {"awq": "awq_hpu", "gptq": "gptq_hpu"}


def flags(deployment: Deployment) -> list[str]:
    _check_experts_load(deployment)
    words = ["--dtype", "bfloat16", "--block-size", str(BLOCK)]
    if method := "inc" if deployment.inc else METHODS.get(deployment.quantized_by or ""):
        words += ["--quantization", method]
    if deployment.kv_cache == "fp8" and not flag_value(deployment.extra_flags, CACHE_FLAG):
        words += [CACHE_FLAG, "fp8_inc"]
    return words


def environment(deployment: Deployment) -> dict[str, str | None]:
    env: dict[str, str | None] = {
        TARGET_VARIABLE: None,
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
    if (family := FAMILIES.get(family_in(deployment.folder))) and family.latent:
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


def _check_experts_load(deployment: Deployment) -> None:
    """Refuse a bundle whose experts vLLM would skip. Nothing in a bundle of format 1 would stop the boot."""
    if not (deployment.prepared and family_in(deployment.folder) == "granitemoe"):
        return
    plugin = engine_versions()["vllm-gaudi"]
    if skips_numbered_experts(plugin) and "vllm" not in read_manifest(deployment.folder).loaded_by:
        raise InputError(
            f"vllm-gaudi {plugin} cannot load Granite's FP8 experts from a bundle. Use vllm-gaudi 0.26, or prepare "
            "one with `experts` among quantization.block_names, which keeps them in BF16."
        )

"""The flags and environment that vllm-gaudi needs to serve a model."""

from pathlib import Path

from kiln.serving.cpu.settings import TARGET_VARIABLE
from kiln.serving.deployment import Deployment, config_in, family_in
from kiln.serving.engine_python import engine_versions, host_setting
from kiln.serving.flags import CACHE_FLAG, DP_FLAGS, LENGTH_FLAG, PP_FLAGS, flag_number, flag_value
from kiln.serving.gaudi import add_on, limits
from kiln.serving.gaudi.buckets.shapes import BLOCK
from kiln.serving.gaudi.quirks import has_quirk

WEEK_S = 7 * 86_400
# vllm-gaudi's own classes for these are used only when they are asked for. It finds FP8 and MXFP4 by itself.
METHODS = {"awq": "awq_hpu", "gptq": "gptq_hpu"}


def flags(deployment: Deployment) -> list[str]:
    words = ["--dtype", "bfloat16", "--block-size", str(BLOCK), *_limit_flags(deployment)]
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
        "VLLM_ENGINE_READY_TIMEOUT_S": host_setting("VLLM_ENGINE_READY_TIMEOUT_S") or str(WEEK_S),
        # Or block FP8 is rounded again as it loads, by row, and a linear with a bias breaks.
        "VLLM_HPU_FORCE_CHANNEL_FP8": "0",
        add_on.FLAT_STATES_VARIABLE: "1" if has_quirk("flat_states", engine_versions()["vllm-gaudi"]) else None,
    }
    if deployment.prepared:
        # Left on, Gaudi 2 halves weights that already fit. Turned off, Gaudi 3 shrinks the KV scales and clips.
        env["VLLM_SCALE_ADJUSTMENT"] = (
            "false" if deployment.target == "gaudi2" and not deployment.beyond_range else None
        )
        env["HPU_ALIGNED_SCALE"] = None  # would round an aligned scale up to the next one
    elif deployment.quantized_by:
        env["VLLM_SCALE_ADJUSTMENT"] = None  # FP8 from elsewhere reaches 448, which a Gaudi 2 must halve
    if allowed := host_setting("VLLM_PLUGINS"):
        env["VLLM_PLUGINS"] = f"{allowed},{add_on.NAME}"
    if deployment.inc:
        env["QUANT_CONFIG"] = str(deployment.inc.quant_config)
        if deployment.inc.static_per_row:
            env["RUNTIME_SCALE_PATCHING"] = "0"  # the plugin turns it on, and INC then refuses these methods
    if deployment.buckets:
        env["VLLM_BUCKETING_FROM_FILE"] = str(deployment.buckets)
    if deployment.tp * deployment.dp > 1:
        env["PT_HPU_ENABLE_LAZY_COLLECTIVES"] = "true"  # lazy mode needs it; other modes ignore it
    return env


def site() -> dict[str, str]:
    """Kiln's add-on, as a distribution whose entry point vLLM finds."""
    info = f"{add_on.NAME}-0.dist-info"
    return {
        f"{add_on.NAME}.py": Path(add_on.__file__).read_text(encoding="utf-8"),
        f"{info}/METADATA": f"Name: {add_on.NAME}\nVersion: 0\n",
        f"{info}/entry_points.txt": f"[vllm.general_plugins]\n{add_on.NAME} = {add_on.NAME}:register\n",
    }


def _limit_flags(deployment: Deployment) -> list[str]:
    """Refuse what the plugin cannot serve, and return the flags that keep it right."""
    from kiln.core.models.architecture import Architecture  # these load torch, which `kiln doctor` must not
    from kiln.core.models.families import FAMILIES

    extra = deployment.extra_flags
    limits.check_pipeline(flag_number(extra, *PP_FLAGS) or deployment.pp)
    config = config_in(deployment.folder)
    if not deployment.prepared:
        limits.check_format(config)
    if (family := family_in(deployment.folder)) not in FAMILIES and not (deployment.prepared and config):
        return []
    quantization = config.pop("quantization_config", None) or {}
    architecture = Architecture(config)
    limits.check_model(architecture, flag_number(extra, LENGTH_FLAG) or deployment.max_model_len)
    if deployment.prepared:
        in_bf16 = [pattern for pattern in quantization.get("ignore", ()) if pattern.endswith("experts.*")]
        dp = flag_number(extra, *DP_FLAGS) or deployment.dp
        limits.check_bundle(family, len(in_bf16) < len(architecture.experts), dp)
    words = ["--disable-sliding-window"] if limits.ignored_window(architecture) else []
    has_limit = deployment.max_model_len or deployment.buckets or flag_value(extra, LENGTH_FLAG)
    if not has_limit and (most := limits.sound_context(architecture)) and most < architecture.max_positions:
        words += [LENGTH_FLAG, str(most)]
    return words

"""Refuse what vllm-gaudi cannot serve, or would compute wrongly, and say what would work."""

from typing import TYPE_CHECKING, Any

from kiln.core.errors import InputError
from kiln.serving.engine_python import engine_versions
from kiln.serving.gaudi.quirks import Quirk, has_quirk

if TYPE_CHECKING:
    from kiln.core.models.architecture import Architecture

# By quant_method: whether the plugin serves it with experts too.
FORMATS = {"compressed-tensors": True, "fp8": True, "modelopt": False, "awq": False, "gptq": False, "mxfp4": True}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def _has(quirk: Quirk) -> bool:
    return has_quirk(quirk, engine_versions()["vllm-gaudi"])


def check_pipeline(pp: int) -> None:
    if pp > 1 and _has("pipeline"):
        raise InputError("vllm-gaudi has no pipeline parallelism. Set --pp to 1, and spread the model with --tp.")


def check_model(architecture: "Architecture", length: int | None) -> None:
    """`length` is the served limit that was asked for."""
    config = architecture.config
    # Models with latent attention are routed by groups, which the plugin leaves to vLLM.
    is_unnormalized = architecture.experts and not architecture.latent and not getattr(config, "norm_topk_prob", True)
    if is_unnormalized and _has("top_k"):
        raise InputError(
            "vllm-gaudi always normalizes the weights of the chosen experts, and this model has norm_topk_prob "
            "false, so it would be computed wrongly. Serve it with --backend cpu, or on another engine."
        )
    # transformers knows only one router for V3, so it neither needs nor writes these keys. vLLM assumes another.
    if config.model_type == "deepseek_v3" and not all(hasattr(config, key) for key in ("scoring_func", "topk_method")):
        raise InputError(
            "This model's config.json does not name its router, so vllm-gaudi would choose the wrong experts. Add "
            '"scoring_func": "sigmoid" and "topk_method": "noaux_tc" to the original\'s, and release it again.'
        )
    if (window := ignored_window(architecture)) and (length or 0) > window:
        raise InputError(
            f"vllm-gaudi ignores this model's sliding window while it decodes, so it is right only up to {window:,} "
            f"tokens. Set --max-model-len to {window} or less."
        )
    if (short := _short_rope_limit(architecture)) and (length or 0) > short:
        raise InputError(
            f"Before 0.33, vllm-gaudi computes this model's LongRoPE rightly only up to {short:,} tokens. Upgrade it, "
            f"or set --max-model-len to {short} or less."
        )


def sound_context(architecture: "Architecture") -> int | None:
    """The longest context that the plugin computes rightly, if that is less than the model's."""
    return min(filter(None, (ignored_window(architecture), _short_rope_limit(architecture))), default=None)


def _short_rope_limit(architecture: "Architecture") -> int | None:
    return architecture.long_rope_beyond if _has("long_rope") else None


def ignored_window(architecture: "Architecture") -> int | None:
    """The sliding window of a model that has it in every layer. Within it, full attention is the same."""
    config = architecture.config
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None)
    return window if window and kinds == {"sliding_attention"} and _has("window") else None


def check_bundle(model_type: str, has_fp8_experts: bool, dp: int) -> None:
    if has_fp8_experts and dp > 1 and _has("parallel_experts"):
        raise InputError(
            "vllm-gaudi cannot serve a bundle's FP8 experts with data parallelism. Set --dp to 1, and start "
            "several servers, or spread the model with --tp."
        )
    if has_fp8_experts and model_type == "granitemoehybrid" and _has("hybrid_experts"):
        raise InputError(
            "vllm-gaudi 0.26 cannot load the FP8 experts of Granite 4 from a bundle. Upgrade it, or prepare one with "
            "`experts` among quantization.block_names, which keeps them in BF16."
        )
    if has_fp8_experts and model_type == "granitemoe" and _has("numbered_experts"):
        raise InputError(
            f"vllm-gaudi {engine_versions()['vllm-gaudi']} cannot load Granite's FP8 experts from a bundle. Use "
            "vllm-gaudi 0.26, or prepare one with `experts` among quantization.block_names, which keeps them in BF16."
        )


def check_format(config: dict[str, Any]) -> None:
    """For a checkpoint that was quantized elsewhere."""
    if not isinstance(quantization := config.get("quantization_config"), dict):
        return
    method, text = str(quantization.get("quant_method")).lower(), config.get("text_config") or config
    problem = None
    if method not in FORMATS or (method == "mxfp4" and config.get("model_type") != "gpt_oss"):
        problem = f"{method} for this model"
    elif any(map(text.get, _EXPERT_COUNTS)) and not FORMATS[method]:
        problem = f"{method} for a model with experts"
    elif method in ("awq", "gptq") and quantization.get("bits", 4) != 4:
        problem = f"{method} at other than 4 bits"
    elif method == "modelopt" and str(quantization.get("quant_algo", "FP8")).upper() != "FP8":
        problem = "modelopt's formats other than FP8"
    if problem:
        raise InputError(f"vllm-gaudi does not serve {problem}. Use the model's BF16 original, or a bundle of it.")

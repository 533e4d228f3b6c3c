"""The short names of recipe keys, which are flags of `kiln run` and keywords of the API. Free of heavy imports."""

from typing import Any

from kiln.core import choices
from kiln.core.presets import PresetName

# Name -> the recipe's key; its choices, `bool`, or a word for its value; and what it does.
SETTINGS: dict[str, tuple[str, Any, str]] = {
    "model": ("model", "MODEL", "a checkpoint or LoRA adapter: a hub id, a folder, models:/, runs:/ or s3://"),
    "base": ("base", "MODEL", "the adapter's base model; default: the one that it names"),
    "revision": ("revision", "REV", "the hub model's branch, tag or commit"),
    "name": ("name", "NAME", "the name in the model registry"),
    "data": ("data.source", "DATA", "calibration text: a file, a folder or a dataset id"),
    "measurements": ("measure.recordings", "DIR", "measurements from cards, used in place of measuring"),
    "target": ("target", choices.Target, "default: the card that is found, otherwise gaudi2"),
    "preset": ("quantization.preset", PresetName, "how weights are rounded; default: tuned"),
    "group_size": ("quantization.group_size", "N", "the 4-bit weights that share a scale; default: 128"),
    "cards": ("quantization.cards", "N", "with --preset auto: fit this many cards, with 4 bits if need be"),
    "effort": ("quantization.effort", choices.Effort, "how long tuning may take"),
    "sensitivity": ("quantization.sensitivity", bool, "rank layers by the damage that rounding does"),
    "keep_share": ("quantization.keep_share", "SHARE", "keep the worst weights in BF16, up to this share"),
    "max_kl": ("quantization.max_kl", "KL", "keep the worst in BF16 until the estimated KL is this low"),
    "scale_method": ("quantization.scale_method", choices.ScaleMethodName, "one of INC's; default: maxabs_hw"),
    "kv_cache": ("quantization.kv_cache", choices.KvCache, "the KV cache's type"),
    "samples": ("data.samples", "N", "how many calibration samples (default: until the scales settle)"),
    "max_tokens": ("data.max_tokens", "N", "the length at which a calibration sample is cut"),
    "batch_size": ("measure.batch_size", "N", "the most samples in one forward pass"),
    "device": ("measure.device", choices.DeviceChoice, "where to measure"),
    "tp": ("serving.tp", "N", "tensor parallel size"),
    "pp": ("serving.pp", "N", "pipeline parallel size"),
    "dp": ("serving.dp", "N", "data parallel size"),
    "workers": ("workers", "N", "split measuring and preparing over this many Ray workers"),
    "rank_files": ("serving.rank_files", bool, "also write each worker's share of the weights"),
    "expert_parallel": ("serving.expert_parallel", bool, "give each rank whole experts"),
    "backend": ("serving.backend", choices.BackendChoice, "where to serve"),
    "port": ("serving.port", "N", "the candidate's port while it is benchmarked; default: any free one"),
    "max_model_len": ("serving.max_model_len", "N", "the served limit, up to which quality is judged"),
    "tool_parser": ("serving.tool_parser", "NAME", "vLLM's parser of the model's tool calls"),
    "reasoning_parser": ("serving.reasoning_parser", "NAME", "vLLM's parser of the model's reasoning"),
    "buckets": ("serving.buckets", "FILE", "on Gaudi: a bucket file, or `derive`"),
    "require_backend": ("gate.require_backend", choices.Backend, "promote only what passed there"),
    "output": ("output", "DIR", "the bundle's folder; default: under KILN_HOME"),
    "until": ("until", choices.Until, "stop after this stage"),
}

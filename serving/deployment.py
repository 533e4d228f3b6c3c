"""A model and how it is to be served: all that a backend needs to build its launch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kiln.core.checkpoint.files import read_json_object
from kiln.core.choices import KvCache, Target


@dataclass(frozen=True)
class IncSettings:
    quant_config: Path
    static_per_row: bool
    measurements: str  # their hash


@dataclass(frozen=True)
class Deployment:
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
    loader: Literal["stock", "fork"] = "stock"  # which vllm-gaudi can load it
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    beyond_range: bool = False  # a bundle from another tool, whose FP8 exceeds the target's range
    version: int | None = None  # in the registry

    @property
    def name_flags(self) -> list[str]:
        """vLLM answers to each name, and lists all."""
        return ["--served-model-name", self.name, *([f"{self.name}/{self.version}"] if self.version else [])]

    @property
    def parser_flags(self) -> list[str]:
        tools = ["--enable-auto-tool-choice", "--tool-call-parser", self.tool_parser] if self.tool_parser else []
        return tools + (["--reasoning-parser", self.reasoning_parser] if self.reasoning_parser else [])


def config_in(folder: Path) -> dict[str, Any]:
    """A folder's config.json, or nothing if it has none."""
    path = folder / "config.json"
    return read_json_object(path) if path.is_file() else {}


def family_in(folder: Path) -> str:
    return str(config_in(folder).get("model_type"))


def quant_method(folder: Path) -> str | None:
    quantization = config_in(folder).get("quantization_config")
    return str(quantization.get("quant_method")).lower() if isinstance(quantization, dict) else None


def declares_fp8_cache(folder: Path) -> bool:
    """Whether a checkpoint asks for an FP8 KV cache, by compressed-tensors' key or by ModelOpt's."""
    quantization = config_in(folder).get("quantization_config")
    return isinstance(quantization, dict) and any(map(quantization.get, ("kv_cache_scheme", "kv_cache_quant_algo")))

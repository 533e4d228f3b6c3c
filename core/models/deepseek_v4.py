"""V4 and V4.1 behind the interfaces that the stages use for every family."""

from functools import cached_property
from pathlib import Path
from typing import Any

from kiln.core.checkpoint.deepseek.catalog import Catalog
from kiln.core.checkpoint.deepseek.config import V4Config, parse_v4_config
from kiln.core.checkpoint.deepseek.sizes import cpu_state_bytes
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer
from kiln.kernels.mxfp4 import GROUP


class V4Architecture(Architecture):
    """The description of V4 or V4.1. Its layers list no linears, since nothing in it is measured or rounded."""

    config: V4Config

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(Layer(f"layers.{index}") for index in range(self.config.num_hidden_layers))

    def cache_bytes(self, length: int, requests: int, block: int, step_tokens: int) -> int:
        return cpu_state_bytes(self.config, length, requests, block, step_tokens)

    def parallel_sizes(self, expert_parallel: bool = False) -> list[int]:
        config = self.config
        width = config.moe_intermediate_size // (GROUP if config.expert_dtype == "fp4" else 1)
        divisible = [self.heads, config.o_groups, config.vocab_size, width]
        divisible += [config.index_n_heads for role in config.roles if role.index_source is not None]
        return [size for size in range(1, config.o_groups + 1) if not any(units % size for units in divisible)]

    def check_parallel_size(self, size: int, expert_parallel: bool, stages: int = 1) -> None:
        config = self.config
        if expert_parallel:
            raise InputError(f"{config.label} gives each rank a slice of every expert. Turn expert parallelism off.")
        if size not in (sizes := self.parallel_sizes()):
            raise InputError(
                f"This model ({self.heads} heads in {config.o_groups} groups, experts {config.moe_intermediate_size} "
                f"wide) cannot be split over {size} ranks. "
                f"The tensor parallel sizes that fit: {', '.join(map(str, sizes))}."
            )
        if stages > (most := len(config.stage_starts) + 1):
            reason = ", since layers that share a cache stay together" if most < len(self.layers) else ""
            raise InputError(
                f"{len(self.layers)} layers cannot fill {stages} pipeline stages{reason}. "
                f"The sizes that fit: 1 to {most}."
            )

    def _read_config(self) -> Any:
        return parse_v4_config(self.raw_config)


class V4Checkpoint(Checkpoint):
    architecture: V4Architecture

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.architecture = V4Architecture(read_json_object(folder / "config.json"))
        self.is_fp8 = False  # of use only to read a source as BF16, which this one never is
        self.tensors = TensorFiles(folder)
        self.catalog = Catalog(self.tensors, self.architecture.config)

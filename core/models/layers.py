"""The parts of a decoder layer, as vLLM names, fuses and shards them."""

from dataclasses import dataclass
from typing import Literal

from kiln.core.models.families import MoeNames


@dataclass(frozen=True)
class Span:
    """A run of rows (or columns) that tensor parallelism splits, in indivisible units such as heads."""

    size: int
    units: int


@dataclass(frozen=True)
class Linear:
    """One vLLM linear. It may fuse several checkpoint tensors, which then share their scales."""

    node: str
    vllm_class: str
    kind: Literal["column", "row", "router", "replicated"]
    members: tuple[str, ...]  # checkpoint names, without ".weight"
    module: str  # the transformers module that receives the input, relative to the layer
    shape: tuple[int, int]  # [out, in], fused
    spans: tuple[Span, ...]  # of the outputs for a column linear, of the inputs for a row linear
    is_absorbed: bool = False  # in decode, vLLM multiplies by its weight without calling it


@dataclass(frozen=True)
class Experts:
    block: str  # full name, as in model.layers.0.mlp
    names: MoeNames
    count: int
    width: int

    @property
    def node(self) -> str:
        return f"{self.block}.experts.routed_experts.moe_op"

    @property
    def older_node(self) -> str:
        """The name before vllm-gaudi 0.24."""
        return f"{self.block}.experts.moe_op"

    def members(self, expert: int) -> tuple[str, ...]:
        """Gate, up and down of one expert, as a bundle names them."""
        return tuple(f"{self.block}.experts.{expert}.{projection}" for projection in self.names.projections)


@dataclass(frozen=True)
class Latent:
    """The widths of latent attention (MLA). A token's cache entry is `rank` values, and then `rotary`."""

    rank: int
    rotary: int  # of a head's query and key
    plain: int  # the rest of them
    value: int


@dataclass(frozen=True)
class Layer:
    name: str
    linears: tuple[Linear, ...]
    experts: Experts | None
    latent: Latent | None = None

    @property
    def attention(self) -> str:
        return f"{self.name}.self_attn"

    @property
    def attention_node(self) -> str:
        return f"{self.attention}.{'mla_attn.mla_attn' if self.latent else 'attn'}.impl"

    @property
    def cache_nodes(self) -> tuple[str, str]:
        """Of the keys and of the values."""
        keys, values = ("latent_cache_k",) * 2 if self.latent else ("k_cache", "v_cache")
        return f"{self.attention_node}.{keys}", f"{self.attention_node}.{values}"

    def linear(self, module: str) -> Linear:
        return next(linear for linear in self.linears if linear.module == module)

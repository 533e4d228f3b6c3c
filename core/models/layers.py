"""The parts of a decoder layer, under their names in the checkpoint, with how a server fuses and shards them."""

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
    """One matrix product. It may fuse several checkpoint tensors, which then share their scales."""

    name: str  # its member's; if it has several, a name beside theirs, as in self_attn.qkv_proj
    kind: Literal["column", "row", "router", "replicated"]
    members: tuple[str, ...]  # checkpoint names, without ".weight"
    module: str  # the transformers module that receives the input, relative to the layer
    shape: tuple[int, int]  # [out, in], fused
    spans: tuple[Span, ...]  # of the outputs for a column linear, of the inputs for a row linear
    is_absorbed: bool = False  # in decode, vLLM multiplies by its weight without calling it


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    block: str  # full name, as in model.layers.0.mlp
    names: MoeNames
    count: int
    width: int

    @property
    def name(self) -> str:
        return f"{self.block}.experts"

    def members(self, expert: int) -> tuple[str, ...]:
        """Gate, up and down of one expert, as a bundle names them."""
        return tuple(f"{self.name}.{expert}.{projection}" for projection in self.names.projections)

    def matrices(self, expert: int) -> tuple[str, str]:
        """The names of one expert's two products: gate and up fused, and down."""
        return f"{self.name}.{expert}.gate_up_proj", self.members(expert)[2]


@dataclass(frozen=True)
class Latent:
    """The widths of latent attention (MLA). A token's cache entry is `rank` values, and then `rotary`."""

    rank: int
    rotary: int  # of a head's query and key
    plain: int  # the rest of them
    value: int

    def query_range(self, prefill: float, scaled_decode: float) -> float:
        """What q's scale must hold. Decoding's query is known after the softmax's scaling, which YaRN only raises."""
        return max(prefill, scaled_decode * float((self.plain + self.rotary) ** 0.5))


@dataclass(frozen=True)
class Layer:
    """One decoder layer."""

    name: str
    linears: tuple[Linear, ...]
    experts: Experts | None
    latent: Latent | None = None

    @property
    def attention(self) -> str:
        return f"{self.name}.self_attn"

    def linear(self, module: str) -> Linear:
        return next(linear for linear in self.linears if linear.module == module)

"""The parts of a decoder layer, under their names in the checkpoint, with how a server fuses and shards them."""

from dataclasses import dataclass
from typing import Literal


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
    modules: tuple[str, ...]  # the members in transformers, relative to the layer
    shape: tuple[int, int]  # [out, in], fused
    spans: tuple[Span, ...]  # of the outputs for a column linear, of the inputs for a row linear
    is_absorbed: bool = False  # in decode, vLLM multiplies by its weight without calling it

    @property
    def module(self) -> str:
        """One that receives the input."""
        return self.modules[0]


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    name: str  # as in model.layers.0.mlp.experts
    module: str  # in transformers, relative to the layer
    count: int
    hidden: int  # what they read and write
    width: int
    projections: tuple[str, ...]  # gate, up and down of one expert in a bundle, or up and down if it has no gate
    stacked: tuple[str, ...] = ()  # the source's two tensors, if it holds all experts in those
    is_biased: bool = False

    @property
    def block(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def first_rows(self) -> tuple[int, ...]:
        """The rows of each member of the first product."""
        return (self.width,) * (len(self.projections) - 1)

    @property
    def size(self) -> int:
        return len(self.projections) * self.count * self.width * self.hidden

    def members(self, expert: int) -> tuple[str, ...]:
        """One expert's projections, as a bundle names them."""
        return tuple(f"{self.name}.{expert}.{projection}" for projection in self.projections)

    def matrices(self, expert: int) -> tuple[str, str]:
        """The names of one expert's two products: gate and up fused, and down."""
        return f"{self.name}.{expert}.gate_up_proj", self.members(expert)[-1]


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
    linears: tuple[Linear, ...] = ()  # those that may become FP8, and the routers
    experts: Experts | None = None
    attention: str = ""  # its name. A recurrent layer has none
    latent: Latent | None = None
    head_size: int = 0
    kv_heads: int = 0
    state_values: int = 0  # of a recurrent layer: at least what it keeps for one request
    size: int = 0  # the weights in all its matrices

    @property
    def index(self) -> int:
        return int(self.name.rpartition(".")[2])

    @property
    def cached_values(self) -> int:
        """What one token leaves in the KV cache."""
        return self.latent.rank + self.latent.rotary if self.latent else 2 * self.kv_heads * self.head_size

    @property
    def attention_linears(self) -> tuple[Linear, ...]:
        return tuple(one for one in self.linears if self.attention and one.name.startswith(f"{self.attention}."))

    def linear(self, module: str) -> Linear:
        return next(linear for linear in self.linears if linear.module == module)

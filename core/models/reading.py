"""Describe a decoder layer from its modules in transformers."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import nn

from kiln.core.errors import InputError
from kiln.core.models.blueprint import Blueprint
from kiln.core.models.families import Family
from kiln.core.models.latent_layers import latent_linears, latent_widths
from kiln.core.models.layers import Experts, Layer, Linear, Span

# The linear that ends an attention or an MLP. Those beside it read one input, and vLLM may fuse them.
OUTPUTS = ("o_proj", "out_proj", "dense", "c_proj", "down_proj", "output_linear", "fc2", "dense_4h_to_h", "w2", "wo")
FUSED_ORDER = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
FIRST_EXPERT = re.compile(r"(.+)\.0\.(\w+)\.weight")


def read_layer(blueprint: Blueprint, family: Family, config: Any, module: nn.Module) -> Layer:
    """`config` is the language model's."""
    reader = _Reader(blueprint, config, module)
    # An error in a recurrent state never fades as one in attention does, so none of a mixer's matrices is listed.
    mixers = {path: part for path, part in reader.parts.items() if hasattr(part, "A_log") or hasattr(part, "conv1d")}
    blocks: dict[str, dict[str, nn.Linear]] = defaultdict(dict)
    for path, part in reader.parts.items():
        if isinstance(part, nn.Linear) and not path.startswith(tuple(f"{mixer}." for mixer in mixers)):
            block, _, leaf = path.rpartition(".")
            blocks[block][leaf] = part
    layer = Layer(
        reader.name,
        experts=reader.experts(family),
        state_values=sum(map(_state_values, mixers.values())),
        size=sum(weight.numel() for weight in module.parameters() if weight.ndim > 1),
    )
    if attention := next((path for path in blocks if "Attention" in type(reader.parts[path]).__name__), None):
        layer = reader.with_attention(layer, attention, blocks.pop(attention))
    routers = reader.routers(layer.experts.count) if layer.experts else []
    mlps = [linear for block, linears in blocks.items() for linear in reader.mlp(block, linears)]
    ordered = [*(one for one in routers if one.shape[0] > 1), *mlps, *(one for one in routers if one.shape[0] == 1)]
    return replace(layer, linears=(*layer.linears, *ordered))


class _Reader:
    def __init__(self, blueprint: Blueprint, config: Any, layer: nn.Module) -> None:
        self.blueprint, self.config, self.path = blueprint, config, blueprint.paths[layer]
        self.parts: dict[str, Any] = dict(layer.named_modules())
        any_name = next(filter(None, (blueprint.stored.get(f"{self.path}.{path}") for path in layer.state_dict())))
        self.name = re.sub(r"(\.\d+)\..*", r"\1", any_name)

    def with_attention(self, layer: Layer, block: str, linears: dict[str, nn.Linear]) -> Layer:
        name = self.blueprint.module_name(next(iter(linears.values()))).rpartition(".")[0]
        if "kv_b_proj" in linears:
            latent = latent_widths(self.config)
            found = latent_linears(name, block, self.config, latent)
            return replace(layer, linears=found, attention=name, latent=latent, kv_heads=1)
        inputs, output = self._split(block, linears)
        heads = self.config.num_attention_heads
        if output is None:
            raise InputError(f"Kiln cannot tell which linear ends {name}, so it cannot quantize this family.")
        width = self.parts[output].in_features
        size = width // heads
        rows = [self.parts[path].out_features for path in inputs]
        if len(rows) == 1 and rows[0] > width and not inputs[0].endswith("q_proj"):  # stored fused
            rows = [width, *[(rows[0] - width) // 2] * 2]
        spans = (Span(rows[0], heads), *(Span(count, max(count // size, 1)) for count in rows[1:]))
        found = self._column(inputs, "qkv_proj", spans), self._row(output, Span(width, heads))
        # A layer without keys of its own reads another's cache.
        return replace(layer, linears=found, attention=name, head_size=size, kv_heads=sum(rows[1:2]) // size)

    def mlp(self, block: str, linears: dict[str, nn.Linear]) -> tuple[Linear, ...]:
        inputs, output = self._split(block, linears)
        if output is None:
            return ()
        width = self.parts[output].in_features
        products = sum(self.parts[path].out_features for path in inputs) / width
        span = Span(width, width)
        if products not in (1, 2):
            return ()
        return self._column(inputs, "gate_up_proj", (span,) * int(products)), self._row(output, span)

    def routers(self, count: int) -> list[Linear]:
        shapes = {path: tuple(getattr(getattr(part, "weight", None), "shape", ())) for path, part in self.parts.items()}
        found = []
        for path, shape in shapes.items():
            if ROUTER.search(path) and len(shape) == 2 and shape[0] in (count, 1):
                name = self.blueprint.module_name(self.parts[path])
                spans = (Span(shape[0], 1),)  # one unit: every rank holds all of it
                found.append(Linear(name, "router", (name,), (path,), (shape[0], shape[1]), spans))
        return found

    def experts(self, family: Family) -> Experts | None:
        if (path := next((path for path in self.parts if path.rpartition(".")[2] == "experts"), None)) is None:
            return None
        own = dict(self.parts[path].named_parameters(recurse=False))
        first, down = (own.get(name) for name in ("gate_up_proj" if "gate_up_proj" in own else "up_proj", "down_proj"))
        if first is None or down is None:
            raise InputError(f"Kiln does not know how {type(self.parts[path]).__name__} holds its experts.")
        is_gated = "gate_up_proj" in own
        # Of [hidden, width] in either order, only the width doubles in a gated first product.
        width = (sum(first.shape[1:]) - sum(down.shape[1:])) if is_gated else first.shape[1]
        hidden = sum(down.shape[1:]) - width
        saved = [
            name
            for leaf, stack in (("gate_up_proj" if is_gated else "up_proj", first), ("down_proj", down))
            for name in self.blueprint.as_saved({f"{self.path}.{path}.{leaf}": stack[:1]})
        ]
        described = Experts("", path, len(down), hidden, width, family.projections, is_biased=len(own) > 2)
        if parts := [match for name in saved if (match := FIRST_EXPERT.fullmatch(name.removeprefix(self.name)))]:
            name = self.name + parts[0][1]
            stacked = tuple(f"{name}.{leaf}" for leaf in own) if family.stacks else ()
            return replace(described, name=name, projections=tuple(match[2] for match in parts), stacked=stacked)
        holder = saved[0].removesuffix(".weight").rpartition(".")[0].removesuffix(".experts")
        return replace(described, name=f"{holder}.experts", stacked=tuple(saved))

    def _split(self, block: str, linears: dict[str, nn.Linear]) -> tuple[list[str], str | None]:
        """The paths of the linears that read the block's input, and of the one that ends it."""
        output = next((leaf for leaf in linears if leaf in OUTPUTS), None)
        inputs = [
            leaf for leaf, one in linears.items() if leaf != output and one.in_features == self.config.hidden_size
        ]
        inputs.sort(key=lambda leaf: FUSED_ORDER.index(leaf) if leaf in FUSED_ORDER else len(FUSED_ORDER))
        *paths, last = (f"{block}.{leaf}".lstrip(".") for leaf in (*inputs, output))
        return paths, last if output and inputs else None

    def _column(self, paths: list[str], fused: str, spans: tuple[Span, ...]) -> Linear:
        members = tuple(self.blueprint.module_name(self.parts[path]) for path in paths)
        name = members[0] if len(members) == 1 else f"{members[0].rpartition('.')[0]}.{fused}"
        shape = (sum(span.size for span in spans), self.config.hidden_size)
        return Linear(name, "column", members, tuple(paths), shape, spans)

    def _row(self, path: str, span: Span) -> Linear:
        name = self.blueprint.module_name(self.parts[path])
        return Linear(name, "row", (name,), (path,), (self.parts[path].out_features, span.size), (span,))


def _state_values(mixer: Any) -> int:
    """Mamba's state, or the delta rule's, with the convolution's last inputs."""
    depth = getattr(mixer, "ssm_state_size", None) or getattr(mixer, "head_k_dim", 1)
    return int(mixer.conv1d.weight.numel() + mixer.conv1d.in_channels * depth) if hasattr(mixer, "conv1d") else 0

"""Import measurements recorded on cards: check them against the model, and read their ranges."""

import math
from collections.abc import Iterator
from pathlib import Path

from kiln.core.errors import InputError
from kiln.core.inc.module_names import ATTENTION_CLASSES, attention_node, cache_nodes, experts_node, linear_node
from kiln.core.inc.nodes import FUSED_ATTENTION, Nodes, leaf_name, local_experts
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer
from kiln.core.numerics.tensor_scales import tensor_maxabs
from kiln.core.quantization.ranges import ActivationRanges, Peaks

BF16_STEP = 2**-7


def recorded_ranges(architecture: Architecture, nodes: Nodes) -> ActivationRanges:
    """The ranges in `nodes`, which describe the whole model as one rank records it. Blocked modules have none."""
    peaks: Peaks = {}
    for layer in architecture.layers:
        sources = {(linear.name, "input"): linear_node(layer, linear) for linear in layer.linears}
        attention = (f"{attention_node(layer)}.{FUSED_ATTENTION}", *cache_nodes(layer))
        sources |= {(layer.attention, quantity): node for quantity, node in zip("qkv", attention, strict=True)}
        peaks |= {key: nodes[node].inputs[0] for key, node in sources.items() if node in nodes}
        product, q = nodes.get(f"{attention_node(layer)}.matmul_qk"), (layer.attention, "q")
        if layer.latent and product and q in peaks:
            peaks[q] = layer.latent.query_range(peaks[q], product.inputs[0])
        if layer.experts and (op := nodes.get(experts_node(layer.experts))):
            for expert, inner in enumerate(op.outputs[1:]):
                gate_up, down = layer.experts.matrices(expert)
                peaks |= {(gate_up, "input"): op.inputs[0], (down, "input"): inner}
    return ActivationRanges(peaks)


def with_current_names(nodes: Nodes, architecture: Architecture) -> Nodes:
    """Rename the nodes of older plugins. Before 0.24, vllm-gaudi had no `routed_experts` in its names."""
    older = {f"{experts.name}.moe_op": experts_node(experts) for experts in architecture.experts}
    moved = {old: new for layer in architecture.layers if layer.latent for old, new in _older_latent_names(layer)}
    renamed = {}
    for name, node in nodes.items():
        block, op, rest = moved.get(name, name).partition(".moe_op")
        renamed[older.get(block + op, block + op) + rest] = node
    return renamed


def _older_latent_names(layer: Layer) -> Iterator[tuple[str, str]]:
    """Pair the names of Intel's vllm-fork with today's. It had one module for latent attention, and one q_proj."""
    older = f"{layer.attention}.mla_attn.impl"
    for leaf in (*ATTENTION_CLASSES, "latent_cache_k"):
        yield f"{older}.{leaf}", f"{attention_node(layer)}.{leaf}"
    for linear in (linear for linear in layer.linears if linear.module.startswith("self_attn.")):
        if linear.kind != "replicated":
            yield f"{older}.{leaf_name(linear.name).replace('q_b_', 'q_')}", linear_node(layer, linear)
        elif len(linear.members) == 1:
            yield linear.members[0], linear_node(layer, linear)


def is_expert_parallel(ranks: list[Nodes], architecture: Architecture, folder: Path) -> bool:
    """Whether the ranks hold different experts. The model's own count decides."""
    held = local_experts(ranks[0])
    for experts in architecture.experts:
        if (op := experts_node(experts)) in held:
            if experts.count not in (held[op], held[op] * len(ranks)):
                raise InputError(
                    f"{folder} records {held[op]} experts on each of {len(ranks)} ranks, but the model has "
                    f"{experts.count}. Give the recordings of this model."
                )
            return held[op] != experts.count
    return False


def check_recording(nodes: Nodes, checkpoint: Checkpoint, selected: list[str], folder: Path) -> None:
    """Check that `nodes` are this whole model's. On a card, a missing node fails only when it is first called."""
    layers, remedy = checkpoint.architecture.layers, "Give the recordings of this model"
    if any(name.startswith(f"model.layers.{len(layers)}.") for name in nodes):
        raise InputError(f"{folder} records more layers than the model's {len(layers)}. {remedy}.")
    # Softmax is never called beside fused attention, and vLLM builds no head for some tied models.
    needed = [name for name in selected if leaf_name(name) not in ("softmax", HEAD)]
    if missing := [name for name in needed if name not in nodes]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the model's nodes, such as {missing[0]}. {remedy}, and as the recipe "
            "the QUANT_CONFIG that they were made with, so that the same modules are blocked."
        )
    # Every layer, since a fine-tune may have changed only some.
    linears = {linear_node(layer, linear): linear for layer in layers for linear in layer.linears}
    for name in (name for name in linears if name in nodes):
        recorded, actual = nodes[name].weight, tensor_maxabs(checkpoint.fused_weight(linears[name]))
        if recorded and not math.isclose(recorded, actual, rel_tol=BF16_STEP):
            raise InputError(
                f"{folder} was recorded from other weights: the largest in {name} is {recorded:.4g} there, and "
                f"{actual:.4g} in this checkpoint. {remedy}, or leave them out and give --data, so that Kiln "
                "measures it."
            )

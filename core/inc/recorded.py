"""Fit measurements recorded on cards to the model that they are said to describe."""

import math
from collections.abc import Iterator
from pathlib import Path

from kiln.core.errors import InputError
from kiln.core.inc.nodes import Nodes, leaf_name, local_experts
from kiln.core.inc.rank_nodes import ATTENTION_CLASSES
from kiln.core.models.architecture import HEAD, Architecture, Layer
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.numerics.tensor_scales import tensor_maxabs

BF16_STEP = 2**-7


def with_current_names(nodes: Nodes, architecture: Architecture) -> Nodes:
    older = {experts.older_node: experts.node for experts in architecture.experts}
    moved = {old: new for layer in architecture.layers if layer.latent for old, new in _older_latent_names(layer)}
    renamed = {}
    for name, node in nodes.items():
        block, op, rest = moved.get(name, name).partition(".moe_op")
        renamed[older.get(block + op, block + op) + rest] = node
    return renamed


def _older_latent_names(layer: Layer) -> Iterator[tuple[str, str]]:
    """Intel's vllm-fork kept nearly all of latent attention in one module, and called either query matrix q_proj."""
    older = f"{layer.attention}.mla_attn.impl"
    for leaf in (*ATTENTION_CLASSES, "latent_cache_k"):
        yield f"{older}.{leaf}", f"{layer.attention_node}.{leaf}"
    for linear in (linear for linear in layer.linears if linear.module.startswith("self_attn.")):
        if linear.kind != "replicated":
            yield f"{older}.{leaf_name(linear.node).replace('q_b_', 'q_')}", linear.node
        elif len(linear.members) == 1:
            yield linear.members[0], linear.node


def is_expert_parallel(ranks: list[Nodes], architecture: Architecture, folder: Path) -> bool:
    """Whether the ranks hold different experts. The model's own count settles it."""
    held = local_experts(ranks[0])
    for experts in architecture.experts:
        if experts.node in held:
            if experts.count not in (held[experts.node], held[experts.node] * len(ranks)):
                raise InputError(
                    f"{folder} records {held[experts.node]} experts on each of {len(ranks)} ranks, but the model has "
                    f"{experts.count}. Give the recordings of this model."
                )
            return held[experts.node] != experts.count
    return False


def check_recording(nodes: Nodes, checkpoint: Checkpoint, selected: list[str], folder: Path) -> None:
    """`nodes` describes the whole model. On a card, a missing node fails only when its module is first called."""
    layers, cure = checkpoint.architecture.layers, "Give the recordings of this model"
    if any(name.startswith(f"model.layers.{len(layers)}.") for name in nodes):
        raise InputError(f"{folder} records more layers than the model's {len(layers)}. {cure}.")
    # Softmax is never called beside fused attention, and vLLM builds no head for some tied models.
    needed = [name for name in selected if leaf_name(name) not in ("softmax", HEAD)]
    if missing := [name for name in needed if name not in nodes]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the model's nodes, such as {missing[0]}. {cure}, and as the recipe "
            "the QUANT_CONFIG that they were made with, so that the same modules are blocked."
        )
    # Every layer, since a fine-tune may have changed only some.
    for linear in (linear for layer in layers for linear in layer.linears if linear.node in nodes):
        recorded, actual = nodes[linear.node].weight, tensor_maxabs(checkpoint.fused_weight(linear))
        if recorded and not math.isclose(recorded, actual, rel_tol=BF16_STEP):
            raise InputError(
                f"{folder} was recorded from other weights: the largest in {linear.node} is {recorded:.4g} there, and "
                f"{actual:.4g} in this checkpoint. {cure}, or leave them out and give --data, so that Kiln measures it."
            )

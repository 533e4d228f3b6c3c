"""Translate the checkpoint's names for a model's modules to those of vllm-gaudi's nodes and classes, and back."""

from kiln.core.inc.nodes import FUSED_ATTENTION, leaf_name
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.layers import Experts, Layer, Linear

ATTENTION_CLASSES = {
    "matmul_qk": "Matmul",
    "softmax": "Softmax",  # listed, but never called beside fused attention, so it has no node
    "matmul_av": "Matmul",
    "batch2block_matmul": "B2BMatmul",
    "block2batch_matmul": "B2BMatmul",
    "k_cache": "VLLMKVCache",
    "v_cache": "VLLMKVCache",
    FUSED_ATTENTION: "ModuleFusedSDPA",
}
EXPERT_LISTS = ("w13_list", "w2_list")  # in the order of `Experts.matrices`
_LINEAR_CLASSES = {  # by kind, and by how many outputs are fused
    ("column", 1): "ColumnParallelLinear",
    ("column", 2): "MergedColumnParallelLinear",
    ("column", 3): "QKVParallelLinear",
    ("row", 1): "RowParallelLinear",
    ("router", 1): "ReplicatedLinear",
    ("replicated", 1): "ReplicatedLinear",
    ("replicated", 2): "DeepSeekV2FusedQkvAProjLinear",
}


def linear_node(layer: Layer, linear: Linear) -> str:
    if layer.experts and linear.kind == "router" and linear.name.endswith(".router.layer"):
        return f"{layer.experts.block}.gate"
    if layer.latent and linear.name.startswith(f"{layer.attention}."):
        owner = attention_node(layer) if linear.is_absorbed else f"{layer.attention}.mla_attn"
        return f"{owner}.{leaf_name(linear.name)}"
    return linear.name


def experts_node(experts: Experts) -> str:
    return f"{experts.name}.routed_experts.moe_op"


def attention_node(layer: Layer) -> str:
    return f"{layer.attention}.{'mla_attn.mla_attn' if layer.latent else 'attn'}.impl"


def cache_nodes(layer: Layer) -> tuple[str, str]:
    """The nodes that hold the keys and the values. Latent attention has one for both."""
    keys, values = ("latent_cache_k",) * 2 if layer.latent else ("k_cache", "v_cache")
    return f"{attention_node(layer)}.{keys}", f"{attention_node(layer)}.{values}"


def vllm_names(architecture: Architecture) -> dict[str, str]:
    """Kiln's name -> vLLM's, for each linear, each layer's experts, and each expert's matrices.

    Whatever is shown to users goes through this, since allow and block lists are written in vLLM's names.
    """
    names = {linear.name: linear_node(layer, linear) for layer in architecture.layers for linear in layer.linears}
    for experts in architecture.experts:
        names[experts.name] = node = experts_node(experts)
        for expert in range(experts.count):
            names |= zip(experts.matrices(expert), (f"{node}.{group}.{expert}" for group in EXPERT_LISTS), strict=True)
    return names


def checkpoint_names(architecture: Architecture) -> dict[str, str]:
    """vLLM's name -> Kiln's. Version 1 of Kiln's files used the former."""
    names = {node: name for name, node in vllm_names(architecture).items()}
    return names | {attention_node(layer): layer.attention for layer in architecture.attention_layers}


def model_modules(architecture: Architecture, expert_ranks: int = 1) -> dict[str, str]:
    """Node -> class of every module that INC could quantize on one rank, when `expert_ranks` share the experts."""
    modules: dict[str, str] = {}
    for layer in architecture.layers:
        modules |= {linear_node(layer, linear): _linear_class(layer, linear) for linear in layer.linears}
        caches = dict(zip(("k_cache", "v_cache"), cache_nodes(layer), strict=True))
        for leaf, name in ATTENTION_CLASSES.items() if layer.attention else ():
            modules[caches.get(leaf, f"{attention_node(layer)}.{leaf}")] = name
        if experts := layer.experts:
            node, local = experts_node(experts), range(experts.count // expert_ranks)
            modules[node] = "VllmMixtureOfExpertsOp"
            modules |= {f"{node}.{group}.{expert}": "MoeMatmul" for group in EXPERT_LISTS for expert in local}
    # vLLM builds no head for some tied models. INC ignores a spare node, but fails on a missing one.
    return modules | {HEAD: "ParallelLMHead"}


def _linear_class(layer: Layer, linear: Linear) -> str:
    if layer.latent and linear.kind == "router":
        return "GateLinear"
    return _LINEAR_CLASSES[linear.kind, min(len(linear.spans), 3)]

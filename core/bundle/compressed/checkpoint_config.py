"""The bundle's config.json: the source's, with a compressed-tensors `quantization_config`."""

from collections.abc import Sequence
from typing import Any

from kiln.core.bundle.compressed.loader_guards import guarded_cache_scheme
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.quantization.scheme import KEPT_BLOCK, Scheme


def bundle_config(architecture: Architecture, scheme: Scheme, unquantized: Sequence[str] = ()) -> dict[str, Any]:
    """`unquantized` are the modules that the source left so, for a scheme that keeps the source."""
    method = scheme.method
    group = {
        "targets": ["Linear"],
        "weights": _fp8("channel" if method.per_row else "tensor"),
        "input_activations": _fp8("token", dynamic=True) if method.dynamic else _fp8("tensor"),
    }
    if scheme.keeps_source:
        group["weights"] = _fp8("block") | {"block_structure": list(KEPT_BLOCK)}
        group["input_activations"] = _fp8("group", dynamic=True) | {"group_size": KEPT_BLOCK[1]}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(dict.fromkeys([*_ignored(architecture, scheme), *unquantized])),
        "kv_cache_scheme": guarded_cache_scheme(_fp8("tensor"), architecture) if scheme.kv_cache == "fp8" else None,
    }
    if scheme.target == "gaudi2":
        # Tells vllm-gaudi that the values already fit in 240. The tensors themselves are e4m3fn.
        quantization["fp8_dtype_flavor"] = "float8_e4m3fnuz"
    return architecture.raw_config | {"quantization_config": quantization}


def _fp8(strategy: str, dynamic: bool = False) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, "dynamic": dynamic}


def _ignored(architecture: Architecture, scheme: Scheme) -> list[str]:
    quantized = {linear.node for linear in scheme.linears(architecture)}
    quantized |= {experts.node for experts in scheme.experts(architecture)}
    names = [HEAD]
    for layer in architecture.layers:
        for linear in (linear for linear in layer.linears if linear.node not in quantized):
            # A router has another name in the checkpoint, in vLLM and in transformers.
            aliases = (linear.node, f"{layer.name}.{linear.module}") if linear.kind == "router" else ()
            names += [*linear.members, *aliases]
        if layer.experts and layer.experts.node not in quantized:
            names.append("re:" + f"{layer.experts.block}.experts".replace(".", r"\.") + ".*")
    if not scheme.keeps_source:
        names += [rf"re:model\.layers\.{index}\..*" for index in architecture.draft_layers]
    return names

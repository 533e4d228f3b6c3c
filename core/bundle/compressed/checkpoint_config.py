"""The bundle's config.json: the source's, with a compressed-tensors `quantization_config`."""

from typing import Any

from kiln.core.bundle.compressed.loader_guards import guarded_cache_scheme
from kiln.core.inc.module_names import linear_node
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.layers import Experts, Linear
from kiln.core.quantization.scheme import Scheme


def rounded_config(architecture: Architecture, scheme: Scheme) -> dict[str, Any]:
    """The config for weights that Kiln rounds. It leaves draft layers alone."""
    weights = fp8_args("channel" if scheme.method.per_row else "tensor")
    inputs = fp8_args("token", dynamic=True) if scheme.method.dynamic else fp8_args("tensor")
    ignore = ignored_modules(architecture, scheme.linears(architecture), scheme.experts(architecture))
    ignore += [rf"re:model\.layers\.{index}\..*" for index in architecture.draft_layers]
    return bundle_config(architecture, scheme, weights, inputs, ignore)


def bundle_config(
    architecture: Architecture, scheme: Scheme, weights: dict[str, Any], inputs: dict[str, Any], ignore: list[str]
) -> dict[str, Any]:
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
        "ignore": list(dict.fromkeys(ignore)),
        "kv_cache_scheme": guarded_cache_scheme(fp8_args("tensor"), architecture) if scheme.kv_cache == "fp8" else None,
    }
    if scheme.target == "gaudi2":
        # Tells vllm-gaudi that the values already fit in 240. The tensors themselves are e4m3fn.
        quantization["fp8_dtype_flavor"] = "float8_e4m3fnuz"
    return architecture.raw_config | {"quantization_config": quantization}


def fp8_args(strategy: str, dynamic: bool = False) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, "dynamic": dynamic}


def ignored_modules(architecture: Architecture, linears: list[Linear], experts: list[Experts]) -> list[str]:
    """The `ignore` list that leaves all modules but these unquantized."""
    quantized = {linear.name for linear in linears} | {some.name for some in experts}
    names = [HEAD]
    for layer in architecture.layers:
        for linear in (linear for linear in layer.linears if linear.name not in quantized):
            # A router has another name in the checkpoint, in vLLM and in transformers.
            aliases = (linear_node(layer, linear), f"{layer.name}.{linear.module}") if linear.kind == "router" else ()
            names += [*linear.members, *aliases]
        if layer.experts and layer.experts.name not in quantized:
            names.append("re:" + layer.experts.name.replace(".", r"\.") + ".*")
    return names

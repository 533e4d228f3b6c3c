"""The bundle's config.json: the source's, with a compressed-tensors `quantization_config`."""

import re
from typing import Any

from torch import nn

from kiln.core.bundle.compressed.loader_guards import guarded_cache_scheme
from kiln.core.inc.module_names import linear_node
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.layers import Experts, Layer, Linear
from kiln.core.quantization.formats.fp8 import Fp8, fp8_args
from kiln.core.quantization.scheme import Scheme


def rounded_config(architecture: Architecture, scheme: Scheme) -> dict[str, Any]:
    """The config for weights that Kiln rounds. It leaves draft layers alone."""
    ignore = ignored_modules(architecture, scheme.linears(architecture), scheme.experts(architecture))
    ignore += [f"re:{pattern}" for pattern in architecture.draft_patterns]
    if len(formats := scheme.formats) == 1:
        return bundle_config(architecture, scheme, [{"targets": ["Linear"], **next(iter(formats)).config()}], ignore)
    groups = [
        {"targets": _targets(architecture, modules), "format": form.packing, **form.config()}
        for form, modules in formats.items()
    ]
    return bundle_config(architecture, scheme, groups, ignore)


def bundle_config(
    architecture: Architecture, scheme: Scheme, groups: list[dict[str, Any]], ignore: list[str]
) -> dict[str, Any]:
    packings = [form.packing for form in scheme.formats] or [Fp8.packing]
    quantization = {
        "quant_method": "compressed-tensors",
        "format": packings[0] if len(packings) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignore)),
        "kv_cache_scheme": guarded_cache_scheme(fp8_args("tensor"), architecture) if scheme.kv_cache == "fp8" else None,
    }
    if scheme.target == "gaudi2":
        # Tells vllm-gaudi that the values already fit in 240. The tensors themselves are e4m3fn.
        quantization["fp8_dtype_flavor"] = "float8_e4m3fnuz"
    return architecture.raw_config | {"quantization_config": quantization}


def _targets(architecture: Architecture, modules: frozenset[str]) -> list[str]:
    """These modules, by their names in the checkpoint, in vLLM and in transformers."""
    names, blueprint = [], architecture.blueprint
    for layer, module in zip(architecture.layers, blueprint.layers, strict=True):
        for linear in (linear for linear in layer.linears if linear.name in modules):
            names += [*linear.members, linear.name, *(blueprint.paths[module.get_submodule(p)] for p in linear.modules)]
        if layer.experts and layer.experts.name in modules:
            names.append(experts_pattern(architecture, layer))
    return list(dict.fromkeys(names))


def ignored_modules(architecture: Architecture, linears: list[Linear], experts: list[Experts]) -> list[str]:
    """The `ignore` list that leaves all modules but these unquantized."""
    quantized = {linear.name for linear in linears} | {some.name for some in experts}
    blueprint, names = architecture.blueprint, [HEAD, architecture.head]
    for layer, module in zip(architecture.layers, blueprint.layers, strict=True):
        rounded = {path for linear in layer.linears if linear.name in quantized for path in linear.modules}
        for linear in (linear for linear in layer.linears if linear.name not in quantized):
            # A router has another name in the checkpoint, in vLLM and in transformers.
            aliases = (linear_node(layer, linear), f"{layer.name}.{linear.module}") if linear.kind == "router" else ()
            names += [*linear.members, *aliases]
            if linear.members[0].endswith(".q_proj") and not layer.latent:  # vLLM wants all three, had or not
                names += [f"{layer.attention}.{part}_proj" for part in "kv"]
        for path, part in module.named_modules():
            if isinstance(part, nn.Linear) and path not in rounded:
                names += [blueprint.module_name(part), blueprint.paths[part]]
        if layer.state_values:  # vLLM renames the mixer of some families, and fuses or splits its input
            names.append(rf"re:.*layers\.{layer.index}\.\w+\.(in|out)_proj.*")
        if layer.experts and layer.experts.name not in quantized:
            names.append(experts_pattern(architecture, layer))
    beside = (part for part in blueprint.decoder.children() if isinstance(part, nn.Linear))
    names += [name for part in beside for name in (blueprint.module_name(part), blueprint.paths[part])]
    # Within a tower, vLLM has names of its own.
    towers = (blueprint.paths[tower].rpartition(".")[2] for tower in blueprint.towers())
    return names + [rf"re:(.*\.)?{tower}(\..*)?$" for tower in towers]


def experts_pattern(architecture: Architecture, layer: Layer) -> str:
    """The entry of `ignore` or `targets` for a layer's experts. What precedes the layers differs between loaders."""
    assert layer.experts
    if architecture.family.has_nodes:
        return f"re:{re.escape(layer.experts.name)}.*"
    return rf"re:.*layers\.{layer.index}\.(\w+\.)?experts.*"

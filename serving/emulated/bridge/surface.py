"""Offer the bridge under the names that vllm-gaudi imports."""

import enum
import os
import sys
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch._dynamo

from . import card, device, fused, operators

DeviceType = enum.Enum("DeviceType", "synDeviceGaudi2 synDeviceGaudi3")


def _nothing(*_: Any, **__: Any) -> None:
    """A CPU has finished each operation when it returns."""


def _missing(name: str, *_: Any, **__: Any) -> None:
    card.lacks(name)


class _Stream:
    wait_stream = synchronize = record = _nothing


MODULES: dict[str, dict[str, Any]] = {
    "core": dict.fromkeys(("mark_step", "hpu_initialize", "hpu_inference_set_env"), _nothing),
    "hpu": {
        **dict.fromkeys(("Stream", "Event", "current_stream"), _Stream),
        "stream": nullcontext,
        "synchronize": _nothing,
        "current_device": lambda: 0,
        # Only Intel Neural Compressor needs to hear yes. Torch and transformers then take paths of their own.
        "is_available": lambda: "QUANT_CONFIG" in os.environ,
        "mem_get_info": lambda *_: (card.CACHE_BYTES, card.CACHE_BYTES),
        "wrap_in_hpu_graph": partial(_missing, "lazy mode"),
    },
    "hpu.random": {"manual_seed_all": _nothing},
    "hpex": {},
    "hpex.kernels": {
        name: getattr(fused, name)
        for name in ("FusedSDPA", "fp8_fused_sdpa", "RotaryPosEmbeddingMode", "apply_rotary_pos_emb")
    },
    "hpex.normalization": {"FusedRMSNorm": fused.FusedRMSNorm},
    "internal": {},
    "internal.bridge_config": {"env_setting": lambda *_: nullcontext()},
    "utils": {},
    "utils.internal": {"is_lazy": lambda: False},
    "utils.experimental": {
        "synDeviceType": DeviceType,
        **dict.fromkeys(("_set_is_dynamic_quantization", "_set_scale_attributes"), _nothing),  # hints to the compiler
        "_get_device_type": lambda: DeviceType[f"synDevice{card.GENERATION.capitalize()}"],
    },
}


def install(package: str) -> None:
    for path, members in MODULES.items():
        parent, _, name = f"{package}.{path}".rpartition(".")
        module = sys.modules[f"{package}.{path}"] = ModuleType(f"{package}.{path}")
        vars(module).update(members, __path__=[])
        setattr(sys.modules[parent], name, module)
    vars(sys.modules[package])["torch"] = torch  # the plugin imports it from there
    torch._register_device_module("hpu", sys.modules[f"{package}.hpu"])
    torch._dynamo.register_backend(lambda graph, *_, **__: graph.forward, name="hpu_backend")
    for operator in operators.OPERATORS:
        setattr(torch.ops.hpu, operator.__name__, operator)
        vars(operator).update(dict.fromkeys(operators.OVERLOADS.get(operator, ()), operator))
    for name in operators.MISSING:
        setattr(torch.ops.hpu, name, partial(_missing, f"torch.ops.hpu.{name}"))
    device.take_over()

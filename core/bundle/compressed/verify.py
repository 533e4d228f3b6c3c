"""Check a compressed-tensors bundle whose hashes hold: it is complete, and every scale is sane."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kiln.core.bundle.compressed.checkpoint_config import experts_pattern
from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.models.architecture import Architecture
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.progress import Progress

FP8 = "F8_E4M3"


def find_tensor_problems(bundle: Path, manifest: Manifest, progress: Progress) -> list[str]:
    config = read_json_object(bundle / "config.json")
    quantization = config.pop("quantization_config")
    architecture = Architecture(config)
    inspector = _Inspector(TensorFiles(bundle), manifest, quantization)

    ends = filter(None, (architecture.embedding, architecture.final_norm, not architecture.tied and architecture.head))
    problems = [f"{name}.weight is missing" for name in ends if f"{name}.weight" not in inspector.tensors.info]
    groups = [linear.members for layer in architecture.layers for linear in layer.linears]
    for layer in architecture.layers:
        if (experts := layer.experts) and experts_pattern(architecture, layer) not in quantization["ignore"]:
            members = [experts.members(expert) for expert in range(experts.count)]
            groups += [names[:-1] for names in members] + [names[-1:] for names in members]
    for done, group in enumerate(groups):
        progress(done, len(groups), "matrices")
        problems += inspector.check_group(group)
    if quantization["kv_cache_scheme"]:
        # vLLM silently takes 1.0 for a cache scale that is missing.
        for layer in architecture.attention_layers:
            for quantity in "qkv":
                problems += inspector.check_scale(f"{layer.attention}.{quantity}_scale", (1,), activation=True)
    return problems


class _Inspector:
    def __init__(self, tensors: TensorFiles, manifest: Manifest, quantization: dict[str, Any]) -> None:
        self.tensors = tensors
        self.device = DEVICES[manifest.target]
        assert manifest.scale_method, "Kiln made this kind"
        self.method = SCALE_METHODS[manifest.scale_method]
        self.block = quantization["config_groups"]["group_0"]["weights"].get("block_structure")
        self.ignored = set(quantization["ignore"])
        self.largest_code = int(torch.tensor(self.device.fp8_max).to(torch.float8_e4m3fn).view(torch.uint8))

    def check_group(self, members: tuple[str, ...]) -> list[str]:
        problems = [problem for member in members for problem in self._check_member(member)]
        if problems or members[0] in self.ignored:
            return problems
        shared = {"weight_scale": not self.method.per_row, "input_scale": not self.method.dynamic}
        return [
            f"{' and '.join(members)} are fused, but differ in {kind}"
            for kind, is_shared in shared.items()
            if is_shared and len({float(self.tensors.read(f"{member}.{kind}")) for member in members}) > 1
        ]

    def check_scale(self, name: str, shape: tuple[int, ...], activation: bool) -> Iterator[str]:
        info = self.tensors.info.get(name)
        if info is None:
            yield f"{name} is missing"
            return
        if (info.dtype, info.shape) != ("F32", shape):
            yield f"{name} is {info.dtype} {list(info.shape)}, not F32 {list(shape)}"
            return
        scale = self.tensors.read(name)
        rounding = self.method.activation if activation else self.method.weight
        if not (scale.isfinite() & (scale > 0)).all():
            yield f"{name} is not a positive, finite number"
        elif rounding == "hw_aligned" and float(scale) not in self.device.aligned_scales:
            yield f"{name} is {float(scale):g}, which is not aligned on {self.device.label}"

    def _check_member(self, member: str) -> Iterator[str]:
        name = f"{member}.weight"
        info = self.tensors.info.get(name)
        if info is None:
            yield f"{name} is missing"
        elif (info.dtype == FP8) == (member in self.ignored):
            yield f"{name} is stored as {info.dtype}, against what config.json says"
        elif info.dtype == FP8:
            # Without its sign bit, a code's order is its magnitude's; NaN is the last code.
            if int((self.tensors.read(name).view(torch.uint8) & 0x7F).max()) > self.largest_code:
                yield f"{name} holds NaN, or a value above {self.device.fp8_max:g}"
            shape: tuple[int, ...] = (info.shape[0], 1) if self.method.per_row else (1,)
            if self.block:
                shape = tuple(-(-size // side) for size, side in zip(info.shape, self.block, strict=True))
            yield from self.check_scale(f"{member}.weight_scale", shape, activation=False)
            if not self.method.dynamic:
                yield from self.check_scale(f"{member}.input_scale", (1,), activation=True)

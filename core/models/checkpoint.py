"""A source checkpoint: its architecture joined to its tensors."""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from kiln.core.checkpoint.files import companions_in, read_json_object
from kiln.core.checkpoint.fp8_source import DequantizedTensors, check_source_quantization, source_block
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.checkpoint.tokenizer import read_tokenizer
from kiln.core.errors import InputError
from kiln.core.models.architecture import EMBEDDING, HEAD, Architecture
from kiln.core.models.layers import Experts, Linear

QUANTIZATION = "quantization_config"
SOURCE_DTYPES = ("BF16", "F16", "F32")


def source_architecture(raw_config: dict[str, Any]) -> Architecture:
    """Describe the model as Kiln reads it, where an FP8 source counts as BF16."""
    if quantization := raw_config.get(QUANTIZATION):
        check_source_quantization(quantization)
    plain = {key: value for key, value in raw_config.items() if key != QUANTIZATION}
    return Architecture(plain, source_block(quantization) if quantization else None)


def read_architecture(folder: Path) -> Architecture:
    return source_architecture(read_json_object(folder / "config.json"))


class Checkpoint:
    """A model's folder, with its tensors checked against its config."""

    context: int | None = None  # the served limit, by which vLLM chooses LongRoPE's factors

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        raw_config = read_json_object(folder / "config.json")
        self.architecture = source_architecture(raw_config)
        self.is_fp8 = bool(raw_config.get(QUANTIZATION))
        self.tensors = DequantizedTensors(folder, raw_config[QUANTIZATION]) if self.is_fp8 else TensorFiles(folder)
        self._check_shapes()

    def served_at(self, context: int | None) -> Self:
        served = copy.copy(self)
        served.context = context
        return served

    @property
    def companions(self) -> list[str]:
        return companions_in(self.folder)

    @property
    def files(self) -> list[str]:
        """Every file that Kiln reads."""
        return ["config.json", *self.tensors.files, *self.companions]

    @property
    def head_weight(self) -> str:
        return f"{EMBEDDING if self.architecture.tied else HEAD}.weight"

    def fused_weight(self, linear: Linear) -> Tensor:
        parts = [self.tensors.read(f"{member}.weight") for member in linear.members]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def expert_gate_up(self, experts: Experts, expert: int) -> Tensor:
        """One expert's gate weight over its up weight: [2 * width, hidden]."""
        if self._stacks(experts):
            return self.tensors.read_rows(expert_tensors(experts)[0], expert, expert + 1)[0]
        return torch.cat([self.tensors.read(f"{member}.weight") for member in experts.members(expert)[:2]])

    def expert_down(self, experts: Experts, expert: int) -> Tensor:
        """One expert's down weight: [hidden, width]."""
        if self._stacks(experts):
            return self.tensors.read_rows(expert_tensors(experts)[1], expert, expert + 1)[0]
        return self.tensors.read(f"{experts.members(expert)[2]}.weight")

    def load_tokenizer(self) -> Any:
        return read_tokenizer(self.folder, str(self.folder))

    def _stacks(self, experts: Experts) -> bool:
        """Whether the experts lie in two tensors. A bundle may store one by one those that its source stacks."""
        return bool(experts.names.stacked) and expert_tensors(experts)[0] in self.tensors.info

    def _check_shapes(self) -> None:
        hidden = self.architecture.hidden
        self._expect([f"{EMBEDDING}.weight"], (self.architecture.config.vocab_size, hidden))
        self._expect([self.head_weight], (self.architecture.config.vocab_size, hidden))
        for layer in self.architecture.layers:
            for linear in layer.linears:
                self._expect([f"{member}.weight" for member in linear.members], linear.shape)
        for experts in self.architecture.experts:
            names = expert_tensors(experts)
            if experts.names.stacked:
                self._expect(names[:1], (experts.count, 2 * experts.width, hidden))
                self._expect(names[1:], (experts.count, hidden, experts.width))
                continue
            for first in range(0, len(names), 3):
                self._expect(names[first : first + 2], (2 * experts.width, hidden))
                self._expect([names[first + 2]], (hidden, experts.width))

    def _expect(self, names: list[str], shape: tuple[int, ...]) -> None:
        """Check that the tensors, joined along their rows, have this shape."""
        infos = [self.tensors.describe(name) for name in names]
        for name, info in zip(names, infos, strict=True):
            if info.dtype not in SOURCE_DTYPES:
                raise InputError(
                    f"{name} is stored as {info.dtype}, which config.json does not explain. "
                    "Give the model's BF16, FP16 or FP32 original."
                )
        if any(info.shape[1:] != shape[1:] for info in infos) or sum(info.shape[0] for info in infos) != shape[0]:
            found = " + ".join(str(list(info.shape)) for info in infos)
            raise InputError(
                f"{' + '.join(names)} has shape {found}, but config.json implies {list(shape)}. "
                f"The config and the weights in {self.folder} must come from the same model."
            )


def expert_tensors(experts: Experts) -> list[str]:
    """The names under which the source stores a layer's experts."""
    if experts.names.stacked:
        return [f"{experts.block}.{name}.weight" for name in experts.names.stacked]
    return [f"{member}.weight" for expert in range(experts.count) for member in experts.members(expert)]

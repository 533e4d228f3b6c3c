"""A source checkpoint: its architecture joined to its tensors."""

import copy
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from kiln.core.checkpoint.files import companions_in, read_json_object
from kiln.core.checkpoint.fp8_source import check_source_quantization, dequantized, source_block
from kiln.core.checkpoint.int4_source import UnpackedTensors, has_four_bits
from kiln.core.checkpoint.tensors import TensorFiles, Tensors
from kiln.core.checkpoint.tokenizer import read_tokenizer
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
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
    """Also of a checkpoint in 4 bits, which is no source."""
    config = read_json_object(folder / "config.json")
    if isinstance(quantization := config.get(QUANTIZATION), dict) and has_four_bits(quantization):
        del config[QUANTIZATION]
    return source_architecture(config)


class Checkpoint:
    """A model's folder, with its tensors checked against its config."""

    context: int | None = None  # the served limit, by which vLLM chooses LongRoPE's factors

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        raw_config = read_json_object(folder / "config.json")
        self.architecture = read_architecture(folder)
        self.is_fp8 = bool(quantization := raw_config.get(QUANTIZATION, {}))
        read = UnpackedTensors if self.is_fp8 and has_four_bits(quantization) else dequantized
        self.tensors = read(folder, quantization) if self.is_fp8 else TensorFiles(folder)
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
        return f"{self.architecture.embedding if self.architecture.tied else self.architecture.head}.weight"

    def fused_weight(self, linear: Linear) -> Tensor:
        parts = [self.tensors.read(f"{member}.weight") for member in linear.members]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def expert_gate_up(self, experts: Experts, expert: int) -> Tensor:
        """One expert's gate weight over its up weight: [2 * width, hidden]. Without a gate, [width, hidden]."""
        if is_stacked(self.tensors, experts):
            return self._from_stack(experts, experts.stacked[0], expert)
        return torch.cat([self.tensors.read(f"{member}.weight") for member in experts.members(expert)[:-1]])

    def expert_down(self, experts: Experts, expert: int) -> Tensor:
        """One expert's down weight: [hidden, width]."""
        if is_stacked(self.tensors, experts):
            return self._from_stack(experts, experts.stacked[1], expert)
        return self.tensors.read(f"{experts.members(expert)[-1]}.weight")

    def load_tokenizer(self) -> Any:
        return read_tokenizer(self.folder, str(self.folder))

    def _from_stack(self, experts: Experts, name: str, expert: int) -> Tensor:
        matrix = self.tensors.read_rows(name, expert, expert + 1)[0]
        return matrix.T.contiguous() if is_transposed(self.tensors, experts) else matrix

    def _check_shapes(self) -> None:
        for name in (f"{self.architecture.embedding}.weight", self.head_weight):
            self._expect([name], tuple(self.architecture.blueprint.embedding.weight.shape))
        for layer in self.architecture.layers:
            for linear in layer.linears:
                self._expect([f"{member}.weight" for member in linear.members], linear.shape)
        for experts in self.architecture.experts:
            shapes = (sum(experts.first_rows), experts.hidden), (experts.hidden, experts.width)
            stacks = experts.stacked if is_stacked(self.tensors, experts) else ()
            for name, shape in zip(stacks, shapes, strict=False):
                self._expect([name], (experts.count, *(shape[::-1] if is_transposed(self.tensors, experts) else shape)))
            for expert in range(0 if stacks else experts.count):
                *first, down = (f"{member}.weight" for member in experts.members(expert))
                self._expect(first, shapes[0])
                self._expect([down], shapes[1])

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


def is_stacked(tensors: Tensors, experts: Experts) -> bool:
    """Whether the experts lie in two tensors. Quantized checkpoints hold one by one those that their sources stack."""
    return bool(experts.stacked) and f"{experts.members(0)[0]}.weight" not in tensors.info


def is_transposed(tensors: Tensors, experts: Experts) -> bool:
    """Whether the stacks are [experts, in, out]. Of gated experts, at most one of the two is square."""
    shapes = [tensors.describe(name).shape[1:] for name in experts.stacked]
    return shapes == [(experts.hidden, sum(experts.first_rows)), (experts.width, experts.hidden)]


def expert_tensors(experts: Experts) -> list[str]:
    """The names under which a source may store a layer's experts: their stacks, and then one by one."""
    return [*experts.stacked, *(f"{one}.weight" for expert in range(experts.count) for one in experts.members(expert))]

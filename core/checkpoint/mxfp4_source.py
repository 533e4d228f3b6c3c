"""gpt-oss as it is published, whose experts are MXFP4. Each of their values is one of BF16's too."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.errors import InputError
from kiln.kernels.mxfp4 import GROUP, dequantize_mxfp4


class WidenedExperts(TensorFiles):
    """Codes [experts, out, groups, 16] and scales [experts, out, groups] appear as BF16 [experts, in, out]."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._stored = TensorFiles(folder)
        for name in [name.removesuffix("_blocks") for name in self.info if name.endswith("_blocks")]:
            scales, codes = self.describe(f"{name}_scales"), self.info.pop(f"{name}_blocks")
            if codes.dtype != "U8" or len(scales.shape) != 3 or codes.shape != (*scales.shape, GROUP // 2):
                raise InputError(f"{name}_blocks and its scales are not MXFP4. Give the model in BF16.")
            shape = (scales.shape[0], scales.shape[2] * GROUP, scales.shape[1])
            self.info[name] = replace(codes, dtype="BF16", shape=shape, nbytes=2 * math.prod(shape))
            del self.info[f"{name}_scales"]

    def read_rows(self, name: str, start: int, stop: int | None) -> Tensor:
        if name in self._stored.info:
            return self._stored.read_rows(name, start, stop)
        codes, scales = (self._stored.read_rows(f"{name}_{part}", start, stop) for part in ("blocks", "scales"))
        widened = torch.empty(len(codes), *self.info[name].shape[1:], dtype=torch.bfloat16)
        for expert, matrix in enumerate(widened):
            matrix.copy_(dequantize_mxfp4(codes[expert].flatten(1), scales[expert]).T)
        return widened

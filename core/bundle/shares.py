"""How much of a bundle is in FP8 and how much in 4 bits, counted from its own files."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from kiln.core.checkpoint.files import weight_files
from kiln.core.checkpoint.tensors import TensorFiles, TensorInfo
from kiln.kernels.int4 import PER_WORD

LAYERS = re.compile(r"\D+\.(?=\d+\.)")  # what stands before a layer's number


@dataclass(frozen=True)
class Shares:
    """Of the weights in the layers' matrices, so without the embedding and the head. None where there is none."""

    fp8: float | None = None
    int4: float | None = None

    @property
    def described(self) -> dict[str, str]:
        """By the format's label. A share is never rounded to all or none."""
        shares = {label: share for label, share in (("FP8", self.fp8), ("4 bits", self.int4)) if share}
        return {
            label: ("100%" if share == 1 else f"{min(max(share, 0.001), 0.999):.1%}")
            + " of the weights in the layers' matrices"
            for label, share in shares.items()
        }


def count_shares(bundle: Path) -> Shares:
    infos = TensorFiles(bundle).info if weight_files(bundle) else {}
    matrices = {
        name: info
        for name, info in infos.items()
        if name.endswith((".weight", ".weight_packed", "_proj")) and len(info.shape) > 1
    }
    rounded = [name for name, info in matrices.items() if info.dtype in ("F8_E4M3", "I32")]
    layers = tuple({found[0] for name in rounded if (found := LAYERS.match(name))})
    inside = [info for name, info in matrices.items() if name.startswith(layers)]
    counts = [sum(_weights(info) for info in inside if info.dtype == dtype) for dtype in ("F8_E4M3", "I32")]
    return Shares(*(count / sum(map(_weights, inside)) if count else None for count in counts))


def _weights(info: TensorInfo) -> int:
    return math.prod(info.shape) * (PER_WORD if info.dtype == "I32" else 1)

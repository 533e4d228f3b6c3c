"""How much of a bundle is in FP8, counted from its own files."""

import math
import re
from pathlib import Path

from kiln.core.checkpoint.files import weight_files
from kiln.core.checkpoint.tensors import TensorFiles

LAYERS = re.compile(r"\D+\.(?=\d+\.)")  # what stands before a layer's number


def fp8_share(bundle: Path) -> float | None:
    """Of the weights in the layers' matrices, so without the embedding and the head. None for other formats."""
    infos = TensorFiles(bundle).info if weight_files(bundle) else {}
    layers = {found[0] for name, info in infos.items() if info.dtype == "F8_E4M3" and (found := LAYERS.match(name))}
    matrices = [
        info
        for name, info in infos.items()
        if name.startswith(tuple(layers)) and name.endswith((".weight", "_proj")) and len(info.shape) > 1
    ]
    in_fp8 = sum(math.prod(info.shape) for info in matrices if info.dtype == "F8_E4M3")
    return in_fp8 / sum(math.prod(info.shape) for info in matrices) if in_fp8 else None


def describe_share(share: float) -> str:
    """Never rounded to all or none."""
    percent = "100%" if share == 1 else f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{percent} of the weights in the layers' matrices"

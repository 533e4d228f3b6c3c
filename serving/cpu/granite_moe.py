"""Granite MoE with experts named w1, w2 and w3, as vLLM 0.26 reads them and later ones do not."""

import re
from collections.abc import Iterable

from torch import Tensor
from vllm.model_executor.models import granitemoe

from kiln.core.bundle.compressed.loader_guards import EXPERTS_GUARD

_NUMBERED = re.compile(r"(\.experts\.\d+\.)(w[123])\.")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class GraniteMoeForCausalLM(granitemoe.GraniteMoeForCausalLM):
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        renamed = ((_NUMBERED.sub(_spelled_out, name), tensor) for name, tensor in weights if name != EXPERTS_GUARD)
        return super().load_weights(renamed)


def _spelled_out(match: re.Match[str]) -> str:
    return f"{match[1]}{_PROJECTIONS[match[2]]}."

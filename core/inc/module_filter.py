"""INC's allow and block lists: which modules are quantized."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from kiln.core.errors import InputError

# INC goes by the exact class name, so a subclass of one of these stays in BF16.
QUANTIZABLE_CLASSES = frozenset(
    {
        *("Linear", "ReplicatedLinear", "RowParallelLinear", "ParallelLMHead", "Conv2d"),
        *("ColumnParallelLinear", "MergedColumnParallelLinear", "QKVParallelLinear"),
        *("Matmul", "B2BMatmul", "Softmax", "BlockSoftmaxConstMax", "ModuleFusedSDPA", "KVCache", "VLLMKVCache"),
        *("FusedMoE", "SharedFusedMoE", "MoeMatmul", "MoeFP8Matmul"),
        *("VllmMixtureOfExpertsOp", "VllmMixtureOfExpertsOpFP8", "VllmMixtureOfExpertsOpFP8PerChannel"),
    }
)
# INC knows these too, from Optimum Habana, Diffusers and DeepSpeed. Block lists written for those may name them.
_CLASSES_OUTSIDE_VLLM = frozenset(
    {
        *("FalconLinear", "GaudiFP8Linear", "GaudiMixtralSparseMoeBlock", "GaudiDeepseekV3MoE"),
        *("LoRACompatibleLinear", "LoRACompatibleConv"),
        *("LinearLayer", "LinearAllreduce", "ScopedLinearAllReduce", "LmHeadLinearAllreduce"),
    }
)


@dataclass(frozen=True)
class ModuleFilter:
    """The allow and block lists. Names are case-sensitive regular expressions, searched for in vLLM's names."""

    allow_names: tuple[str, ...] = ()
    allow_types: tuple[str, ...] = ()
    block_names: tuple[str, ...] = ()
    block_types: tuple[str, ...] = ()

    def selects(self, name: str, class_name: str) -> bool:
        if class_name not in QUANTIZABLE_CLASSES or class_name in self.block_types:
            return False
        if _matches(self.block_names, name):
            return False
        if not self.allow_names and not self.allow_types:
            return True
        return class_name in self.allow_types or _matches(self.allow_names, name)

    def check_patterns(self) -> None:
        for pattern in (*self.allow_names, *self.block_names):
            _compiled(pattern)

    def check(self, modules: Mapping[str, str]) -> None:
        """Refuse entries that do nothing to a model with these modules (name -> class): most are misspelt."""
        for side, patterns in (("allow", self.allow_names), ("block", self.block_names)):
            for pattern in patterns:
                if not any(map(_compiled(pattern).search, modules)):
                    endings = sorted({re.sub(r"\.\d+$", "", name).rpartition(".")[2] for name in modules})
                    raise InputError(
                        f"The {side} list's pattern '{pattern}' matches no module of this model. Correct or remove it. "
                        f"Names are vLLM's, and here they end in: {', '.join(endings)}."
                    )
        classes = set(modules.values())
        for class_name in self.allow_types:
            if class_name not in classes:
                raise InputError(
                    f"The allow list's type '{class_name}' matches no module of this model. Correct or remove it. "
                    f"The model has: {', '.join(sorted(classes))}."
                )
        # A blocked type need not occur in the model: Intel's own templates block KVCache beside VLLMKVCache.
        for class_name in self.block_types:
            if class_name not in classes | QUANTIZABLE_CLASSES | _CLASSES_OUTSIDE_VLLM:
                raise InputError(
                    f"The block list's type '{class_name}' is not a class that INC quantizes, so it blocks nothing. "
                    f"Correct or remove it. The model has: {', '.join(sorted(classes))}."
                )

    def as_config(self) -> dict[str, dict[str, list[str]]]:
        return {
            "allowlist": {"types": list(self.allow_types), "names": list(self.allow_names)},
            "blocklist": {"types": list(self.block_types), "names": list(self.block_names)},
        }


def _matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(_compiled(pattern).search(name) for pattern in patterns)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"The module pattern '{pattern}' is not a regular expression: {error}. For any text, write '.*'."
        ) from None

"""Where Intel's calibration treats a family differently. Most families need no row."""

from dataclasses import dataclass

from kiln.core.choices import IncOption
from kiln.core.models.architecture import Architecture


@dataclass(frozen=True)
class FamilyDefaults:
    block_names: tuple[str, ...] = ()  # what Intel's script keeps in BF16
    inc_options: tuple[IncOption, ...] = ()  # and what it adds to the QUANT_CONFIG
    denominator_on_gaudi3: bool = False  # on Gaudi 2, every family sends the softmax denominator through FP8
    expert_parallel: bool = False  # whether the script measures so, asked or not


# As R1's recordings show.
_DEEPSEEK = FamilyDefaults(("lm_head", r"mlp\.gate\b"), denominator_on_gaudi3=True, expert_parallel=True)
_BY_MODEL_TYPE = {
    "qwen2": FamilyDefaults(denominator_on_gaudi3=True),
    "mixtral": FamilyDefaults(("self_attn", "lm_head"), ("const_scales",)),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
}


def family_defaults(architecture: Architecture) -> FamilyDefaults:
    return _BY_MODEL_TYPE.get(architecture.model_type, FamilyDefaults())

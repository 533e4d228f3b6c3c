"""The presets, a row of data each. Free of heavy imports, so that `kiln --help` can list them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kiln.core.choices import ScaleMethodName, WeightFormatName


@dataclass(frozen=True)
class Preset:
    summary: str
    scale_method: ScaleMethodName  # unless the recipe names one
    tunes: bool  # if not, weights are rounded to nearest, and no text is needed beyond the ranges
    dynamic: bool = False  # each token gets its own scale
    without_text: str | None = None  # the preset that stands in, where there are recordings and no data
    weight_format: WeightFormatName = "fp8"
    searches: bool = False  # among schemes, starting with the one that the other fields give


PRESETS = {
    "tuned": Preset("static scales, rounding that preserves the output", "maxabs_hw", tunes=True, without_text="intel"),
    "dynamic": Preset("the same, with row and token scales", "maxabs_pcs_pow2", tunes=True, dynamic=True),
    "intel": Preset("static scales, rounding to nearest", "maxabs_hw", tunes=False),
    "w4a16": Preset("tuned 4-bit weights in groups, with BF16 inputs", "maxabs_hw", tunes=True, weight_format="int4"),
    "auto": Preset("the cheapest release that passes the gate", "maxabs_hw", tunes=True, searches=True),
}

if TYPE_CHECKING:
    PresetName = str
else:
    PresetName = Literal[tuple(PRESETS)]

"""The presets, a row of data each. Free of heavy imports, so that `kiln --help` can list them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kiln.core.choices import ScaleMethodName


@dataclass(frozen=True)
class Preset:
    summary: str
    scale_method: ScaleMethodName  # unless the recipe names one
    tunes: bool  # if not, weights are rounded to nearest, and no text is needed beyond the ranges
    dynamic: bool = False  # each token gets its own scale
    without_text: str | None = None  # the preset that stands in, where there are recordings and no data


PRESETS = {
    "tuned": Preset("static scales, rounding that preserves the output", "maxabs_hw", tunes=True, without_text="intel"),
    "dynamic": Preset("the same, with row and token scales", "maxabs_pcs_pow2", tunes=True, dynamic=True),
    "intel": Preset("static scales, rounding to nearest", "maxabs_hw", tunes=False),
}

if TYPE_CHECKING:
    PresetName = str
else:
    PresetName = Literal[tuple(PRESETS)]

"""The schemes among which the preset `auto` chooses, and what fits the cards."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from kiln.core.bundle.compressed.estimate import footprint, module_sizes
from kiln.core.bundle.estimate import Demand
from kiln.core.bundle.kind import BundleKind
from kiln.core.choices import KvCache
from kiln.core.errors import InputError
from kiln.core.inc.selection import block_names_with
from kiln.core.models.architecture import Architecture
from kiln.core.presets import PRESETS
from kiln.core.quantization.formats.table import FORMATS
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.layer import tuned_together
from kiln.core.recipe import Quantization, Serving
from kiln.core.search.mixing import Option, Unit


@dataclass(frozen=True)
class Space:
    architecture: Architecture
    kind: BundleKind
    config: Quantization
    static: Scheme  # the recipe's own
    layout: Serving
    demand: Demand

    @cached_property
    def dynamic(self) -> Scheme | None:
        """None if the recipe names its scale method."""
        if self.config.scale_method:
            return None
        return self._scheme(self.static, scale_method=PRESETS["dynamic"].scale_method)

    @cached_property
    def caches(self) -> tuple[KvCache, ...]:
        """The truest first. A cache that the recipe names stays, and so does one that the plan found unsafe in FP8."""
        is_open = self.config.kv_cache == "auto" and self.static.kv_cache == "fp8"
        return ("bf16", "fp8") if is_open else (self.static.kv_cache,)

    @cached_property
    def units(self) -> list[Unit]:
        found: list[Unit] = []
        for layer in self.architecture.layers:
            found += [*tuned_together(layer), *([(layer.experts.name,)] if layer.experts else [])]
        return [own for unit in found if (own := tuple(name for name in unit if name in self.static.modules))]

    def with_cache(self, base: Scheme, cache: KvCache) -> Scheme:
        return self._scheme(base, kv_cache=cache)

    def in_four_bits(self, base: Scheme) -> Scheme:
        return replace(base, weight_format="int4")

    def mixed(self, base: Scheme, chosen: Mapping[Unit, Option]) -> Scheme:
        forms = {name: option.form for unit, option in chosen.items() for name in unit}
        kept = [name for name, form in forms.items() if not form]
        scheme = self._scheme(base, block_names=block_names_with(kept, base, self.architecture))
        others = {name: form for name, form in forms.items() if form and form != base.weight_format}
        return replace(scheme, modules=base.modules - set(kept), exceptions=others)

    def size(self, unit: Unit, scheme: Scheme | None) -> float:
        """Its bytes under a scheme, or in BF16."""
        return sum(self._weights[name] * (scheme.format_of(name).bytes_per_weight if scheme else 2) for name in unit)

    def room(self, scheme: Scheme) -> float:
        """The bytes that all units together may take, beside that scheme's cache."""
        return self._spare(scheme) + sum(self.size(unit, scheme) for unit in self.units)

    def fits(self, scheme: Scheme) -> bool:
        with suppress(InputError):
            self.kind.check_loads(scheme, self.architecture, self.layout)
            return self._spare(scheme) >= 0
        return False

    def check_any_fits(self) -> None:
        if self.fits(smallest := self.with_cache(self.static, self.caches[-1])):
            return
        self.kind.check_loads(smallest := self.in_four_bits(smallest), self.architecture, self.layout)
        if (short := -self._spare(smallest)) > 0:
            raise InputError(
                f"Even in 4 bits, {self.layout.tp * self.layout.pp} {smallest.device.label} card(s) are "
                f"{short / 1e9:,.1f} GB short for {self.demand.described}. "
                "Raise --cards, or lower --max-model-len or serving.max_num_seqs."
            )

    def shares(self, scheme: Scheme) -> dict[str, float]:
        """Of the weights that may be quantized, by format."""
        counts = dict.fromkeys((*FORMATS, "bf16"), 0)
        for name, weights in self._weights.items():
            counts[scheme.exceptions.get(name, scheme.weight_format) if name in scheme.modules else "bf16"] += weights
        return {name: count / sum(counts.values()) for name, count in counts.items()}

    def weight_bytes(self, scheme: Scheme) -> int:
        modules = scheme.linears(self.architecture), scheme.experts(self.architecture)
        return footprint(self.architecture, scheme, modules).weights

    def _spare(self, scheme: Scheme) -> float:
        if not self.config.cards:
            return math.inf
        modules = scheme.linears(self.architecture), scheme.experts(self.architecture)
        needs = footprint(self.architecture, scheme, modules)
        return needs.spare_bytes(scheme.device, (self.layout.tp, self.layout.pp), self.demand)

    def _scheme(self, like: Scheme, **changes: object) -> Scheme:
        """It is resolved anew, so that INC's lists agree with it."""
        changes = {"scale_method": like.scale_method, "kv_cache": like.kv_cache} | changes
        scheme = self.kind.scheme(self.config.model_copy(update=changes), like.target, self.architecture)
        return replace(scheme, weight_format=like.weight_format)

    @cached_property
    def _weights(self) -> dict[str, int]:
        return module_sizes((self.static.linears(self.architecture), self.static.experts(self.architecture)))

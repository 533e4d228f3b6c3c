"""The order in which schemes are tried, from the cheapest to serve."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kiln.core.choices import KvCache
from kiln.core.evaluation.checks import Check
from kiln.core.quantization.scheme import Scheme
from kiln.core.search.margins import excess
from kiln.core.search.mixing import Form, Option, Unit, mix
from kiln.core.search.space import Space

MOST_MIXES = 4  # trials with groups in BF16
MARGIN = 0.9  # of the KL that would just pass. The estimates are rough, and the gate has other text
LOOSE = 0.6  # a pass that uses less of its tightest limit is worth one trial with fewer groups in BF16

Damages = Callable[[Scheme], dict[str, float]]  # each module's estimated KL under a scheme of one format


@dataclass(frozen=True)
class Result:
    scheme: Scheme
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def excess(self) -> float:
        return excess(self.checks)

    @property
    def blames_cache(self) -> bool:
        """Only decoding reads the cache."""
        missed = [check for check in self.checks if not check.passed]
        return all(check.subject == "decoding" or "decoding" in check.name for check in missed)


@dataclass
class Ladder:
    space: Space
    damages: Damages
    judge: Callable[[Scheme], list[Check]]

    def __post_init__(self) -> None:
        self.results: list[Result] = []

    def climb(self) -> Result:
        """The cheapest that passed, or else the nearest miss."""
        for scheme in self._rungs():
            is_new = all(scheme != result.scheme for result in self.results)
            self.results += [Result(scheme, self.judge(scheme))] if is_new else []
        if passed := [result for result in self.results if result.passed]:
            return passed[-1]
        return min(self.results, key=lambda result: result.excess)

    def _rungs(self) -> Iterator[Scheme]:
        space = self.space
        first = self._fitting(space.static, space.static.kv_cache) or self._fitting(space.static, space.caches[-1])
        assert first, "the plan has seen that something fits"
        yield first
        if self._last.passed:
            return
        roomy = self._fitting(space.static, space.caches[0])
        if self._last.blames_cache and roomy and roomy != first:
            yield roomy
            if self._last.passed:
                return
        base = space.dynamic or space.static
        finest = next(filter(None, (self._fitting(base, cache) for cache in space.caches)), None)
        if finest:
            yield finest
            if not self._last.passed and finest.is_fp8:
                yield from self._with_bf16(finest)

    def _with_bf16(self, base: Scheme) -> Iterator[Scheme]:
        options = self._options(base, (base.weight_format, None))
        room = self.space.room(base)
        missed = left = sum(own[0].kl for own in options.values())
        for _ in range(MOST_MIXES):
            if not math.isfinite(self._last.excess):
                return
            missed, chosen = left, mix(options, room, MARGIN * left / max(self._last.excess, 1))
            if (left := _kl(chosen)) >= missed or not any(one.form for one in chosen.values()):
                return
            yield self.space.mixed(base, chosen)
            if self._last.passed:
                break
        if self._last.passed and self._last.excess < LOOSE:
            yield self.space.mixed(
                base, mix(options, room, min(MARGIN * left / max(self._last.excess, 1e-9), (left + missed) / 2))
            )

    def _fitting(self, base: Scheme, cache: KvCache) -> Scheme | None:
        """It with that cache. Where that does not fit the cards, with four bits where they do the least harm."""
        space, base = self.space, self.space.with_cache(base, cache)
        if space.fits(base):
            return base
        if not space.fits(space.in_four_bits(base)):
            return None
        return space.mixed(base, mix(self._options(base, ("int4", base.weight_format, None)), space.room(base), 0))

    def _options(self, base: Scheme, forms: tuple[Form, ...]) -> dict[Unit, list[Option]]:
        options: dict[Unit, list[Option]] = {unit: [] for unit in self.space.units}
        for form in forms:
            pure = form and self.space.with_cache(replace(base, weight_format=form), "bf16")
            damages = self.damages(pure) if pure else {}
            for unit, own in options.items():
                own.append(Option(form, self.space.size(unit, pure), sum(damages.get(name, 0) for name in unit)))
        return options

    @property
    def _last(self) -> Result:
        return self.results[-1]


def _kl(chosen: dict[Unit, Option]) -> float:
    return sum(one.kl for one in chosen.values())

"""What a release will need, from the config alone: memory, disk and cards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kiln.core.numerics.devices import DeviceProfile

LIBRARY_BYTES = 1400 << 20  # torch, transformers, Prefect and MLflow
# Of the memory that is free once the weights are loaded, vllm-gaudi takes 90%, and keeps a tenth of that for graphs.
CACHE_SHARE = 0.9 * 0.9
WORKING_BYTES = 4 << 30  # on each card, for the runtime and the activations. A guess
BLOCK_TOKENS = 128
LAYOUTS_SHOWN = 4

Layout = tuple[int, int]  # tp and pp


@dataclass(frozen=True)
class Demand:
    """What a server must hold at once: one request at the served limit, and the others at their typical length."""

    limit: int
    concurrency: int
    typical: int  # the limit, unless the user's requests are known

    def up_to(self, limit: int) -> "Demand":
        return Demand(limit, self.concurrency, min(self.typical, limit) if self.typical < self.limit else limit)

    @property
    def described(self) -> str:
        if self.typical >= self.limit:
            return f"{self.concurrency:,} requests of {self.limit:,} tokens"
        return f"{self.concurrency:,} requests like yours, of about {self.typical:,} tokens, with one of {self.limit:,}"


@dataclass(frozen=True)
class Footprint:
    """A model's bytes on the cards."""

    weights: int
    per_token: int
    per_request: int = 0  # recurrent states
    kv_heads: int = 1

    def spare_bytes(self, device: DeviceProfile, layout: Layout, demand: Demand) -> int:
        """By how much the weights could grow. Negative if the demand is not met."""
        cache = self._request(demand.limit, layout) + (demand.concurrency - 1) * self._request(demand.typical, layout)
        return int(self._free(device, layout) - cache / CACHE_SHARE)

    def requests(self, device: DeviceProfile, layout: Layout, demand: Demand) -> int:
        """How many fit at once."""
        left = CACHE_SHARE * self._free(device, layout) - self._request(demand.limit, layout)
        return 0 if left < 0 else 1 + int(left // self._request(demand.typical, layout))

    def _free(self, device: DeviceProfile, layout: Layout) -> int:
        return layout[0] * layout[1] * (device.memory_bytes - WORKING_BYTES) - self.weights

    def _request(self, tokens: int, layout: Layout) -> int:
        # With more ranks than KV heads, each head's cache is held several times.
        cache = self.per_token * (tokens + -tokens % BLOCK_TOKENS) * max(1, layout[0] // self.kv_heads)
        return max(cache + self.per_request, 1)


@dataclass(frozen=True)
class Capacity:
    tp: int
    pp: int
    requests: int  # that fit at once
    original_requests: int


@dataclass(frozen=True)
class Estimate:
    parameters: int
    source_bytes: int
    bundle_bytes: int  # with the per-rank files, if they are asked for
    scratch_bytes: int  # under KILN_HOME, besides the bundle
    memory_bytes: int  # the peak while measuring on a CPU and preparing
    kv_bytes_per_token: int
    demand: Demand
    fits: bool  # the bundle meets the demand on the recipe's cards
    original_fits: bool  # it holds one request there, as the benchmark needs
    cards: int | None  # the fewest on which the bundle meets the demand
    original_cards: int | None
    layouts: list[dict[str, int]]  # tp and pp on which it does, fewest cards first
    capacity: list[Capacity]  # of the layouts that hold any request, fewest cards first

    @property
    def saving(self) -> str:
        if not self.cards:
            return f"No layout holds {self.demand.described}."
        needs = f"For {self.demand.described}, it needs {self.cards} card(s)"
        if not self.original_cards:
            return f"{needs}, and no layout holds the original."
        saved = self.original_cards - self.cards
        return f"{needs}, and the original {self.original_cards}" + (f": it saves {saved}." if saved > 0 else ".")


def size_up(
    ours: Footprint, original: Footprint, device: DeviceProfile, demand: Demand, asked: Layout, every: Sequence[Layout]
) -> dict[str, Any]:
    """The fields of an `Estimate` that concern the cards."""
    rows = [
        Capacity(*layout, *(one.requests(device, layout, demand) for one in (ours, original)))
        for layout in sorted(every, key=lambda layout: (layout[0] * layout[1], layout[1]))
    ]
    enough = [row for row in rows if row.requests >= demand.concurrency]
    originals = [row.tp * row.pp for row in rows if row.original_requests >= demand.concurrency]
    return {
        "kv_bytes_per_token": ours.per_token,
        "demand": demand,
        "fits": ours.requests(device, asked, demand) >= demand.concurrency,
        "original_fits": original.requests(device, asked, demand) > 0,
        "cards": min((row.tp * row.pp for row in enough), default=None),
        "original_cards": min(originals, default=None),
        "layouts": [{"tp": row.tp, "pp": row.pp} for row in enough[:LAYOUTS_SHOWN]],
        "capacity": [row for row in rows if row.requests][: 2 * LAYOUTS_SHOWN],
    }


def layout_flags(tp: int, pp: int) -> str:
    return f"--tp {tp}" + (f" --pp {pp}" if pp > 1 else "")


def describe_layouts(estimate: Estimate) -> str:
    return ", ".join(layout_flags(**one) for one in estimate.layouts) or "none"

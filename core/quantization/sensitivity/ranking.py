"""Fused groups ranked by the damage that rounding does there: the table, the plot, and what to keep in BF16."""

import csv
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from kiln.core.checkpoint.files import read_json_object
from kiln.core.disk.files import atomic_file, write_json
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import InputError

FORMAT_VERSION = 2
SENSITIVITY_FILE = "sensitivity.json"
TABLE_FILE = "sensitivity.csv"
KV_CACHE = "kv_cache"
CACHE_WORTH = 0.25  # a BF16 cache halves the tokens that fit, and is deemed as costly as this share of the weights


@dataclass(frozen=True)
class Damage:
    """What rounding costs in one group."""

    module: str  # a fused linear, or all the experts of a layer
    layer: int
    weights: int
    kl: float  # nats per token, were only this group quantized


@dataclass(frozen=True)
class Sensitivity:
    groups: list[Damage]  # worst first
    kv_cache_kl: float | None  # None if the cache is BF16 anyway
    tokens: int

    @property
    def total_kl(self) -> float:
        return sum(group.kl for group in self.groups) + (self.kv_cache_kl or 0)

    @property
    def weights(self) -> int:
        return sum(group.weights for group in self.groups)

    def by_damage_per_weight(self) -> list[Damage]:
        return sorted(self.groups, key=lambda group: -group.kl / group.weights)

    def save(self, folder: Path, labels: Mapping[str, str] = {}) -> None:
        """Write the figures, and a table for people that shows each module by its label."""
        write_json(folder / SENSITIVITY_FILE, {"format_version": FORMAT_VERSION, **asdict(self)})
        entries: list[tuple[str, int | None, int, float]] = [(g.module, g.layer, g.weights, g.kl) for g in self.groups]
        if self.kv_cache_kl is not None:
            entries.append((KV_CACHE, None, 0, self.kv_cache_kl))
        total, weights = self.total_kl or 1, self.weights or 1
        with atomic_file(folder / TABLE_FILE) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["rank", "module", "layer", "kl", "share_of_kl", "share_of_weights"])
            for rank, (module, layer, count, kl) in enumerate(sorted(entries, key=lambda entry: -entry[3]), 1):
                table.writerow(
                    [
                        rank,
                        labels.get(module, module),
                        layer,
                        f"{kl:.4g}",
                        f"{kl / total:.4g}",
                        f"{count / weights:.4g}",
                    ]
                )


def load_sensitivity(folder: Path, version_1_names: Mapping[str, str] = {}) -> Sensitivity:
    """Read what `save` wrote. Version 1 named modules as vLLM does, and `version_1_names` gives Kiln's for those."""
    path = folder / SENSITIVITY_FILE
    stored = read_json_object(path)
    check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
    try:
        if stored["format_version"] == 1:
            for group in stored["groups"]:
                group["module"] = version_1_names.get(node := group.pop("node"), node)
        return Sensitivity([Damage(**group) for group in stored["groups"]], stored["kv_cache_kl"], stored["tokens"])
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged. Delete it and measure the sensitivity again.") from None


@dataclass(frozen=True)
class Kept:
    """What stays in BF16."""

    modules: tuple[str, ...]
    kv_cache: bool  # True: keep the cache in BF16
    share: float  # of the weights that would otherwise be quantized
    kl: float  # the estimate for what remains quantized


def choose_kept(sensitivity: Sensitivity, max_share: float | None, max_kl: float | None) -> Kept:
    """Keep the groups with the most damage per weight, until `max_kl` is met or `max_share` is spent.

    With both, the share is a hard cap, and the result's `kl` shows whether the limit was met. The cache has no weights,
    so only `max_kl` can keep it: if the limit is missed otherwise, or if that spares more than `CACHE_WORTH`.
    """
    if max_share is not None and not 0 <= max_share < 1:
        raise InputError(
            f"The share of weights to keep in BF16 is {max_share}. Give a number from 0 up to, but not, 1."
        )
    if max_kl is not None and not max_kl > 0:
        raise InputError(f"The KL limit is {max_kl}, which only the original could meet. Give a positive number.")
    if max_kl is None:
        return _keep_worst(sensitivity, max_share or 0, 0, kv_cache=False)

    share = 1 if max_share is None else max_share
    kept = _keep_worst(sensitivity, share, max_kl, kv_cache=False)
    if sensitivity.kv_cache_kl:
        with_cache = _keep_worst(sensitivity, share, max_kl, kv_cache=True)
        if kept.kl > max_kl or kept.share > with_cache.share + CACHE_WORTH:
            kept = with_cache
    if len(kept.modules) == len(sensitivity.groups) > 0:
        raise InputError(
            f"A KL limit of {max_kl:g} leaves no weight quantized; with all of them, the estimate is "
            f"{sensitivity.total_kl:.3g}. Raise the limit."
        )
    return kept


def _keep_worst(sensitivity: Sensitivity, max_share: float, max_kl: float, *, kv_cache: bool) -> Kept:
    left = sensitivity.total_kl
    if kv_cache:
        left -= sensitivity.kv_cache_kl or 0
    modules, weights, every = [], 0, sensitivity.weights
    for group in sensitivity.by_damage_per_weight():
        if left <= max_kl:
            break
        if (weights + group.weights) / every <= max_share:
            modules.append(group.module)
            weights += group.weights
            left -= group.kl
    return Kept(tuple(modules), kv_cache, weights / (every or 1), max(left, 0))


def plot_sensitivity(sensitivity: Sensitivity, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    by_kind: dict[str, dict[int, float]] = defaultdict(dict)
    for group in sorted(sensitivity.groups, key=lambda group: (group.layer, group.module)):
        by_kind[group.module.split(".", 3)[-1]][group.layer] = group.kl
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    upper, lower = figure.subplots(2, height_ratios=(3, 2))
    for kind, by_layer in by_kind.items():
        upper.plot(list(by_layer), list(by_layer.values()), marker=".", label=kind)
    if sensitivity.kv_cache_kl:
        upper.axhline(sensitivity.kv_cache_kl, color="black", linestyle=":", label="KV cache, all layers")
    upper.set(yscale="log", title="Estimated damage of rounding", xlabel="layer", ylabel="KL, nats per token")
    upper.xaxis.set_major_locator(MaxNLocator(integer=True))
    upper.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    shares, left = [0.0], [sensitivity.total_kl]
    for group in sensitivity.by_damage_per_weight():
        shares.append(shares[-1] + 100 * group.weights / sensitivity.weights)
        left.append(left[-1] - group.kl)
    lower.step(shares, left, where="post")
    lower.set(title="What remains", xlabel="% of the weights kept in BF16", ylabel="KL, nats per token", ylim=(0, None))
    for axes in (upper, lower):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)

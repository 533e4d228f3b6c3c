"""The record of a search, and its table and plot."""

from dataclasses import dataclass, field

from kiln.core.choices import KvCache, ScaleMethodName, Verdict
from kiln.core.evaluation.plots import VERDICT_COLOURS, new_figure, png_address
from kiln.core.table import Table


@dataclass
class SearchTrial:
    label: str
    scale_method: ScaleMethodName | None
    kv_cache: KvCache
    shares: dict[str, float]  # of the weights that may be quantized: in fp8, in int4 and in bf16
    weight_bytes: int
    size_ratio: float  # over the model's in BF16
    verdict: Verdict  # by simulation, on the search's own text
    kl: float
    perplexity_ratio: float
    top1_agreement: float
    reasons: list[str] = field(default_factory=list)  # the checks that did not pass
    seconds: float = 0
    mlflow_run_id: str | None = None
    chosen: bool = False  # the winner, or the nearest miss


def trials_table(trials: list[SearchTrial]) -> Table:
    rows = [
        [
            f"{number}{', chosen' if one.chosen and one.verdict == 'pass' else ', nearest' * one.chosen}",
            one.label,
            f"{one.size_ratio:.2f}",
            f"{one.kl:.4f}",
            f"{one.perplexity_ratio:.3f}",
            f"{one.top1_agreement:.3f}",
            one.verdict,
        ]
        for number, one in enumerate(trials, 1)
    ]
    columns = ["Trial", "Scheme", "Size", "KL", "Perplexity ratio", "Top-1", "Verdict"]
    return Table("Trials, simulated on text that the gate does not use", columns, rows)


def plot_trials(trials: list[SearchTrial], limit: float) -> str:
    figure, axes = new_figure(3.6)
    for number, one in enumerate(trials, 1):
        spot, colour = (one.size_ratio, one.kl), VERDICT_COLOURS[one.verdict]
        axes.plot(*spot, "o", color=colour, label=f"{number}: {one.label} ({one.verdict})")
        axes.annotate(str(number), spot, xytext=(-14 if number % 2 else 9, -3), textcoords="offset points")
    for one in (one for one in trials if one.chosen):
        label = "the choice" if one.verdict == "pass" else "the nearest miss"
        axes.plot(one.size_ratio, one.kl, "o", markersize=13, fillstyle="none", color="black", label=label)
    axes.axhline(limit, color="black", linestyle="--", linewidth=1, label="the limit on KL")
    left, top = min(one.size_ratio for one in trials) - 0.05, 1.1 * max(limit, *(one.kl for one in trials))
    axes.set(xlabel="Size, as a share of BF16", ylabel="KL from the original", xlim=(left, 1), ylim=(0, top))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), fontsize=9)
    return png_address(figure)

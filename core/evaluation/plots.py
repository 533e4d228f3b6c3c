"""The report's plots, as PNG addresses that hold their own data."""

import base64
import io
from typing import Any

from kiln.core.evaluation.checks import Check
from kiln.core.evaluation.findings import SET_NAMES, Findings

VERDICT_COLOURS = {"pass": "#1a7f37", "inconclusive": "#b7791f", "fail": "#cf222e"}
SERIES_COLOURS = {
    "fixed": "#0969da",
    "fresh": "#8250df",
    "earlier": "#bc4c00",
    "original": "#8c959f",
    "champion": "#bf8700",
    "candidate": "#0969da",
}
FARTHEST = 2.5  # of the room; a check beyond it is drawn there


def plot_checks(checks: tuple[Check, ...]) -> str:
    """Plot all checks on one axis, where 0 is a perfect copy and 1 the limit."""
    figure, axes = new_figure(0.9 + 0.3 * len(checks))
    for row, check in enumerate(checks):
        room = (check.limit - check.ideal) or (1e-9 if check.bound == "at most" else -1e-9)
        ends = [min(max((x - check.ideal) / room, -1), FARTHEST) for x in (check.figure, *(check.interval or ()))]
        colour = VERDICT_COLOURS[check.verdict]
        axes.plot(ends, [row] * len(ends), color=colour)
        axes.plot(ends[0], row, ">" if ends[0] == FARTHEST else "o", color=colour)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.axvline(0, color="lightgrey", linewidth=1, zorder=0)
    axes.set_yticks(range(len(checks)), [check.name for check in checks], parse_math=False)
    axes.set(ylim=(len(checks) - 0.5, -0.5), xlabel="Share of the allowed loss that is used; dashes mark the limit")
    return png_address(figure)


def plot_by_length(findings: Findings, limit: float) -> str:
    figure, axes = new_figure(2.8)
    for name, comparison in (pair for pair in findings.comparisons.items() if pair[1].bands):
        ends, kl = [band.longest for band in comparison.bands], [band.kl for band in comparison.bands]
        label = SET_NAMES[name]
        axes.plot(ends, [one.value for one in kl], "o-", color=SERIES_COLOURS[name], label=label)
        highs = [min(one.high, 10 * one.value + limit) for one in kl]
        axes.fill_between(ends, [one.low for one in kl], highs, color=SERIES_COLOURS[name], alpha=0.15, linewidth=0)
        axes.set_xscale("log", base=2)
        axes.set_xticks(ends, [f"{end:,}" for end in ends])
    axes.axhline(limit, color="black", linestyle="--", linewidth=1, label="limit")
    axes.set(xlabel="Tokens of context, up to", ylabel="KL from the original", ylim=(0, None))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return png_address(figure)


def plot_speed(findings: Findings) -> str:
    figure, axes = new_figure(3)
    loads, width = [timed.load for timed in findings.speeds["candidate"].timed], 0.8 / len(findings.speeds)
    for place, (role, record) in enumerate(findings.speeds.items()):
        timed = [one for one in record.timed if one.load in loads]
        spots = [loads.index(one.load) - 0.4 + (place + 0.5) * width for one in timed]
        axes.bar(spots, [one.output_tokens_per_s for one in timed], width, color=SERIES_COLOURS[role], label=role)
        for spot, one in zip(spots, timed, strict=True):
            axes.plot([spot] * len(one.by_repeat), one.by_repeat, ".", color="black", markersize=3)
    axes.set_xticks(range(len(loads)), [f"{load.workload}\n{load.concurrency} at once" for load in loads])
    backend, margin = findings.speeds["candidate"].backend, max(0.5, (4 - len(loads)) / 2)
    axes.set(ylabel=f"Output tokens/s ({backend})", xlim=(-margin, len(loads) - 1 + margin))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5), title="Dots are repeats")
    return png_address(figure)


def new_figure(height: float) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((9, height), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def png_address(figure: Any) -> str:
    figure.savefig(png := io.BytesIO(), format="png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"

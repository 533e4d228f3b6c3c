"""Findings as tables of text, for the report and the terminal alike."""

from kiln.core.evaluation.checks import Decision
from kiln.core.evaluation.findings import SET_NAMES, Findings
from kiln.core.evaluation.gaps import Question
from kiln.core.evaluation.speed import Latency
from kiln.core.numerics.intervals import UNBOUNDED, Interval
from kiln.core.table import Table

QUESTIONS: dict[Question, str] = {"faithful": "Faithful to its source?", "replace": "Replace the champion?"}


def checks_table(decision: Decision) -> Table:
    rows = [
        [
            QUESTIONS[one.question],
            one.name,
            f"{one.figure:.4g}",
            one.interval_text,
            f"{one.bound} {one.limit:.4g}",
            one.verdict,
        ]
        for one in decision.checks
    ]
    rows += [[QUESTIONS[gap.question], gap.name, "none", "", "", gap.verdict] for gap in decision.gaps]
    columns = ["Question", "Check", "Figure", "95% interval", "Limit", "Verdict"]
    return Table("Checks", columns, sorted(rows, key=lambda row: row[0]))


def detail_tables(findings: Findings) -> list[Table]:
    """The tables of quality, tasks and speed, but for any that has no rows."""
    lengths, greedy = [], []
    for name, comparison in findings.comparisons.items():
        for band in comparison.bands:
            figures = map(_interval, (band.kl, band.perplexity_ratio, band.top1_agreement))
            lengths.append([SET_NAMES[name], f"{band.shortest:,} to {band.longest:,}", f"{band.positions:,}", *figures])
        if found := comparison.greedy:
            figures = map(_interval, (found.diverged, found.agreement, found.kl))
            greedy.append([SET_NAMES[name], str(found.continuations), f"{found.steps_together:.1f}", *figures])
    generated = [
        [SET_NAMES[name], how, f"{graded.tokens:,}", _interval(graded.top1_agreement), _interval(graded.shortfall)]
        for name, one in findings.generation.items()
        for how, graded in (("single", one.alone), ("concurrent", one.under_load))
    ]
    tasks = [
        [task.name, str(task.problems), f"{task.original:.3f}", f"{task.candidate:.3f}", _interval(task.drop)]
        for task in findings.tasks
    ]
    cases = findings.cases
    roles = [role for role in ("original", "champion", "candidate") if cases and role in cases.marks]
    marks = zip(cases.names, *(cases.marks[role] for role in roles), strict=True) if cases else ()
    missed = [list(row) for row in marks if set(row[1:]) != {"right"}]
    speeds = [
        [
            role,
            f"{timed.load.workload}, {timed.load.prompt_tokens} + {timed.load.output_tokens}",
            str(timed.load.concurrency),
            *map(_latency, (timed.ttft_ms, timed.tpot_ms, timed.itl_ms)),
            f"{timed.output_tokens_per_s:.1f}",
        ]
        for role, record in findings.timed.items()
        for timed in record.timed
    ]
    starts = [
        [role, *("" if s is None else f"{s:.1f}" for s in (record.boot_s, record.engine_warm_up_s, record.warm_up_s))]
        for role, record in findings.timed.items()
    ]
    is_cpu = any(record.backend == "cpu" for record in findings.timed.values())
    tables = (
        Table("By context length", ["Text", "Context", "Tokens", "KL", "Perplexity ratio", "Top-1 agreement"], lengths),
        Table("Greedy continuations", ["Text", "Count", "Steps together", "Diverged", "Agreement", "KL"], greedy),
        Table("Scored by the reference", ["Text", "Requests", "Tokens", "Top-1 agreement", "Shortfall"], generated),
        Table("Cases that a model gets wrong", ["Case", *map(str.capitalize, roles)], missed),
        Table("Tasks", ["Task", "Problems", "Original", "Candidate", "Drop"], tasks),
        Table(
            "Speed" + " on a CPU, which says nothing of a Gaudi's" * is_cpu + " (ms: mean / median / p99)",
            ["Server", "Workload", "At once", "TTFT", "TPOT", "ITL", "Tokens/s"],
            speeds,
        ),
        Table("Starting (s)", ["Server", "Boot", "Engine's warm-up", "Warm-up requests"], starts),
    )
    return [table for table in tables if table.rows]


def _interval(found: Interval | None) -> str:
    if found is None:
        return ""
    value = f"{found.value:#.3g}"
    return f"{value} ({found.low:#.3g} to {found.high:#.3g})" if found.high < UNBOUNDED / 2 else value


def _latency(ms: Latency) -> str:
    return " / ".join(f"{value:.0f}" if value >= 100 else f"{value:.1f}" for value in (ms.mean, ms.median, ms.p99))

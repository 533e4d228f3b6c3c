"""A verdict for people: one HTML file that needs nothing else, and a summary in Markdown."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import jinja2

from kiln.core.disk.files import atomic_file
from kiln.core.evaluation.continuations import steps_in_common
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import Decision, kl_limits
from kiln.core.evaluation.plots import plot_by_length, plot_checks, plot_speed
from kiln.core.evaluation.suite import Answers
from kiln.core.evaluation.tables import checks_table, detail_tables
from kiln.core.recipe import Gate
from kiln.core.table import as_text

TEMPLATE = Path(__file__).with_name("report.html.jinja")
EXAMPLES = 4


@dataclass(frozen=True)
class Example:
    """A continuation: what both models wrote, and then each."""

    common: str
    original: str
    candidate: str


def pick_examples(original: Answers, candidate: Answers) -> list[Example]:
    """The continuations that part soonest."""
    pairs = zip(original.continuations, candidate.continuations, strict=True)
    examples = []
    for ours, theirs in sorted(pairs, key=lambda pair: steps_in_common(*pair))[:EXAMPLES]:
        common = os.path.commonprefix([ours.text, theirs.text])  # noqa: RUF071  (text, not paths)
        examples.append(Example(common, ours.text.removeprefix(common), theirs.text.removeprefix(common)))
    return examples


@dataclass(frozen=True)
class Report:
    title: str
    facts: dict[str, str]
    findings: Findings
    decision: Decision | None  # None where there was nothing to compare with
    limits: Gate
    examples: list[Example] = field(default_factory=list)

    @cached_property
    def plots(self) -> dict[str, str]:
        plots = {"The checks": plot_checks(self.decision.checks)} if self.decision and self.decision.checks else {}
        if any(comparison.bands for comparison in self.findings.comparisons.values()):
            plots["KL by context length"] = plot_by_length(self.findings, kl_limits(self.limits)[1])
        if "candidate" in self.findings.timed:
            plots["Throughput"] = plot_speed(self.findings)
        return plots

    def write_html(self, path: Path) -> None:
        template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(TEMPLATE.read_text("utf-8"))
        checks = checks_table(self.decision) if self.decision else None
        page = template.render(report=self, checks=checks, tables=detail_tables(self.findings))
        with atomic_file(path) as scratch:
            scratch.write_text(page, encoding="utf-8", errors="replace")

    def markdown(self, mlflow_page: str | None) -> str:
        """The summary, which holds no model output."""
        decision = self.decision or Decision(())
        lines = [f"# {decision.verdict.upper()}: {as_text(self.title)}", ""]
        lines += [f"[The run in MLflow]({mlflow_page}) has the full report, as report.html.", ""] if mlflow_page else []
        lines += [f"- **{as_text(cause)}**" for cause in decision.remarks]
        lines += [f"- {name}: {as_text(fact)}" for name, fact in self.facts.items()]
        lines += [f"- {as_text(note)}" for note in self.findings.notes]
        lines += ["", checks_table(decision).markdown(), ""]
        return "\n".join(lines + [f"![{name}]({address})\n" for name, address in self.plots.items()])

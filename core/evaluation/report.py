"""A verdict for people: one HTML file that needs nothing else, and a summary in Markdown."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from kiln.core.disk.files import atomic_file
from kiln.core.evaluation.checks import Decision
from kiln.core.evaluation.continuations import steps_in_common
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import limit_of
from kiln.core.evaluation.plain_words import losses
from kiln.core.evaluation.plots import plot_by_length, plot_checks, plot_speed
from kiln.core.evaluation.suite import Answers, Suite
from kiln.core.evaluation.tables import checks_table, detail_tables
from kiln.core.recipe import Gate
from kiln.core.table import Table, as_text

TEMPLATE = Path(__file__).with_name("report.html.jinja")
EXAMPLES, PROMPT_END = 4, 400  # characters


@dataclass(frozen=True)
class Example:
    """A continuation: the end of its prompt, what both models wrote, and then each."""

    prompt: str
    common: str
    original: str
    candidate: str


def pick_examples(suite: Suite, original: Answers, candidate: Answers, tokenizer: Any | None) -> list[Example]:
    """The continuations that part soonest."""
    rows = zip(suite.prompts, original.continuations, candidate.continuations, strict=True)
    parting = [row for row in rows if row[1].text != row[2].text]
    examples = []
    for tokens, ours, theirs in sorted(parting, key=lambda row: steps_in_common(*row[1:]))[:EXAMPLES]:
        prompt = _end_of(tokenizer.decode(tokens)) if tokenizer else ""
        common = os.path.commonprefix([ours.text, theirs.text])  # noqa: RUF071  (text, not paths)
        examples.append(
            Example(prompt, _end_of(common), ours.text.removeprefix(common), theirs.text.removeprefix(common))
        )
    return examples


def _end_of(text: str) -> str:
    """Also for a continuation: after a prompt that ends within a character, vLLM repeats all of that prompt."""
    return "…" * (len(text) > PROMPT_END) + text[-PROMPT_END:]


@dataclass(frozen=True)
class Report:
    title: str
    facts: dict[str, str]
    findings: Findings
    decision: Decision | None  # None where there was nothing to compare with
    limits: Gate
    examples: list[Example] = field(default_factory=list)
    gains: list[str] = field(default_factory=list)
    result: str = ""  # what became of it in the registry
    next_step: str = ""
    shows_speed: bool = True  # a CPU's says nothing of what FP8 gains
    moves_champion: bool = True  # a trial that passes may still lose, and so is not green
    more_plots: dict[str, str] = field(default_factory=dict)
    more_tables: list[Table] = field(default_factory=list)

    @property
    def sections(self) -> dict[str, list[str]]:
        found = {
            "What was gained": self.gains,
            "What was lost": losses(self.findings),
            "What was not judged, and how the rest was": self.findings.notes,
        }
        return {title: lines for title, lines in found.items() if lines}

    @property
    def refusals(self) -> list[str]:
        reasons = self.decision.reasons if self.decision and self.decision.verdict != "pass" else []
        return [f"{reason[0].upper()}{reason[1:]}." for reason in reasons]

    @cached_property
    def plots(self) -> dict[str, str]:
        plots = (
            {"Share of the allowed loss": plot_checks(self.decision.checks)}
            if self.decision and self.decision.checks
            else {}
        )
        if any(comparison.bands for comparison in self.findings.comparisons.values()):
            plots["KL by context length"] = plot_by_length(self.findings, limit_of("max_kl_by_length", self.limits))
        if self.shows_speed and "candidate" in self.findings.timed:
            plots["Throughput"] = plot_speed(self.findings)
        return self.more_plots | plots

    def write_html(self, path: Path) -> None:
        template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(TEMPLATE.read_text("utf-8"))
        checks = checks_table(self.decision) if self.decision else None
        page = template.render(report=self, checks=checks, tables=[*self.more_tables, *detail_tables(self.findings)])
        with atomic_file(path) as scratch:
            scratch.write_text(page, encoding="utf-8", errors="replace")

    def markdown(self, mlflow_page: str | None) -> str:
        """The summary, which holds no model output."""
        decision = self.decision or Decision(())
        lines = [f"# {decision.verdict.upper()}: {as_text(self.title)}", ""]
        lines += [f"[The run in MLflow]({mlflow_page}) has the full report, as report.html.", ""] if mlflow_page else []
        lines += [f"- **{as_text(line)}**" for line in filter(None, (self.result, *self.refusals, *decision.causes))]
        lines += [f"- {name}: {as_text(fact)}" for name, fact in self.facts.items()]
        for title, some in self.sections.items():
            lines += ["", f"## {title}", "", *(f"- {as_text(line)}" for line in some)]
        lines += ["", checks_table(decision).markdown(), ""]
        lines += [line for table in self.more_tables for line in (f"## {table.title}", "", table.markdown(), "")]
        lines += [f"![{name}]({address})\n" for name, address in self.plots.items()]
        step = ["## Next", "", *(f"    {line}" for line in self.next_step.splitlines())] if self.next_step else []
        return "\n".join(lines + step)

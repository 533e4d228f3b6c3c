"""Cases and tasks. They compare text and not tokens, so they can also decide between two different models."""

from dataclasses import dataclass, field

from kiln.core.evaluation.benchmarked import Participant
from kiln.core.evaluation.cases import Case, CaseFigures, Mark
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.task_scores import Tasks, TaskScores, compare_tasks

OTHER_TASKS, OTHER_CASES = (
    Gap(name, f"the saved results are for other {what}; save them again with the same flags", "faithful")
    for name, what in (("tasks", "problems than these tasks"), ("cases", "cases than these"))
)
UNDECIDED = Gap(
    "tasks that tell the two models apart",
    "it is another model than the champion, which solves none of the tasks' problems, so they cannot say which is "
    "better; give other tasks or cases, or approve it",
)


@dataclass
class TextTests:
    """The tests, and each model's results by its role. The rival is a champion that is another model."""

    tasks: Tasks | None = None
    cases: tuple[Case, ...] = ()
    scores: dict[str, TaskScores | None] = field(default_factory=dict)
    marks: dict[str, list[Mark] | None] = field(default_factory=dict)

    def give(self, role: str, model: Participant, *, solves: bool = True) -> None:
        """Have a model take them, unless that role has."""
        if self.tasks and solves and role not in self.scores:
            self.scores[role] = model.solve(self.tasks)
        if self.cases and role not in self.marks:
            self.marks[role] = model.take(self.cases)

    def compare(self, findings: Findings) -> None:
        if self.tasks:
            self._compare_tasks(findings, self.scores["candidate"] or {})
        if self.cases:
            self._compare_cases(findings)

    def _compare_tasks(self, findings: Findings, ours: TaskScores) -> None:
        if role := next((role for role in ("original", "champion") if role in self.scores), None):
            theirs = self.scores[role] or {}
            findings.gaps += [] if theirs.keys() == ours.keys() else [OTHER_TASKS]
            findings.tasks = compare_tasks(theirs, ours)
        if "rival" in self.scores:
            findings.champion_tasks = compare_tasks(self.scores["rival"] or {}, ours)
            if not (self.cases or any(task.original for task in findings.champion_tasks)):
                findings.gaps.append(UNDECIDED)

    def _compare_cases(self, findings: Findings) -> None:
        findings.gaps += [OTHER_CASES] if None in self.marks.values() else []
        marks = {"champion" if role == "rival" else role: some for role, some in self.marks.items() if some}
        findings.cases = CaseFigures([case.name for case in self.cases], [case.required for case in self.cases], marks)
        if "refused" in (self.marks.get("rival") or ()):
            reason = "the champion's server refuses some of the cases, so they cannot say which model is better"
            findings.gaps.append(Gap("cases that both models take", f"{reason}; only an approval can promote it"))
        if cut := marks["candidate"].count("cut off"):
            findings.notes.append(f"{cut} of the wrong replies to cases were cut off. See benchmark.case_tokens.")
        if refused := marks["candidate"].count("refused"):
            findings.notes.append(
                f"The server refused {refused} of the cases, which count as wrong. Each needs a chat template, a "
                "parser if it has tools, and room for its prompt and benchmark.case_tokens."
            )

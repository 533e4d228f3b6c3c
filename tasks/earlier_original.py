"""A fault of the engine or its flags hits the original too, and so hides. The original's earlier answers show it."""

from kiln.core.evaluation.findings import EARLIER, Findings
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.stored import load_results, save_results
from kiln.core.evaluation.suite import Answers, Suite, compare_answers
from kiln.core.files import fingerprint
from kiln.tasks.cache import BASELINES, Entry
from kiln.tasks.contestant import RESULTS_FILE, Contestant
from kiln.tasks.run import current_run


def remember_answers(original: Contestant, suite: Suite, answers: Answers) -> None:
    """On this host alone: they would give away held-out text that may be private."""
    entry = _entry(original, suite, original.engine.software, original.settings)
    entry.ensure(lambda folder: save_results(folder / RESULTS_FILE, Answers, answers))


def compare_with_earlier(
    findings: Findings, original: Contestant, suite: Suite, candidate: Answers, champion: SpeedRecord
) -> None:
    """`champion` says on which engine, and with which settings, the champion passed."""
    if (champion.software, champion.settings) == (original.engine.software, original.settings):
        return
    if (entry := _entry(original, suite, champion.software, champion.settings)).is_whole():
        earlier = load_results(entry.folder / RESULTS_FILE, Answers)
        findings.comparisons[EARLIER] = compare_answers(earlier, candidate, suite.top)
    else:
        findings.notes.append(
            "The engine or its settings have changed, and this host has no earlier answers of this original to "
            "these questions. A fault that hits the original too would go unseen."
        )


def _entry(original: Contestant, suite: Suite, software: str, settings: dict[str, object]) -> Entry:
    """Kiln's own version is not in the key: an upgrade is just when these are needed."""
    return current_run().entry(BASELINES, fingerprint(original.fingerprint, suite.fingerprint(), software, settings))

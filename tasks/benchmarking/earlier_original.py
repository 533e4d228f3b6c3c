"""A fault of the engine or its flags hits the original too, and so hides. The original's earlier answers show it."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from kiln.core.disk.cache import BASELINES, Entry
from kiln.core.disk.files import fingerprint
from kiln.core.disk.stored import load_results, save_results
from kiln.core.evaluation.findings import Gap
from kiln.core.evaluation.suite import Answers, Suite
from kiln.core.recipe import changed
from kiln.tasks.benchmarking.served_model import RESULTS_FILE, Contestant
from kiln.tasks.runtime.permissions import risky_flags

Settings = dict[str, Any]


@dataclass(frozen=True)
class Earlier:
    suite: Suite
    answers: Answers


def remember_answers(original: Contestant, suite: Suite, answers: Answers) -> None:
    """On this host alone: they would give away held-out text that may be private."""
    if answers.lacks_logprobs:
        return
    software, settings = original.engine.software, original.settings
    _answers(original, suite, software, settings).ensure(
        lambda folder: save_results(folder / RESULTS_FILE, Answers, answers)
    )
    latest = _questions(original, software, settings)
    with latest.locked():
        shutil.rmtree(latest.folder, ignore_errors=True)
    latest.ensure(lambda folder: save_results(folder / RESULTS_FILE, Suite, suite))


def earlier_answers(original: Contestant, suite: Suite, software: str, settings: Settings) -> Earlier | Gap | None:
    """From the engine and the settings with which the champion passed. None if those have not changed.

    The original's own server must have stopped, since another may need its cards.
    """
    is_same_engine = software == original.engine.software
    if is_same_engine and _but_for_length(settings) == _but_for_length(original.settings):
        return None
    suites = [suite]
    if (latest := _questions(original, software, settings)).is_whole():
        suites.append(load_results(latest.folder / RESULTS_FILE, Suite))
    for asked in (one for one in suites if one.context <= original.plan.served_limit):
        if (entry := _answers(original, asked, software, settings)).is_whole():
            answers = load_results(entry.folder / RESULTS_FILE, Answers)
            if not answers.lacks_logprobs:
                return Earlier(asked, answers)
    if is_same_engine and (as_before := _served_as_before(original, settings)):
        answers = as_before.answers(suite)
        as_before.stop()
        original.worked |= as_before.worked
        if not answers.lacks_logprobs:
            return Earlier(suite, answers)
    return Gap(
        "against the original on the champion's engine",
        "the engine or its settings have changed, and this host has no earlier answers of this original, so a fault "
        "that hits the original too would go unseen; judge it where the champion was judged, or approve it",
    )


def _served_as_before(original: Contestant, settings: Settings) -> Contestant | None:
    """None if that takes more cards, or a flag that could run code: the settings come from a record in MLflow."""
    plan = original.plan
    keys = {f"serving.{key}": value for key, value in _but_for_length(settings).items() if key != "buckets"}
    recipe = changed(plan.recipe, keys)
    now, then = plan.recipe.serving, recipe.serving
    is_safe = not risky_flags(then.extra_flags) or then.extra_flags == now.extra_flags
    has_cards = plan.backend == "cpu" or then.cards == now.cards
    if not (is_safe and has_cards):
        return None
    plan, folder = replace(plan, recipe=changed(recipe, {"serving.buckets": None})), original.deployment.folder
    return Contestant(
        original.run, "original", plan, original.samples, folder, original.fingerprint, label="earlier-original"
    )


def _but_for_length(settings: Settings) -> Settings:
    """The served limit follows the data."""
    return {key: value for key, value in settings.items() if key != "served_limit"}


def _answers(original: Contestant, suite: Suite, software: str, settings: Settings) -> Entry:
    """Kiln's own version is not in the key: an upgrade is just when these are needed."""
    return original.run.entry(BASELINES, fingerprint(original.fingerprint, suite.fingerprint(), software, settings))


def _questions(original: Contestant, software: str, settings: Settings) -> Entry:
    """The last that the original answered there."""
    return original.run.entry(BASELINES, fingerprint(original.fingerprint, software, settings))

"""Keep the original's answers from earlier engines. They show a fault of a new one that hits both sides alike."""

import shutil
from dataclasses import replace
from typing import Any

from kiln.core.disk.cache import BASELINES, Entry
from kiln.core.disk.files import fingerprint
from kiln.core.disk.stored import load_results, save_results
from kiln.core.evaluation.driver import Earlier
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.suite import Answers, Suite
from kiln.core.recipe import changed
from kiln.serving.flags import risky_flags
from kiln.tasks.benchmarking.served_model import RESULTS_FILE, ServedModel

Settings = dict[str, Any]


def remember_answers(original: ServedModel, suite: Suite, answers: Answers) -> None:
    """Store the answers on this host alone: they would give away held-out text that may be private."""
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


def earlier_answers(original: ServedModel, suite: Suite, software: str, settings: Settings) -> Earlier | Gap | None:
    """The original's answers under the engine and settings that the champion had. None if those have not changed.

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
        answers = as_before.answer(suite)
        as_before.stop()
        original.worked |= as_before.worked
        if not answers.lacks_logprobs:
            return Earlier(suite, answers)
    return Gap(
        "against the original on the champion's engine",
        "the engine or its settings have changed, and this host has no earlier answers of this original, so a fault "
        "that hits the original too would go unseen; judge it where the champion was judged, or approve it",
    )


def _served_as_before(original: ServedModel, settings: Settings) -> ServedModel | None:
    """The original under those settings. None if they take other cards, or a flag that could run code."""
    plan = original.plan
    keys = {f"serving.{key}": value for key, value in _but_for_length(settings).items() if key != "buckets"}
    recipe = changed(plan.recipe, keys)
    now, then = plan.recipe.serving, recipe.serving
    # The settings come from a record in MLflow, which others may write.
    is_safe = not risky_flags(then.extra_flags) or then.extra_flags == now.extra_flags
    has_cards = not original.on_cards or then.cards == now.cards
    if not (is_safe and has_cards):
        return None
    plan, folder = replace(plan, recipe=changed(recipe, {"serving.buckets": None})), original.deployment.folder
    return ServedModel(
        original.run, "original", plan, original.samples, folder, original.fingerprint, label="earlier-original"
    )


def _but_for_length(settings: Settings) -> Settings:
    """The settings without the served limit, which follows the data."""
    return {key: value for key, value in settings.items() if key != "served_limit"}


def _answers(original: ServedModel, suite: Suite, software: str, settings: Settings) -> Entry:
    """The entry of its answers. No version of Kiln's is in the key: an upgrade is just when they are needed."""
    return original.run.entry(BASELINES, fingerprint(original.fingerprint, suite.fingerprint(), software, settings))


def _questions(original: ServedModel, software: str, settings: Settings) -> Entry:
    """The entry of the last questions that it answered there."""
    return original.run.entry(BASELINES, fingerprint(original.fingerprint, software, settings))

"""Stage `register`: make a bundle the champion, or the challenger. Stage `hand-over`: have other hosts judge it."""

import json
import logging
from dataclasses import asdict
from typing import Any

from kiln.core.bundle.manifest import Bundle
from kiln.core.bundle.origins import kind_of_text
from kiln.core.disk.files import fingerprint
from kiln.core.planning.plan import Plan
from kiln.core.recipe import PACKAGED_HELD_OUT, changed
from kiln.core.secrets import without_secrets
from kiln.serving.plan import ServePlan
from kiln.tasks.checkpoint import source_tags
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.copies import copy_to_registry
from kiln.tasks.registry.describing import describe_version
from kiln.tasks.registry.promotion import add_version, promote_over
from kiln.tasks.registry.stored_bundle import is_stored_whole
from kiln.tasks.registry.version_tags import set_tags
from kiln.tasks.registry.versions import CANDIDATE, CHALLENGER, CHAMPION, Release, find_version
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

MAX_TAG_CHARACTERS = 4000


@stage("register")
def register_over(
    run: TrackedRun, plan: Plan, served: ServePlan, bundle: Bundle, baseline: int | None
) -> Release | None:
    """Make the bundle the champion. None if that is no longer `baseline`, the version that it was judged against."""
    tags = _identity(plan, bundle) | _verdict_tags(served)
    release: Release | None
    if champion := _holder(run, CHAMPION, plan.name, tags):
        run.cached, release = True, Release(plan.name, int(champion.version))
        _note_another_pass(run, plan, champion)
    else:
        run.progress(0, 0, "copying the bundle to the registry")
        tags |= _conditions(run, plan, served, bundle)
        if not (release := promote_over(run.tracker, plan.name, bundle.folder, tags, baseline)):
            log.info("Another run has moved the champion meanwhile. The candidate must meet the new one.")
            return None
        describe_version(run.tracker, release, bundle.manifest, tags.get(version_tags.PARENT_RUN))
        news = f"Version {release.version} is the champion; it passed on {plan.backend}."
        announce("promoted", plan.name, news, run.tracker.run_id)
    run.tracker.tags({"kiln.model_version": release.version})
    return release


@stage("register")
def register_challenger(run: TrackedRun, plan: Plan, served: ServePlan, bundle: Bundle, reasons: list[str]) -> Release:
    why = "; ".join(reasons)[:MAX_TAG_CHARACTERS]
    tags = (
        _identity(plan, bundle)
        | _verdict_tags(served)
        | _conditions(run, plan, served, bundle)
        | {version_tags.WAITS_FOR: why}
    )
    number = _put_under(run, CHALLENGER, plan.name, bundle, tags)
    if not run.cached:
        describe_version(run.tracker, Release(plan.name, number), bundle.manifest, tags.get(version_tags.PARENT_RUN))
        advice = f"`kiln approve {plan.name} --version {number} --reason TEXT` makes it the champion."
        announce(
            "waiting", plan.name, f"Version {number} is faithful to its source, but {why}. {advice}", run.tracker.run_id
        )
    run.tracker.tags({"kiln.model_version": number})
    return Release(plan.name, number)


@stage("hand-over")
def hand_over(run: TrackedRun, plan: Plan, bundle: Bundle) -> str:
    """Send the bundle through the registry to another deployment. Returns the id of the run that will judge it."""
    from prefect.deployments import run_deployment

    deployment = str(plan.recipe.hand_over)
    tags = _identity(plan, bundle) | source_tags(plan.model.source) | _lineage(run, plan)
    address = f"models:/{plan.name}/{_put_under(run, CANDIDATE, plan.name, bundle, tags)}"
    recipe = changed(plan.recipe, {"name": plan.name, "hand_over": None, "output": None, "workers": 1})
    parameters = {"bundle": address, "recipe": recipe.model_dump(mode="json")}
    started: Any = run_deployment(deployment, parameters=parameters, timeout=0, as_subflow=False)
    run.tracker.tags({"kiln.handed_over": address, "kiln.handed_over_to": str(started.id)})
    log.info("%s waits for the deployment %s, as run %s.", address, deployment, started.name)
    return str(started.id)


def tests_key(plan: Plan) -> str:
    """A hash of the settings that decide a verdict, though not the bundle."""
    settings, cases = _tests(plan)
    return fingerprint(settings, *cases)


def tests_by_key(plan: Plan) -> dict[str, str]:
    """A short hash for each of those that is not at its default, to tell later which have changed."""
    settings, cases = _tests(plan)
    flat = {f"{section}.{key}": value for section, values in settings.items() for key, value in values.items()}
    return {key: fingerprint(value)[:6] for key, value in (flat | ({"the cases": cases} if cases else {})).items()}


def _tests(plan: Plan) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    recipe, cases = plan.recipe, [asdict(case) for case in plan.held_out.cases] if plan.held_out else []
    source, column = recipe.held_out
    recipe = changed(
        recipe, {"benchmark.source": None if source == PACKAGED_HELD_OUT else source, "benchmark.column": column}
    )
    passing = {
        "serving": {"port", "boot_timeout_s", "backend"},
        "benchmark": {"fresh_source", "reuse"},
        "gate": {"new_model"},
    }
    return recipe.model_dump(mode="json", include=set(passing), exclude=passing, exclude_defaults=True), cases


def _holder(run: TrackedRun, alias: str, name: str, tags: dict[str, str]) -> Any | None:
    """The version under this alias, if it has these tags and is whole."""
    version: Any = find_version(run.tracker.client, name, alias)
    deciding = {key: value for key, value in tags.items() if key != version_tags.CHECKS}  # timings always differ
    return (
        version if version and deciding.items() <= version.tags.items() and is_stored_whole(run.home, version) else None
    )


def _put_under(run: TrackedRun, alias: str, name: str, bundle: Bundle, tags: dict[str, str]) -> int:
    version = _holder(run, alias, name, tags)
    run.cached = version is not None
    if version is None:
        run.progress(0, 0, "copying the bundle to the registry")
        version = add_version(run.tracker, name, copy_to_registry(run.tracker, name, bundle.folder, tags), tags)
        run.tracker.client.set_registered_model_alias(name, alias, version.version)
    return int(version.version)


def _note_another_pass(run: TrackedRun, plan: Plan, champion: Any) -> None:
    tracker = run.tracker
    tags = {key: value for key, value in _lineage(run, plan).items() if key not in champion.tags}
    if champion.tags.get(version_tags.TESTS) != tests_key(plan):
        tags |= {version_tags.RETESTED: tracker.run_id} | _tests_tags(plan)
    set_tags(tracker.client, champion, tags)


def _lineage(run: TrackedRun, plan: Plan) -> dict[str, str]:
    tags = {key: without_secrets(value) for key, value in plan.recipe.tag_values.items()}
    return run.lineage | tags | ({version_tags.PARENT_RUN: run.parent_run} if run.parent_run else {})


def _tests_tags(plan: Plan) -> dict[str, str]:
    return {version_tags.TESTS: tests_key(plan), version_tags.TESTS_BY_KEY: json.dumps(tests_by_key(plan))}


def _identity(plan: Plan, bundle: Bundle) -> dict[str, str]:
    return {
        version_tags.BUILD: bundle.manifest.build_key,
        "kiln.target": plan.quant.scheme.target,
        version_tags.FINGERPRINT: bundle.manifest.model_fingerprint,
        version_tags.SOURCE: bundle.manifest.source.key,
    }


def _verdict_tags(plan: ServePlan) -> dict[str, str]:
    """How a version was judged. Its manifest says so too, and so a change makes a new version."""
    parsers = plan.recipe.serving.parsers
    return ({version_tags.PARSERS: json.dumps(parsers)} if parsers else {}) | {
        version_tags.BACKEND: plan.backend,
        version_tags.ENGINE: plan.engine.software,
        version_tags.JUDGED_ON: "own" if plan.held_out.is_own else "packaged",
        version_tags.JUDGED_CONTEXT: str(plan.served_limit),
    }


def _conditions(run: TrackedRun, plan: Plan, served: ServePlan, bundle: Bundle) -> dict[str, str]:
    tags = source_tags(plan.model.source) | {"kiln.hardware": served.engine.hardware}
    if plan.quant.data and kind_of_text(run.home, plan.quant.data.name) != "traffic":
        tags[version_tags.BASE_DATA] = plan.quant.data.name
    return tags | _lineage(run, plan) | _tests_tags(plan) | {version_tags.CHECKS: _checks_tag(bundle)}


def _checks_tag(bundle: Bundle) -> str:
    """As many checks as a tag holds. The manifest has them all."""
    checks = bundle.manifest.verification.checks if bundle.manifest.verification else ()
    names = ("name", "value", "low", "high", "limit", "outcome")
    rows = [{name: _rounded(getattr(check, name)) for name in names} for check in checks]
    while len(text := json.dumps(rows, separators=(",", ":"))) > MAX_TAG_CHARACTERS:
        rows.pop()
    return text


def _rounded(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value

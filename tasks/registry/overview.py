"""What the registry holds and how it came to, from tags alone: no file is fetched, and Prefect is not started."""

import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import ViewType

from kiln.core.recipe import NAME_PATTERN
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.search import all_models, all_runs, all_versions
from kiln.tasks.registry.versions import CANDIDATE, CHALLENGER, CHAMPION, no_such

# By the names of their checks, and of their run's metrics for versions that have no such tag.
FIGURES = {"KL": "kl", "perplexity ratio": "perplexity_ratio", "top-1 agreement": "top1_agreement"}
MOST_EVENTS = 1000  # of refusals


@dataclass(frozen=True)
class VersionSummary:
    version: int
    at: str  # when it was registered, in UTC
    backend: str | None  # on which it was judged. None while it waits for that
    hardware: str | None
    model: str | None
    figures: dict[str, float]
    mlflow_run_id: str | None
    remarks: list[str]
    tags: dict[str, str]  # the user's
    parent_run: str | None


@dataclass(frozen=True)
class Recalibrated:
    at: str
    action: str | None  # None if it has not ended, or failed
    reasons: str
    mlflow_run_id: str


@dataclass
class ModelStatus:
    name: str
    champion: VersionSummary | None
    challenger: VersionSummary | None  # waits for approval
    candidate: VersionSummary | None  # waits to be judged on other hosts
    last_recalibration: Recalibrated | None
    next_recalibration: str | None = None
    schedule_note: str | None = None  # why there is none, or why it may not run


@dataclass(frozen=True)
class Event:
    at: str
    event: str  # promoted, waiting, handed over, approved, rolled back or refused
    version: int | None
    reasons: str
    by: str | None = None
    backend: str | None = None
    mlflow_run_id: str | None = None


@dataclass(frozen=True)
class History:
    name: str
    champion: int | None
    versions: list[VersionSummary] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)  # the oldest first


def model_statuses(client: MlflowClient) -> list[ModelStatus]:
    statuses, experiments = [], _experiments(client)
    for model in (model for model in all_models(client) if re.fullmatch(NAME_PATTERN, model.name) and model.aliases):
        held = {alias: client.get_model_version(model.name, number) for alias, number in model.aliases.items()}
        held = {alias: one for alias, one in held.items() if version_tags.BUILD in one.tags}  # others are not Kiln's
        if not held:
            continue
        if (candidate := held.get(CANDIDATE)) and _is_judged_since(client, candidate, experiments):
            del held[CANDIDATE]
        summaries = [held.get(alias) and _summary(client, held[alias]) for alias in (CHAMPION, CHALLENGER, CANDIDATE)]
        where = f"tags.`kiln.name` = '{model.name}' AND tags.`kiln.flow` = 'recalibrate'"
        last = next(map(_recalibrated, client.search_runs(experiments, where, max_results=1)), None)
        statuses.append(ModelStatus(model.name, summaries[0], summaries[1], summaries[2], last))
    return statuses


def model_history(client: MlflowClient, name: str) -> History:
    versions = all_versions(client, name) if re.fullmatch(NAME_PATTERN, name) else None
    versions = versions and [one for one in versions if version_tags.BUILD in one.tags]  # others are not Kiln's
    events = [] if versions is None else _refusals(client, name)
    if not (versions or events):
        raise no_such(client, f"model {name}")
    for version in versions or ():
        events += _events_of(version)
    champion = client.get_registered_model(name).aliases.get(CHAMPION) if versions else None
    summaries = [_summary(client, version) for version in versions or ()]
    return History(name, champion and int(champion), summaries, sorted(events, key=lambda event: event.at))


def _summary(client: MlflowClient, version: Any) -> VersionSummary:
    tags = version.tags
    checks = {one["name"]: one["value"] for one in json.loads(tags.get(version_tags.CHECKS, "[]"))}
    figures = {key: checks[name] for name, key in FIGURES.items() if checks.get(name) is not None}
    if version_tags.BACKEND in tags and not checks:
        points = {key: client.get_metric_history(version.run_id, f"quality/{key}") for key in FIGURES.values()}
        figures = {key: some[-1].value for key, some in points.items() if some}
    remarks = {
        version_tags.APPROVED_BY: f"approved by {tags.get(version_tags.APPROVED_BY)}",
        version_tags.ROLLED_BACK: "rolled back",
        version_tags.FAILED_RETEST: f"did not pass its last retest, on {tags.get(version_tags.FAILED_ON)}",
    }
    if version_tags.REPLACED not in tags:
        remarks[version_tags.WAITS_FOR] = f"waits, since {tags.get(version_tags.WAITS_FOR)}"
    return VersionSummary(
        int(version.version),
        _time(version.creation_timestamp),
        tags.get(version_tags.BACKEND),
        tags.get("kiln.hardware"),
        tags.get("kiln.model"),
        figures,
        version.run_id,
        [remark for tag, remark in remarks.items() if tag in tags],
        version_tags.users_tags(tags),
        tags.get(version_tags.PARENT_RUN),
    )


def _events_of(version: Any) -> list[Event]:
    tags, number, backend = version.tags, int(version.version), version.tags.get(version_tags.BACKEND)
    replaced = tags.get(version_tags.REPLACED, "none")
    kind, why = "promoted", "it passed" + ("" if replaced == "none" else f"; a rollback returns to version {replaced}")
    if not backend:
        kind, why = "handed over", "other hosts are to judge it"
    elif version_tags.WAITS_FOR in tags:
        kind, why = "waiting", tags[version_tags.WAITS_FOR]
    events = [Event(_time(version.creation_timestamp), kind, number, why, None, backend, version.run_id)]
    if version_tags.APPROVED_AT in tags:
        reason, person = tags.get(version_tags.APPROVAL_REASON, ""), tags.get(version_tags.APPROVED_BY)
        events.append(Event(tags[version_tags.APPROVED_AT], "approved", number, reason, person))
    if tags.keys() & {version_tags.ROLLED_BACK, version_tags.ROLLED_BACK_AT}:
        at = tags.get(version_tags.ROLLED_BACK_AT) or _time(version.last_updated_timestamp)
        reason, person = (
            tags.get(version_tags.ROLLBACK_REASON, "no reason given"),
            tags.get(version_tags.ROLLED_BACK_BY),
        )
        events.append(Event(at, "rolled back", number, reason, person))
    return events


def _refusals(client: MlflowClient, name: str) -> list[Event]:
    """Trials and runs that only judge ask for no promotion, and a recalibration's verdict is its child's."""
    where = f"tags.`kiln.name` = '{name}' AND tags.`kiln.verdict` != 'pass' AND params.until = 'null'"
    events = []
    for run in all_runs(client, _experiments(client), where, MOST_EVENTS):
        if (tags := run.data.tags).get("kiln.flow") in ("release", "promote") and "kiln.model_version" not in tags:
            at, why = _time(run.info.end_time or run.info.start_time), tags.get("kiln.reasons", "")
            why = f"{tags['kiln.verdict']}: {why}"
            events.append(Event(at, "refused", None, why, None, tags.get("kiln.backend"), run.info.run_id))
    return events


def _is_judged_since(client: MlflowClient, candidate: Any, experiments: list[str]) -> bool:
    if not re.fullmatch(r"\w+", build := candidate.tags[version_tags.BUILD]):
        return False
    where = f"tags.`{version_tags.BUILD}` = '{build}' AND tags.`kiln.verdict` != ''"
    return bool(
        client.search_runs(experiments, f"{where} AND start_time > {candidate.creation_timestamp}", max_results=1)
    )


def _recalibrated(run: Any) -> Recalibrated:
    tags = run.data.tags
    reasons = tags.get("kiln.reasons") or tags.get("kiln.error") or run.info.status.lower()
    action = ", ".join(filter(None, (tags.get("kiln.action"), tags.get("kiln.verdict")))) or None
    return Recalibrated(_time(run.info.start_time), action, reasons, run.info.run_id)


def _experiments(client: MlflowClient) -> list[str]:
    return [one.experiment_id for one in client.search_experiments(ViewType.ACTIVE_ONLY, max_results=1000)]


def _time(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="milliseconds")

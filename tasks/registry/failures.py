"""A registered bundle that fails the gate is marked so, until it does better on as true a backend."""

from typing import Any

from kiln.core.bundle.manifest import Manifest
from kiln.core.choices import Backend
from kiln.core.evaluation.gaps import Gap
from kiln.serving.backends import backend_rank
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.identity import BundleId
from kiln.tasks.registry.search import all_versions
from kiln.tasks.registry.version_tags import set_tags
from kiln.tasks.registry.versions import champion_number
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.tracking import Tracker


def note_failure(tracker: Tracker, name: str, bundle: Manifest, backend: Backend, reasons: list[str]) -> None:
    """Tag the bundle's versions as failed, and announce it if one is the champion. Their manifests stay as they are."""
    champion = champion_number(tracker.client, name)
    for version in _versions_of(tracker, name, bundle):
        if max(_rank(version, version_tags.BACKEND), _rank(version, version_tags.FAILED_ON)) > backend_rank(backend):
            continue
        set_tags(tracker.client, version, {version_tags.FAILED_ON: backend, version_tags.FAILED_RETEST: tracker.run_id})
        if int(version.version) == champion:
            news = f"Version {champion} did not pass its retest, and is still the champion: {'; '.join(reasons)}."
            announce("retest_failed", name, news, tracker.run_id)


def failure_gaps(tracker: Tracker, name: str, bundle: Manifest, backend: Backend) -> list[Gap]:
    for version in _versions_of(tracker, name, bundle):
        if _rank(version, version_tags.FAILED_ON) > backend_rank(backend):
            failed_on = version.tags[version_tags.FAILED_ON]
            reason = f"as version {version.version} it did not pass on {failed_on}; run `kiln promote` there"
            return [Gap("no failure on a truer backend", reason, "faithful")]
    return []


def clear_failures(tracker: Tracker, name: str, bundle: Manifest) -> None:
    """Take the marks off the bundle's versions, after a run that found neither a fault nor such a gap."""
    for version in _versions_of(tracker, name, bundle):
        for key in {version_tags.FAILED_RETEST, version_tags.FAILED_ON} & version.tags.keys():
            tracker.client.delete_model_version_tag(name, version.version, key)


def _versions_of(tracker: Tracker, name: str, bundle: Manifest) -> list[Any]:
    wanted = BundleId.of(bundle)
    return [version for version in all_versions(tracker.client, name) if BundleId.in_tags(version).matches(wanted)]


def _rank(version: Any, tag: str) -> int:
    return backend_rank(version.tags.get(tag))

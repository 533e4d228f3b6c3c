"""What was rolled back stays out until a person approves it, however often it is made again."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from mlflow import MlflowClient

from kiln.core.bundle.manifest import Manifest
from kiln.core.disk.home import open_home
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.identity import BundleId
from kiln.tasks.registry.promotion import was_champion
from kiln.tasks.registry.search import all_versions
from kiln.tasks.registry.stored_bundle import stored_manifest
from kiln.tasks.registry.versions import find_version

_KEPT = "kiln.hold."  # on the registered model, followed by the number of a version that was pruned


@dataclass(frozen=True)
class Hold:
    version: int
    build_key: str | None
    fingerprint: str | None  # this and the next are None if no manifest of that version is left
    source: str | None

    def covers(self, candidate: Manifest, champion: Manifest | None) -> bool:
        """Whether it keeps the candidate out. A rollback to other weights holds these, however they are quantized."""
        if BundleId(self.build_key, self.fingerprint).matches(BundleId.of(candidate)):
            return True
        return candidate.source.key == self.source and not (champion and champion.source.key == self.source)


def find_holds(client: MlflowClient, name: str) -> list[Hold]:
    kept = client.get_registered_model(name).tags
    holds = [Hold(**json.loads(value)) for key, value in kept.items() if key.startswith(_KEPT)]
    return holds + [_hold(one) for one in all_versions(client, name) if version_tags.ROLLED_BACK in one.tags]


def keep_hold(client: MlflowClient, version: Any) -> None:
    """Move a version's hold to its registered model. Call before the version is deleted."""
    if version_tags.ROLLED_BACK in version.tags:
        client.set_registered_model_tag(version.name, f"{_KEPT}{version.version}", json.dumps(asdict(_hold(version))))


def lift_holds(client: MlflowClient, name: str, approved: Manifest) -> None:
    """Lift the holds on this very bundle. Who rolled it back, and why, stays on record."""
    kept = client.get_registered_model(name).tags
    for hold in (hold for hold in find_holds(client, name) if hold.covers(approved, approved)):
        if (key := f"{_KEPT}{hold.version}") in kept:
            client.delete_registered_model_tag(name, key)
        else:
            client.delete_model_version_tag(name, str(hold.version), version_tags.ROLLED_BACK)


def standing_rollback(client: MlflowClient, name: str) -> Any | None:
    """The newest former champion, if it was rolled back since any approval. Recalibration then holds still."""
    champions = filter(was_champion, all_versions(client, name))
    newest, champion = max(champions, key=lambda one: int(one.version), default=None), find_version(client, name)
    if not (newest and champion and version_tags.ROLLED_BACK in newest.tags) or newest.version == champion.version:
        return None
    is_overruled = champion.tags.get(version_tags.APPROVED_AT, "") > newest.tags.get(version_tags.ROLLED_BACK_AT, "")
    return None if is_overruled else newest


def _hold(version: Any) -> Hold:
    manifest = stored_manifest(open_home(), version)
    keys = (manifest.model_fingerprint, manifest.source.key) if manifest else (None, None)
    return Hold(int(version.version), version.tags.get(version_tags.BUILD), *keys)

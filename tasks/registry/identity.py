"""Whether two versions or manifests stand for the same bundle."""

from dataclasses import astuple, dataclass
from typing import Any

from kiln.core.bundle.manifest import Manifest
from kiln.core.disk.home import open_home
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.stored_bundle import stored_manifest


@dataclass(frozen=True)
class BundleId:
    """A bundle's two keys; None where a record lacks one. Either can change while the other stays."""

    build_key: str | None  # of the inputs and the methods that made it
    fingerprint: str | None  # of the files that vLLM loads

    @classmethod
    def of(cls, manifest: Manifest) -> "BundleId":
        return cls(manifest.build_key, manifest.model_fingerprint)

    @classmethod
    def in_tags(cls, version: Any) -> "BundleId":
        return cls(version.tags.get(version_tags.BUILD), version.tags.get(version_tags.FINGERPRINT))

    @classmethod
    def stored(cls, version: Any, manifest: Manifest | None) -> "BundleId":
        """A version's keys, with the fingerprint of its stored manifest: early versions have no such tag."""
        return cls(version.tags.get(version_tags.BUILD), manifest.model_fingerprint if manifest else None)

    def matches(self, other: "BundleId") -> bool:
        """Whether they share a key. A rollback or a failure thus also counts against a bundle that is made again."""
        return any(ours and ours == theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True))

    def has_same_files(self, other: "BundleId") -> bool:
        """The stricter test, for sparing a comparison. The build key decides only where a fingerprint is unknown."""
        return self.fingerprint == other.fingerprint if self.fingerprint and other.fingerprint else self.matches(other)


def is_same_bundle(version: Any, other: Any) -> bool:
    """Whether two versions match. The other's manifest is fetched only if the tags leave that open."""
    ours, theirs = BundleId.in_tags(version), BundleId.in_tags(other)
    if ours.fingerprint and not theirs.fingerprint:
        theirs = BundleId.stored(other, stored_manifest(open_home(), other))
    return ours.matches(theirs)

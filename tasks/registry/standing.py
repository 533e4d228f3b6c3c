"""A bundle's standing before it is served: the gate's verdict, and any approval, rollback or failed retest."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kiln.core.bundle.manifest import MANIFEST, Manifest, describe_problems
from kiln.core.errors import InputError, KilnError
from kiln.tasks.registry import version_tags

_VERDICT_NOTES = {
    None: "This bundle has not been judged. `kiln promote` runs the gate on it.",
    "inconclusive": "The gate's verdict on this bundle is inconclusive: it did not pass.",
    "fail": "This bundle failed the gate.",
}
OF_ORIGINAL = "The gate judged the published checkpoint as the fork serves it, and not the bundle's own weights."
_TAG_NOTES = {
    version_tags.ROLLED_BACK: "This version was rolled back.",
    version_tags.FAILED_RETEST: "This version did not pass its last retest.",
}


@dataclass(frozen=True)
class Standing:
    verdict: str | None = None  # pass, fail, inconclusive or approved. None if what is served was not judged
    notes: tuple[str, ...] = ()


def find_standing(bundle: Path, manifest: Manifest, tags: Mapping[str, str], *, allow_failed: bool) -> Standing:
    """A bundle's standing; one that failed is refused. `tags` are its version's, if the registry named it."""
    if manifest.checksum != manifest.own_checksum():
        raise KilnError(describe_problems(bundle, [f"{MANIFEST} does not match its checksum"]))
    verdict = manifest.verification.verdict if manifest.verification else None
    # One that passed or was approved stays servable, or a failed retest would keep production from restarting.
    if version_tags.FAILED_RETEST in tags and verdict != "pass" and version_tags.APPROVED_BY not in tags:
        verdict = "fail"
    if verdict == "fail" and not allow_failed:
        raise InputError(f"The bundle {bundle} failed the gate. Serve one that passed, or insist with --allow-failed.")
    notes = [_VERDICT_NOTES[verdict]] if verdict in _VERDICT_NOTES else []
    if verdict != "fail" and (approver := tags.get(version_tags.APPROVED_BY)):
        reason = tags.get(version_tags.APPROVAL_REASON)
        verdict, notes = "approved", [f"This version was approved by {approver}: {reason}"]
    if manifest.verification and manifest.verification.of_original:
        notes.append(OF_ORIGINAL)
    return Standing(verdict, (*notes, *(note for tag, note in _TAG_NOTES.items() if tag in tags)))


def for_the_original(standing: Standing, how: str) -> Standing:
    """The standing of a bundle's original, served in its place: no verdict is about that, unless the gate served it."""
    if OF_ORIGINAL in standing.notes:
        return Standing(standing.verdict, (*standing.notes, f"The bundle's original is served, {how}."))
    judged = (
        f"The verdict ({standing.verdict}) is of the bundle's own weights" if standing.verdict else "It is unjudged"
    )
    return Standing(None, (*standing.notes, f"The bundle's original is served, {how}. {judged}."))

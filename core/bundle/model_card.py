"""A bundle's README.md. Kiln writes the first version; from then on it is the user's to edit or delete."""

import re
import shutil
from pathlib import Path

from kiln.core.bundle.manifest import CARD, Manifest, is_bundle, read_manifest
from kiln.core.disk.files import file_sha256
from kiln.core.numerics.devices import DEVICES


def public_name(manifest: Manifest) -> str | None:
    """The source's hub id. A folder's name is private."""
    return manifest.source.model if manifest.source.revision else None


def shown(text: object) -> str:
    """Escape a value, so that Markdown shows it as plain text."""
    return re.sub(r"[^A-Za-z0-9 .,/-]", lambda found: f"&#{ord(found[0])};", str(text))


def write_card(bundle: Path, manifest: Manifest, header: str, form: str, facts: dict[str, str], advice: str) -> None:
    """Write the bundle's README.md.

    `header` is its YAML. `facts` and `advice` are Markdown, so what comes from outside must pass through `shown`.
    """
    hub_id, revision = public_name(manifest), manifest.source.revision
    source = f"{shown(hub_id)} at {shown(revision)}" if hub_id else "a checkpoint whose hashes are in `manifest.json`"
    if base := manifest.source.base:
        merged_into = f"{shown(base.model)} at {shown(base.revision)}" if base.revision else "a checkpoint of its own"
        source += f": a LoRA adapter, merged into {merged_into}"
    rows = "\n".join(f"| {name} | {fact} |" for name, fact in ({"Source": source} | facts).items())
    text = f"""---
{header}
---
# {shown(hub_id or "A model")} in {form} for {DEVICES[manifest.target].label}

| | |
|---|---|
{rows}

{advice}

`manifest.json` says on which backend the bundle was benchmarked, if on any. The source model's licence applies.
"""
    (bundle / CARD).write_text(text, encoding="utf-8")


def keep_edited_card(earlier: Path, successor: Path) -> None:
    """Carry a card that the user has edited into `successor`, before that takes the place of `earlier`."""
    card = earlier / CARD
    if is_bundle(earlier) and card.is_file() and file_sha256(card) != read_manifest(earlier).files.get(CARD):
        shutil.copyfile(card, successor / CARD)

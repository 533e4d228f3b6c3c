"""The model card of a copy that may be published."""

import shlex

import yaml

from kiln.core.bundle.manifest import CheckRecord
from kiln.core.bundle.model_card import public_name
from kiln.core.bundle.shares import Shares
from kiln.core.numerics.devices import DEVICES
from kiln.core.table import as_text
from kiln.serving.export.release import Exported
from kiln.serving.export.script import flag_lines, render
from kiln.serving.flags import without_flags, without_paths

SETTINGS = ("VLLM_SCALE_ADJUSTMENT", "VLLM_HPU_FORCE_CHANNEL_FP8", "PT_HPU_ENABLE_LAZY_COLLECTIVES")
RECIPE_KEYS = {"data": ("max_tokens", "seed"), "quantization": ("preset", "effort", "keep_share", "max_kl", "cards")}


def published_card(release: Exported, shares: Shares, licence: str | None) -> str:
    manifest, stated = release.manifest, release.manifest.source.card
    source, base = public_name(manifest), manifest.source.base
    ancestor = (base and base.model) or stated.get("base_model")
    header = {
        "base_model": source or ancestor,
        "base_model_relation": "quantized" if source and not base else None,
        **({"license": licence} if licence else {key: stated.get(key) for key in ("license", "license_name")}),
        "library_name": "transformers",
        "tags": [*(name for name, share in vars(shares).items() if share), "compressed-tensors", "gaudi", "vllm"],
    }
    recipe = {key: manifest.recipe.get(part, {}).get(key) for part, keys in RECIPE_KEYS.items() for key in keys}
    recipe |= {"scale_method": manifest.scale_method, "samples": manifest.data.samples or None}
    recipe |= {"group_size": shares.int4 and manifest.recipe.get("quantization", {}).get("group_size")}
    judged = manifest.judged
    recipe |= {"kv_cache": release.kv_cache}
    return render(
        "card.md.jinja",
        header=yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False),
        name=as_text(release.name),
        version=release.version,
        device=DEVICES[manifest.target].label,
        source=source and f"{as_text(source)} at {as_text(str(manifest.source.revision))}",
        ancestor=ancestor and as_text(ancestor),
        licence=header.get("license") and as_text(str(header["license"])),
        shares=shares.described,
        recipe={key: as_text(str(value)) for key, value in recipe.items() if value is not None},
        judged=judged,
        engine=as_text(judged.engine),
        checks=[check_cells(check) for check in judged.checks],
        settings=[f"{name}={shlex.quote(value)}" for name in SETTINGS if (value := release.env.get(name))],
        flags=flag_lines(without_paths(without_flags(release.flags, "--served-model-name"))),
    )


def check_cells(check: CheckRecord) -> list[str]:
    """Its name, value, limit and outcome, as Markdown."""
    value = "" if check.value is None else f"{check.value:.4g}"
    value += "" if check.low is None or check.high is None else f" ({check.low:.4g} to {check.high:.4g})"
    limit = "" if check.limit is None else f"{check.bound or ''} {check.limit:.4g}".strip()
    return [as_text(check.name), value, as_text(limit), check.outcome]

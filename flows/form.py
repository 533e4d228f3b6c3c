"""Make a deployment's form short: it asks for the model, the data and the preset, and folds the rest away."""

from typing import Any

from kiln.core.presets import PRESETS
from kiln.core.recipe import SHORT_FORMS, Recipe

FIRST = ("model", "data", "name", "target", "quantization")
LABELS = {"data": ("Calibration data", "File or dataset"), "quantization": ("Quantization", "Preset")}
CHOICES = {"quantization": list(PRESETS)}


def shorten_form(flow: Any, *, is_scheduled: bool) -> None:
    """Change the schema that Prefect draws. It still takes every whole recipe."""
    schema = flow.parameters.definitions.get(Recipe.__name__)
    if not schema or "position" in schema["properties"]["model"]:
        return
    fields = schema["properties"]
    sections = [name for name, field in Recipe.model_fields.items() if hasattr(field.default, "model_dump")]
    for name in sections:
        fields[name] = _folded(name, fields[name])
    if not is_scheduled:
        del fields["schedule"], schema["additionalProperties"]  # the recipe itself still refuses unknown keys
    order = dict.fromkeys([*FIRST, *(name for name in sections if name in fields), *fields])
    schema["properties"] = {name: fields[name] | {"position": place} for place, name in enumerate(order)}
    schema["properties"]["format_version"]["position"] = len(order)


def _folded(name: str, field: dict[str, Any]) -> dict[str, Any]:
    section = Recipe.model_fields[name].default
    title, label = LABELS.get(name, (name.capitalize(), "Defaults"))
    short: dict[str, Any] = {"type": "null", "title": label}
    default, description = None, section.__doc__
    if key := SHORT_FORMS.get(name):
        short = {"type": "string", "title": label} | ({"enum": CHOICES[name]} if name in CHOICES else {})
        default, description = getattr(section, key), type(section).model_fields[key].description
    whole = {key: value for key, value in field.items() if key in ("$ref", "allOf")} | {"title": "All settings"}
    return {"title": title, "description": description, "anyOf": [short, whole], "default": default}

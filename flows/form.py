"""Make a deployment's form short: it asks for the model, the data and the preset, and folds the rest away."""

from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate

from kiln.core.presets import PRESETS
from kiln.core.recipe import SHORT_FORMS, Recipe

SCHEDULED_FLOWS = ("recalibrate", "retest")
FIRST = ("model", "data", "name", "target", "quantization")
LABELS = {"data": ("Calibration data", "File or dataset"), "quantization": ("Quantization", "Preset")}
CHOICES = {"quantization": list(PRESETS)}


def shorten_form(client: SyncPrefectClient, deployment: UUID, flow: Any) -> None:
    """Change the schema that Prefect draws. It still takes every whole recipe."""
    parameters = flow.parameters.model_copy(deep=True)
    if schema := parameters.definitions.get(Recipe.__name__):
        _shorten(schema, parameters.definitions, is_scheduled=flow.name in SCHEDULED_FLOWS)
        client.update_deployment(
            deployment, DeploymentUpdate(parameter_openapi_schema=parameters.model_dump_for_openapi())
        )


def _shorten(schema: dict[str, Any], definitions: dict[str, Any], *, is_scheduled: bool) -> None:
    fields = schema["properties"]
    sections = [name for name, field in Recipe.model_fields.items() if hasattr(field.default, "model_dump")]
    for name in sections:
        definitions[type(Recipe.model_fields[name].default).__name__]["title"] = "All settings"
        fields[name] = _folded(name, fields[name])
    for field in (field for name, field in fields.items() if name not in sections):
        for choice in field.get("anyOf", ()):
            choice["title"] = "Unset" if choice["type"] == "null" else "Set"
            # Out here, Prefect names the field beside Submit. Within a choice, its error is out of sight.
            field |= {"pattern": choice.pop("pattern")} if "pattern" in choice else {}
    del fields["format_version"], schema["additionalProperties"]  # the recipe itself still refuses unknown keys
    if not is_scheduled:
        del fields["schedule"]
    order = dict.fromkeys([*FIRST, *(name for name in sections if name in fields), *fields])
    schema["properties"] = {name: fields[name] | {"position": place} for place, name in enumerate(order)}


def _folded(name: str, field: dict[str, Any]) -> dict[str, Any]:
    section = Recipe.model_fields[name].default
    title, label = LABELS.get(name, (name.capitalize(), "Defaults"))
    short: dict[str, Any] = {"type": "null", "title": label}
    default, description = None, section.__doc__
    if key := SHORT_FORMS.get(name):
        short = {"type": "string", "title": label} | ({"enum": CHOICES[name]} if name in CHOICES else {})
        default, description = getattr(section, key), type(section).model_fields[key].description
    whole = {key: value for key, value in field.items() if key in ("$ref", "allOf")}
    return {"title": title, "description": description, "anyOf": [short, whole], "default": default}

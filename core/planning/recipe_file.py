"""A recipe from a YAML file or an INC QUANT_CONFIG, and from flags that override either."""

import difflib
import logging
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from kiln.core.choices import INC_OPTIONS
from kiln.core.data.options import absolute_source, split_options
from kiln.core.disk.text import read_text
from kiln.core.errors import InputError
from kiln.core.inc.quant_config import QuantConfig, quant_config_in
from kiln.core.recipe import DEMO, DEMO_SUBJECT, Recipe, changed, nest, tag_pairs

log = logging.getLogger(__name__)

MAX_RECIPE_BYTES = 1 << 20
KNOWN_KEYS = tuple(DEMO.flat())
SECTIONS = {key.partition(".")[0] for key in KNOWN_KEYS if "." in key}
INPUT_PATHS = (
    "model",
    "base",
    "data.source",
    "measure.recordings",
    "serving.buckets",
    "benchmark.source",
    "benchmark.fresh_source",
    "benchmark.cases",
    "benchmark.task_data",
    "benchmark.task_examples",
    "schedule.traffic",
)
CHOICES = (
    "target",
    "until",
    "measure.device",
    "measure.precision",
    "quantization.preset",
    "quantization.scale_method",
    "quantization.effort",
    "quantization.kv_cache",
    "serving.backend",
    "benchmark.profile",
    "gate.require_backend",
    "gate.new_model",
    "gate.defaults",
    "parent_run",
)
# Left blank, as by a template's unset variable, these would mean other inputs, another name or other limits.
_NEVER_BLANK = (*INPUT_PATHS, "name", "revision", "parent_run", *(key for key in KNOWN_KEYS if key.startswith("gate.")))
MERGED_AT_ONCE, MERGE_DEPTH = 8, 3
_FIELDS = {
    f"{section}.{key}": str(field.annotation)
    for section in SECTIONS
    for key, field in type(getattr(DEMO, section)).model_fields.items()
}
LISTS = {key for key, kind in _FIELDS.items() if kind.startswith("tuple")}
WHOLE_NUMBERS = {key for key, kind in _FIELDS.items() if re.search(r"\bint\b", kind)} - LISTS
_SHOWN = reprlib.Repr()
_SHOWN.maxstring = 80


def load_recipe(
    path: Path | None = None, overrides: Mapping[str, Any] | None = None, default: Recipe | None = None
) -> Recipe:
    """Read and check a recipe.

    `overrides` has dotted keys. With no model named, `default` supplies the rest; with nothing named, the demo.
    """
    from_file, origins = _read_file(path) if path else ({}, {})
    overrides = dict(overrides or {})
    if "model" in overrides and overrides["model"] != from_file.get("model", overrides["model"]):
        from_file.pop("revision", None)  # it belongs to the model that was replaced
    if "base" in overrides and overrides["base"] != from_file.get("base", overrides["base"]):
        from_file.pop("base_revision", None)
    if from_file.get("tags") and overrides.get("tags"):
        overrides["tags"] = [*tag_pairs(from_file["tags"]), *tag_pairs(overrides["tags"])]
    given = from_file | overrides
    if unknown := [key for key in given if key not in KNOWN_KEYS]:
        raise InputError(f"{origins.get(unknown[0], 'Recipe')}: {_unknown_key(unknown[0])}")

    try:
        recipe = Recipe.model_validate(nest(given if "model" in given else (default or DEMO).flat() | given))
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        origin = "Flag" if key in overrides else origins.get(key, "Recipe")
        if key == "format_version":
            raise InputError(f"{origin}: this Kiln reads recipe format 1 only. Upgrade Kiln.") from None
        if first["type"] == "value_error":  # the value is not repeated: it may hold a secret
            raise InputError(f"{origin}: {key}: {first['ctx']['error']}.") from None
        if key == "parent_run":
            raise InputError(f"{origin}: parent_run takes the id of an MLflow run, of 32 characters.") from None
        is_name = first["type"] == "string_pattern_mismatch"
        rule = "Use up to 100 of the letters A to Z, digits, - and _, and begin with a letter or digit"
        shown = _SHOWN.repr(first["input"])
        raise InputError(f"{origin}: {key} cannot be {shown}. {rule if is_name else first['msg']}.") from None
    if "model" not in given and not default:
        _check_is_demo(path, given)
    return recipe


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """The recipe as it can be saved in any folder."""
    flat = recipe.flat()
    paths = {key: absolute_source(flat[key]) for key in INPUT_PATHS if flat[key]}
    return changed(recipe, paths | {"output": recipe.output and str(Path(recipe.output).expanduser().absolute())})


def _check_is_demo(path: Path | None, given: Mapping[str, Any]) -> None:
    """Refuse the demo as a stand-in for a model that was left out. Flags may still vary how it is made."""
    if path:
        raise InputError(f"{path} names no model. Add `model:` to it, or give --model.")
    if named := [key for key in DEMO_SUBJECT if key in given]:
        raise InputError(f"{named[0]} is given, but no model. Add --model; the demo runs only if nothing is named.")
    if output := given.get("output"):
        from kiln.core.bundle.manifest import is_bundle, read_manifest

        if is_bundle(folder := Path(output).expanduser()) and read_manifest(folder).source.model != DEMO.model:
            raise InputError(f"{folder} holds another model than the demo's. Add --model, or choose a new folder.")


def _unknown_key(key: str) -> str:
    if key in SECTIONS:
        fields = ", ".join(known.partition(".")[2] for known in KNOWN_KEYS if known.startswith(f"{key}."))
        return f"'{key}' is a section. Indent its keys below it: {fields}."
    field = key.rpartition(".")[2]
    misplaced = [known for known in KNOWN_KEYS if known.rpartition(".")[2] == field]
    close = misplaced or difflib.get_close_matches(key[:100], KNOWN_KEYS, n=1)
    advice = f"Did you mean {' or '.join(map(repr, close))}?" if close else "`kiln recipe` prints every key."
    return f"unknown key {_SHOWN.repr(key)}. {advice}"


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Values by dotted key, and where each stands in the file."""
    text = read_text(path, MAX_RECIPE_BYTES)
    if config := quant_config_in(text, str(path)):
        return _from_quant_config(config, path), {}
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    # Text pasted from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=[:-])\xa0", lambda spaces: " " * len(spaces[0]), text)
    try:
        values, origins = _parse_yaml(text, path)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or error
        raise InputError(
            f"{where}: not valid YAML ({str(problem)[:200]}). Indent with spaces; quote text that has ':'."
        ) from None

    for key in CHOICES:
        if isinstance(values.get(key), str):
            values[key] = values[key].strip().lower()
    # A recipe travels with its data, so a relative path is looked for beside it first.
    for key in INPUT_PATHS:
        value = values.get(key)
        if isinstance(value, str) and (location := split_options(value)[0]) and os.path.lexists(path.parent / location):
            values[key] = str((path.parent / location).absolute()) + value.removeprefix(location)
    return values, origins


def _parse_yaml(text: str, path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value]  # a closing --- opens another
    if len(documents) > 1:
        raise InputError(
            f"{path}, line {documents[1].start_mark.line + 1}: a second recipe begins. Keep one in a file."
        )
    root = next(iter(documents), None)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(
            f"{path} is not a recipe: it has no 'key: value' lines. `kiln recipe` prints one to start from."
        )
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}

    def walk(mapping: yaml.MappingNode, prefix: str) -> None:
        for key_node, node in _with_merged(mapping):
            where = f"{path}, line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a plain word.")
            key = prefix + key_node.value.strip().lower().replace("-", "_")
            if key.startswith(("x_", ".")):  # by convention, it only holds what `<<` takes in elsewhere
                continue
            if key in origins:
                raise InputError(f"{where}: {_SHOWN.repr(key)} is given twice. Keep one.")
            origins[key] = where
            if isinstance(node, yaml.MappingNode) and key == "tags":
                if not all(isinstance(part, yaml.ScalarNode) for pair in node.value for part in pair):
                    raise InputError(f"{where}: each tag takes one value, with nothing nested in it.")
                values[key] = [f"{name.value}={value.value}" for name, value in node.value]
            elif isinstance(node, yaml.MappingNode) and not prefix:
                walk(node, f"{key}.")
            elif not isinstance(node, yaml.ScalarNode):
                if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
                    raise InputError(f"{where}: {_SHOWN.repr(key)} takes a value or a list, with nothing nested in it.")
                values[key] = [item.value for item in node.value]
            elif node.tag.endswith(":null"):
                if key in ("model", "data.source") or (key in _NEVER_BLANK and not node.value):
                    raise InputError(f"{where}: '{key}' has no value. Give it one, or remove the line.")
                if key not in (*KNOWN_KEYS, *SECTIONS):
                    raise InputError(f"{where}: {_unknown_key(key)}")
            elif key in WHOLE_NUMBERS and re.fullmatch(r"\d+\.\d{3}", node.value):
                raise InputError(f"{where}: {key} is {node.value}, which may mean thousands. Write it in digits alone.")
            elif key in LISTS:
                values[key] = [node.value]
            else:
                # Left as typed: YAML would read the revision 0123 as octal, and the column `no` as false.
                values[key] = int(node.value) if key == "format_version" else node.value

    walk(root, "")
    return values, origins


def _with_merged(mapping: yaml.MappingNode, depth: int = 0) -> list[tuple[yaml.Node, yaml.Node]]:
    """A mapping's entries, and those of the mappings under its `<<` that it does not give itself."""
    entries = [entry for entry in mapping.value if not entry[0].tag.endswith(":merge")]
    for merged in (node for key, node in mapping.value if key.tag.endswith(":merge")):
        others = merged.value if isinstance(merged, yaml.SequenceNode) else [merged]
        if (
            depth == MERGE_DEPTH
            or len(others) > MERGED_AT_ONCE
            or not all(isinstance(one, yaml.MappingNode) for one in others)
        ):
            raise ValueError(f"<< takes up to {MERGED_AT_ONCE} mappings, {MERGE_DEPTH} deep")
        for other in others:
            given = {str(key.value) for key, _ in entries}
            entries += [entry for entry in _with_merged(other, depth + 1) if str(entry[0].value) not in given]
    return entries


def _from_quant_config(config: QuantConfig, path: Path) -> dict[str, Any]:
    if config.unknown_keys:
        log.warning("%s: ignoring %s, as INC does.", path, ", ".join(config.unknown_keys))
    options = [option for option, setting in INC_OPTIONS.items() if setting in config.runtime_options.items()]
    return {
        "target": config.device_for_scales,
        "quantization.preset": "intel",
        "quantization.scale_method": config.scale_method,
        "quantization.allow_names": config.modules.allow_names,
        "quantization.allow_types": config.modules.allow_types,
        "quantization.block_names": config.modules.block_names,
        "quantization.block_types": config.modules.block_types,
        "quantization.inc_options": options,
    }

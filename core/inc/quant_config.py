"""Read a QUANT_CONFIG, INC's settings file, as Kiln's choices. What Kiln cannot honour is refused."""

import difflib
import re
import reprlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kiln.core.choices import ScaleMethodName, Target
from kiln.core.errors import InputError
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.strict_json import parse_json
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS, ScaleMethod
from kiln.core.numerics.scale_rules import ACTIVATION_BACKOFF, WEIGHT_BACKOFF

MAX_LIST_ENTRIES = 10_000
MAX_PATTERN_LENGTH = 1_000

_BOOLEANS = ("true", "false")
# Key -> the values that Kiln can honour, and why no others.
_RESTRICTED = {
    "mode": (("quantize", "measure"), "Kiln measures and quantizes"),
    "observer": (("maxabs",), "Kiln records one largest magnitude per tensor"),
    "fp8_config": (("e4m3",), "Kiln writes E4M3 only"),
    "hp_dtype": (("bf16",), "vLLM on Gaudi always computes in BF16"),
    "fake_quant": (("false",), "Kiln releases real FP8 weights"),
    "seperate_measure_files": (("true",), "all ranks would share one scale file"),  # INC's spelling
    "row_parallel_linear_allreduce_quantization": (("false",), "INC itself fails with it"),
}
_RUNTIME_FLAGS = ("use_qdq", "recalc_scales", "ignore_modules_wo_measures")
# These steer INC's own measuring, or nothing at all, and change no scale.
_WITHOUT_EFFECT = ("method", "quantize_weight", "calibration_sample_interval", "measure_on_hpu", "measure_exclude")
_KEYS = (
    *_RESTRICTED,
    *_RUNTIME_FLAGS,
    *_WITHOUT_EFFECT,
    *("scale_method", "scale_params", "scale_format", "dynamic_quantization", "device_for_scales"),
    *("allowlist", "blocklist", "whitelist", "blacklist", "dump_stats_path"),
)
# `scale_method` and others are missing here because Kiln's own recipes may have them.
_TELLTALE_KEYS = ("mode", "dump_stats_path", "observer", "allowlist", "blocklist", "whitelist", "blacklist")
_TELLTALE_KEY_IN_JSON = re.compile(rf"""[{{,]\s*["'] *(?:{"|".join(_TELLTALE_KEYS)}) *["']\s*:""", re.IGNORECASE)
_RULE_DEFAULTS = {"granularity": "pts", "scale_value_type": "maxabs", "rounding_method": "identity", "backoff": 1.0}


@dataclass(frozen=True)
class QuantConfig:
    scale_method: ScaleMethodName = "maxabs_hw"
    modules: ModuleFilter = field(default_factory=ModuleFilter)
    device_for_scales: Target | None = None
    dump_stats_path: str | None = None
    runtime_options: dict[str, str | bool] = field(default_factory=dict)  # change no scale; for `write_tree`
    unknown_keys: tuple[str, ...] = ()  # INC ignores these too


def is_quant_config(data: dict[str, Any]) -> bool:
    """Whether a parsed file is INC's rather than a Kiln recipe."""
    return isinstance(data, dict) and any(_folded(key) in _TELLTALE_KEYS for key in data)


def quant_config_in(text: str, origin: str) -> QuantConfig | None:
    """Parse a file's text if it is a QUANT_CONFIG. Broken JSON in one is an error here, not a bad recipe later."""
    if not _TELLTALE_KEY_IN_JSON.search(text):
        return None
    data = parse_json(text, origin, "A QUANT_CONFIG has double quotes, no comments and no comma before a bracket.")
    return parse_quant_config(data, origin) if is_quant_config(data) else None


def quantizing_config(text: str, origin: str) -> tuple[QuantConfig, dict[str, Any]]:
    """Parse a QUANT_CONFIG to serve with, and return it with its settings spelled as INC reads them."""
    remedy = "Give a maxabs_quant_*.json from `kiln calibrate`."
    if (config := quant_config_in(text, origin)) is None:
        raise InputError(f"{origin} is not a QUANT_CONFIG. {remedy}")
    settings = _object(parse_json(text, origin, remedy), "the config")
    if _folded(settings.get("mode")) != "quantize":
        raise InputError(f'{origin} does not have "mode": "QUANTIZE", so INC would serve no FP8 model. {remedy}')
    return config, settings | {"mode": "QUANTIZE"}


def parse_quant_config(data: dict[str, Any], origin: str) -> QuantConfig:
    """Check a parsed QUANT_CONFIG, and turn it into Kiln's choices. `origin` names the file in messages."""
    try:
        return _parse(_object(data, "the config"))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _parse(config: dict[str, Any]) -> QuantConfig:
    unknown_keys = _harmless_unknown_keys(config)
    for key, (honoured, reason) in _RESTRICTED.items():
        if key in config and _folded(config[key]) not in honoured:
            raise InputError(
                f"{key} is {reprlib.repr(config[key])}, but {reason}. Set it to {' or '.join(honoured)}, or remove it."
            )
    _check_scale_params(_object(config.get("scale_params", {}), "scale_params"))
    dump_stats_path = config.get("dump_stats_path", "")
    if not isinstance(dump_stats_path, str):
        raise InputError("dump_stats_path must be a path in quotes.")
    scale_method = _scale_method(config)
    runtime_options: dict[str, str | bool] = {key: _flag(config, key) for key in _RUNTIME_FLAGS if key in config}
    if "scale_format" in config:
        runtime_options["scale_format"] = _choice(config["scale_format"], "scale_format", ("scalar", "const")).upper()
    if runtime_options.get("use_qdq") and SCALE_METHODS[scale_method].dynamic:
        raise InputError("INC cannot combine use_qdq with dynamic quantization. Remove one of them.")
    target = None
    if "device_for_scales" in config:
        target = _choice(config["device_for_scales"], "device_for_scales", DEVICES)
    modules = ModuleFilter(
        *_module_list(config, "allowlist", "whitelist"), *_module_list(config, "blocklist", "blacklist")
    )
    modules.check_patterns()
    return QuantConfig(scale_method, modules, target, dump_stats_path or None, runtime_options, unknown_keys)


def _harmless_unknown_keys(config: dict[str, Any]) -> tuple[str, ...]:
    unknown = tuple(key for key in config if key not in _KEYS)
    for key in unknown:
        if similar := difflib.get_close_matches(key[:100], _KEYS, n=1, cutoff=0.85):
            raise InputError(f"'{key}' is not a QUANT_CONFIG key. Did you mean '{similar[0]}'?")
        if isinstance(config[key], dict) and config[key]:
            raise InputError(f"'{key}' is not a QUANT_CONFIG key, and INC fails on it too. Remove it.")
    return unknown


def _check_scale_params(params: dict[str, Any]) -> None:
    honoured = {"input_backoff": ACTIVATION_BACKOFF, "weight_backoff": WEIGHT_BACKOFF}
    for key, value in params.items():
        if key not in honoured or _folded(value) != str(honoured[key]):
            raise InputError(
                f"scale_params sets {key} to {reprlib.repr(value)}, but the back-offs are always "
                f"{ACTIVATION_BACKOFF} for activations and {WEIGHT_BACKOFF} for weights. Remove it: INC ignores it."
            )


def _scale_method(config: dict[str, Any]) -> ScaleMethodName:
    given = config.get("scale_method", "maxabs_hw")
    name = _named_equivalent(given) if isinstance(given, dict) else _choice(given, "scale_method", SCALE_METHODS)
    dynamic = _flag(config, "dynamic_quantization")
    if SCALE_METHODS[name].dynamic and not dynamic:
        raise InputError(f'scale_method {name} computes scales at run time. Add "dynamic_quantization": true.')
    if dynamic and not SCALE_METHODS[name].dynamic:
        choices = " or ".join(other for other, method in SCALE_METHODS.items() if method.dynamic)
        raise InputError(f"dynamic_quantization is on, but scale_method {name} is static. Use {choices}.")
    return name


def _named_equivalent(given: dict[str, Any]) -> ScaleMethodName:
    """The named method that the object form of `scale_method` spells out."""
    sections = _object(given, "scale_method", ("default", "nodes", "layers", "layer_types"))
    if overrides := [key for key, section in sections.items() if key != "default" and section]:
        raise InputError(
            f"scale_method overrides some {overrides[0]}, but Kiln applies one method to the whole model. "
            "Remove the override; the block list can keep those modules in BF16."
        )
    if "default" not in sections:
        raise InputError('scale_method as an object needs "default". Add it, or give the name of a method.')
    sides = _object(sections["default"], "scale_method.default", ("weight", "activation"))
    rules = {side: _rule(sides.get(side, {}), f"scale_method.default.{side}") for side in ("weight", "activation")}
    for name, method in SCALE_METHODS.items():
        expected = _object_form(method)
        if any({**rules[side], "backoff": rule["backoff"]} != rule for side, rule in expected.items()):
            continue
        for side, rule in expected.items():
            if rules[side]["backoff"] != rule["backoff"] and not method.fixed:
                raise InputError(
                    f"scale_method has a {side} backoff of {reprlib.repr(rules[side]['backoff'])} (1 unless given), "
                    f'but Kiln supports only {rule["backoff"]}. Set that, or write "scale_method": "{name}".'
                )
        return name
    raise InputError(f"scale_method equals none of INC's named methods. Choose one of: {', '.join(SCALE_METHODS)}.")


def _rule(given: Any, where: str) -> dict[str, Any]:
    rule = _RULE_DEFAULTS | _object(given, where, (*_RULE_DEFAULTS, "params"))
    if rule.pop("params", None):
        raise InputError(f"{where} sets params, but Kiln searches only INC's standard candidates. Remove them.")
    return {key: value if key == "backoff" else _folded(value) for key, value in rule.items()}


def _object_form(method: ScaleMethod) -> dict[str, dict[str, Any]]:
    from_maxabs = "fixed_value" if method.fixed else "maxabs"
    weight = ("pcs" if method.per_row else "pts", "opt" if method.search else from_maxabs, method.weight)
    # INC declares a back-off of 1 for dynamic activations, and applies its own at run time.
    activation = (
        ("pcs", "maxabs", "pow2", 1.0)
        if method.dynamic
        else ("pts", from_maxabs, method.activation, ACTIVATION_BACKOFF)
    )
    return {
        "weight": dict(zip(_RULE_DEFAULTS, (*weight, WEIGHT_BACKOFF), strict=True)),
        "activation": dict(zip(_RULE_DEFAULTS, activation, strict=True)),
    }


def _module_list(config: dict[str, Any], key: str, old_key: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if key in config and old_key in config:
        raise InputError(f"{old_key} is the old name of {key}, and both are given. Merge them into {key}.")
    key = old_key if old_key in config else key
    lists = _object(config.get(key, {}), key, ("names", "types"))
    return _strings(lists.get("names", []), f"{key}.names"), _strings(lists.get("types", []), f"{key}.types")


def _strings(value: Any, where: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(entry, str) and entry.strip() for entry in value):
        raise InputError(f'{where} must be a list of non-empty strings, as in ["lm_head"], not {reprlib.repr(value)}.')
    if len(value) > MAX_LIST_ENTRIES or any(len(entry) > MAX_PATTERN_LENGTH for entry in value):
        raise InputError(f"{where} may have {MAX_LIST_ENTRIES} entries of {MAX_PATTERN_LENGTH} characters. Shorten it.")
    if odd := [entry for entry in value if not entry.strip().isprintable()]:
        # The usual cause: JSON reads the word boundary \b as a backspace.
        raise InputError(f"{where} has a control character in {odd[0]!r}. Remove it, or double a pattern's backslash.")
    return tuple(entry.strip() for entry in value)


def _object(value: Any, where: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    """A JSON object with its keys in lower case, and without nulls, which stand for the default."""
    if not isinstance(value, dict):
        raise InputError(f"{where} must be an object in braces, not {reprlib.repr(value)}.")
    folded = {_folded(key): entry for key, entry in value.items()}
    if len(folded) < len(value):
        raise InputError(f"{where} has two keys that differ only in letter case or spaces. Keep one.")
    for key in folded:
        if keys is not None and key not in keys:
            raise InputError(f"{where} has the unknown key '{key}'. Its keys are: {', '.join(keys)}.")
    return {key: entry for key, entry in folded.items() if entry is not None}


def _flag(config: dict[str, Any], key: str) -> bool:
    return _choice(config.get(key, False), key, _BOOLEANS) == "true"


def _choice(value: Any, key: str, choices: Collection[str]) -> Any:
    if _folded(value) not in choices:
        raise InputError(f"{key} cannot be {reprlib.repr(value)}. Choose one of: {', '.join(choices)}.")
    return _folded(value)


def _folded(value: Any) -> str:
    return (value if isinstance(value, str) else reprlib.repr(value)).strip().lower()

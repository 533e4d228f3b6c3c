"""QUANT_CONFIG files as users have them."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.core.errors import InputError
from kiln.core.inc.quant_config import (
    ModuleFilter,
    QuantConfig,
    is_quant_config,
    parse_quant_config,
    quant_config_in,
)
from kiln.core.numerics.scale_methods import SCALE_METHODS

ALIGNED = {"rounding_method": "HW_ALIGNED"}


def parse(**keys):
    return parse_quant_config({"mode": "QUANTIZE", **keys}, "quant.json")


def spelt_out(weight, activation, **sections):
    return {"default": {"weight": weight, "activation": activation}, **sections}


def test_a_config_is_told_from_a_recipe():
    assert is_quant_config({"Mode": "QUANTIZE"})
    assert is_quant_config({"blacklist": {"names": ["lm_head"]}})
    assert not is_quant_config({"model": "org/name", "quantization": {"scale_method": "maxabs_hw"}})


def test_text_is_told_from_a_recipe():
    assert quant_config_in('{\n\t"Mode" : "QUANTIZE", "scale_method": "unit_scale"}', "q") == QuantConfig("unit_scale")
    assert quant_config_in('{"model": "org/name", "data": {"mode": 1}}', "q") is None
    assert quant_config_in("model: org/name", "q") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mode": "QUANTIZE",\n}', "not valid JSON.*line"),
        ('// FP8\n{"mode": "QUANTIZE"}', "no comments"),
        ("{'mode': 'QUANTIZE'}", "double quotes"),
        ('{"blocklist": {"names": ["lm_head"]}, "blocklist": {}}', "'blocklist' twice"),
        (r'{"blocklist": {"names": ["gate\b"]}}', "double a pattern's backslash"),
    ],
)
def test_slips_of_editing_by_hand_are_named(text, message):
    with pytest.raises(InputError, match=rf"^quant\.json.*{message}"):
        quant_config_in(text, "quant.json")


def test_a_measuring_config_gives_the_defaults():
    config = parse(method="HOOKS", mode="MEASURE", quantize_weight=False, calibration_sample_interval=1)
    assert config == QuantConfig("maxabs_hw", ModuleFilter())


def test_every_setting_is_carried_over():
    assert parse(
        scale_method="MAXABS_POW2",
        scale_format="const",
        use_qdq="True",
        device_for_scales="GAUDI2",
        whitelist={"names": ["mlp"], "types": ["Matmul"]},
        blocklist={"names": [r"mlp\.gate\b"], "types": None},
        scale_params={"input_backoff": 0.25, "weight_backoff": "0.5"},
        dump_stats_path="./out/measure",
        comment="for the chat model",
    ) == QuantConfig(
        "maxabs_pow2",
        ModuleFilter(("mlp",), ("Matmul",), (r"mlp\.gate\b",)),
        "gaudi2",
        "./out/measure",
        {"use_qdq": True, "scale_format": "CONST"},
        ("comment",),
    )


@pytest.mark.parametrize("name", SCALE_METHODS)
def test_each_method_by_name(name):
    config = parse(scale_method=name.upper(), dynamic_quantization=SCALE_METHODS[name].dynamic, dump_stats_path="")
    assert (config.scale_method, config.dump_stats_path) == (name, None)


@pytest.mark.parametrize(
    ("weight", "activation", "name"),
    [
        (ALIGNED | {"backoff": 0.5}, ALIGNED | {"backoff": 0.25}, "maxabs_hw"),
        ({"backoff": 0.5}, {"backoff": 0.25}, "maxabs_arbitrary"),
        (
            {"granularity": "PCS", "scale_value_type": "OPT", "rounding_method": "POW2", "backoff": 0.5},
            ALIGNED | {"backoff": 0.25},
            "act_maxabs_hw_weights_pcs_opt_pow2",
        ),
        (*[{"scale_value_type": "FIXED_VALUE", "rounding_method": "SCALE_UNIT"}] * 2, "unit_scale"),
    ],
)
def test_a_method_spelt_out_as_an_object(weight, activation, name):
    assert parse(scale_method=spelt_out(weight, activation, nodes={})).scale_method == name


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scale_method": "maxabs"}, "Choose one of: unit_scale"),
        ({"scale_methd": "maxabs_pow2"}, "Did you mean 'scale_method'"),
        ({"extras": {"a": 1}}, "not a QUANT_CONFIG key"),
        ({"MODE": "QUANTIZE"}, "differ only in letter case"),
        ({"fp8_config": "E5M2"}, "E4M3 only"),
        ({"observer": "maxabs_per_channel"}, "one largest magnitude per tensor"),
        ({"fake_quant": "True"}, "real FP8 weights"),
        ({"seperate_measure_files": False}, "share one scale file"),
        ({"device_for_scales": "GAUDI4"}, "gaudi2, gaudi3"),
        ({"scale_method": "maxabs_pcs_pow2"}, 'Add "dynamic_quantization": true'),
        ({"dynamic_quantization": True}, "maxabs_hw is static"),
        ({"dynamic_quantization": True, "scale_method": "maxabs_pcs_pow2", "use_qdq": True}, "cannot combine"),
        ({"scale_params": {"weight_backoff": 1}}, "INC ignores it"),
        ({"scale_method": spelt_out(ALIGNED, ALIGNED)}, "weight backoff of 1"),
        ({"scale_method": spelt_out(ALIGNED, {})}, "none of INC's named methods"),
        ({"scale_method": spelt_out({}, {}, layers={"0": {}})}, "overrides some layers"),
        ({"blocklist": ["lm_head"]}, "must be an object"),
        ({"blocklist": {"names": "lm_head"}}, "must be a list"),
        ({"blocklist": {"names": [""]}}, "non-empty"),
        ({"blocklist": {"name": ["lm_head"]}}, "unknown key 'name'"),
        ({"blocklist": {"names": ["layers.(0"]}}, "not a regular expression"),
        ({"blocklist": {}, "blacklist": {}}, "both are given"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, message):
    with pytest.raises(InputError, match=rf"^quant\.json: .*{message}"):
        parse(**keys)


KEYS = ["scale_method", "scale_params", "scale_format", "blocklist", "whitelist", "dump_stats_path", "use_qdq"]
INNER_KEYS = ["names", "types", "default", "weight", "activation", "backoff", "granularity", "params", "nodes"]
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=4) | st.sampled_from(list(SCALE_METHODS)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER_KEYS), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYS), json_values, max_size=2))
def test_any_json_gives_a_usable_config_or_a_message(keys):
    with suppress(InputError):
        config = parse(**keys)
        assert config.scale_method in SCALE_METHODS
        assert all(isinstance(pattern, str) for pattern in config.modules.block_names)

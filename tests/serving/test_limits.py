"""What vllm-gaudi cannot serve is refused, by the plan and by `kiln serve` alike."""

import json

import pytest

from kiln.api import InputError, load_recipe
from kiln.api.session import check
from kiln.cli.main import main
from kiln.core.planning.inputs import find_inputs
from kiln.serving.gaudi.limits import check_format
from kiln.serving.gaudi.quirks import has_quirk
from kiln.tasks.plan import make_plan
from support.bundles import make_bundle
from support.gaudi import gaudi_host
from support.plugin import AS_PUBLISHED
from support.tiny_models import LLAMA_405B, LONG_ROPE, save_tiny_model


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    with gaudi_host(tmp_path, busy=[]):
        yield


@pytest.mark.parametrize("backend", ["hpu", "emulated"])
@pytest.mark.parametrize(
    ("family", "flag", "value", "cause"),
    [
        ("llama", "pp", 2, "no pipeline parallelism. Set --pp to 1"),
        ("mixtral", "dp", 2, "FP8 experts with data parallelism"),
        ("qwen2_moe", "tp", 1, "norm_topk_prob false"),
        ("deepseek_v3", "tp", 1, "does not name its router"),
        ("mistral", "max_model_len", 25, "Set --max-model-len to 24 or less"),
    ],
)
def test_it_is_refused_with_what_would_work(tiny_source, tmp_path, capsys, backend, family, flag, value, cause):
    with pytest.raises(InputError, match=cause):
        check(load_recipe(model=tiny_source(family), backend=backend, **{flag: value}))
    command = ["serve", str(make_bundle(tiny_source(family), tmp_path / "bundle")), "--dry-run", "--json"]
    command += [f"--{flag.replace('_', '-')}", str(value)]
    assert main([*command, "--backend", backend]) == 2 and cause in json.loads(capsys.readouterr().out)["error"]
    assert main([*command, "--backend", "cpu"]) == 0


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "mixtral", "granitemoe", "deepseek_v2", "deepseek_v3"])
def test_models_that_it_computes_rightly_keep_their_context(tmp_path, dry_run, family):
    model = save_tiny_model(tmp_path / "model", family, **AS_PUBLISHED.get(family, {}))
    assert make_plan(find_inputs(load_recipe(model=model)))[1].served_limit == 2048
    assert "--disable-sliding-window" not in dry_run(model)[0]


@pytest.mark.parametrize(("family", "flag"), [("llama", "--pipeline-parallel-size=2"), ("mixtral", "-dp=2")])
def test_vllms_own_flags_are_refused_too(tiny_source, tmp_path, capsys, family, flag):
    bundle = make_bundle(tiny_source(family), tmp_path / "bundle")
    assert main(["serve", str(bundle), "--dry-run", "--backend", "hpu", "--", flag]) == 2
    assert "parallelism" in capsys.readouterr().err


def test_longrope_is_served_only_as_far_as_the_plugin_computes_it_rightly(tmp_path, dry_run):
    model = save_tiny_model(tmp_path / "model", "phi3", **LONG_ROPE, sliding_window=None)
    assert make_plan(find_inputs(load_recipe(model=model)))[1].served_limit == 256
    assert "--max-model-len 256" in dry_run(model)[0]
    with pytest.raises(InputError, match="LongRoPE"):
        check(load_recipe(model=model, max_model_len=257))
    with gaudi_host(tmp_path, busy=[], versions={"vllm-gaudi": "0.33.0"}):
        assert make_plan(find_inputs(load_recipe(model=model)))[1].served_limit == 2048


def test_a_window_on_every_layer_becomes_the_served_limit(tmp_path, dry_run):
    model = save_tiny_model(tmp_path / "model", "mistral", sliding_window=512)
    assert make_plan(find_inputs(load_recipe(model=model)))[1].served_limit == 512
    assert "--disable-sliding-window" in dry_run(model)[0]


def test_only_tensor_parallel_layouts_are_offered(tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(LLAMA_405B))
    assert {layout["pp"] for layout in check(load_recipe(model=model, until="plan")).estimate.layouts} == {1}


@pytest.mark.parametrize(
    ("config", "quantization"),
    [
        ({}, {"quant_method": "fbgemm_fp8"}),
        ({}, {"quant_method": "bitsandbytes"}),
        ({"model_type": "llama"}, {"quant_method": "mxfp4"}),
        ({"num_experts": 8}, {"quant_method": "awq"}),
        ({"text_config": {"num_local_experts": 8}}, {"quant_method": "modelopt"}),
        ({}, {"quant_method": "gptq", "bits": 8}),
        ({}, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ],
)
def test_formats_that_it_does_not_load_are_refused(config, quantization):
    with pytest.raises(InputError, match=f"does not serve {quantization['quant_method']}"):
        check_format(config | {"quantization_config": quantization})


def test_a_workaround_applies_only_to_the_releases_that_need_it(tiny_source, tmp_path, dry_run):
    releases = (None, "0.26.0", "0.30.0", "0.33.0rc1", "0.40.0")
    assert [has_quirk("flat_states", plugin) for plugin in releases] == [True, True, True, False, False]
    assert [has_quirk("numbered_experts", plugin) for plugin in releases] == [False, False, True, True, True]
    assert dry_run(tiny_source())[1]["KILN_UNFLATTEN_STATES"] == "1"
    with gaudi_host(tmp_path, versions={"vllm-gaudi": "0.33.0"}):
        assert dry_run(tiny_source())[1]["KILN_UNFLATTEN_STATES"] is None


def test_an_fp8_source_is_judged_as_its_bf16_copy(deepseek):
    assert make_plan(find_inputs(load_recipe(model=deepseek.v3().folder)))[1].dequantizes


def test_emulating_takes_a_gaudis_command_and_only_adds_to_its_environment(tiny_source, tmp_path, dry_run):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", "gaudi3", tp=2)
    (command, env), (emulated, its_env) = (dry_run(bundle, "--backend", backend) for backend in ("hpu", "emulated"))
    of_cards = {"HABANA_VISIBLE_MODULES", "KILN_MODULES", "HLS_MODULE_ID", "PT_HPU_RECIPE_CACHE_CONFIG", "PYTHONPATH"}
    assert emulated == command and {name for name, _ in env.items() - its_env.items()} == of_cards
    has_bridge = [(tmp_path / one["PYTHONPATH"].split(":")[0] / "habana_frameworks").exists() for one in (env, its_env)]
    assert has_bridge == [False, True]

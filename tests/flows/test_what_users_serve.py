"""Chats, tools and cases on a real vLLM, with models that are trained to answer."""

import json
import shlex
import shutil

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.api import serve
from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import folder_sha256
from kiln.core.errors import InputError
from support.edits import editing_json, editing_tensors, reseal
from support.shop_assistant import ORDER, TOOLS, answers, train, write_files
from support.tiny_models import save_tiny_model, tiny_tokenizer
from support.verdicts import aliases

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    # Outside their ten chats these models know nothing, so the limits on tokens are wide.
    limits = {"gate__max_perplexity_ratio": 2, "gate__max_slowdown": 99, "gate__min_greedy_agreement": 0.2}
    sizes = {"benchmark__samples": 10, "benchmark__case_tokens": 80, "benchmark__long_samples": 0}
    return write_files(tmp_path_factory.mktemp("shop")) | limits | sizes | {"serving__tool_parser": "hermes"}


@pytest.fixture(scope="module")
def first_week(tmp_path_factory):
    return train(tmp_path_factory.mktemp("first"), answers(7))


def test_tools_without_a_parser_are_refused_before_anything_is_measured(run_release, keys):
    with pytest.raises(InputError, match="--tool-parser"):
        run_release(**keys | {"serving__tool_parser": None})


@pytest.mark.extended
def test_cases_choose_between_weekly_fine_tunes(run_release, keys, first_week, tmp_path, mlflow):
    def week(model):
        return run_release(model, name="shop", **keys)

    first = week(first_week)
    assert first.passed and first.figures.findings.cases.right() == 8, first.reasons
    carried = {check["name"]: check for check in json.loads(mlflow.get_model_version("shop", "1").tags["kiln.checks"])}
    assert carried["perplexity ratio"]["limit"] == 2 and first.checks == [
        *read_manifest(first.bundle).verification.checks
    ]

    random = save_tiny_model(tmp_path / "random", vocab_size=321)
    (tokenizer := tiny_tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(random)
    for worse in (week(random), week(train(tmp_path / "worse", answers(0)))):
        assert worse.verdict == "fail" and worse.figures.findings.cases.right("champion") == 8
        assert any("lost against the champion is 8" in reason for reason in worse.reasons)
    better = week(train(tmp_path / "better", answers(9, tone="Gladly! That is {}, friend.")))
    assert better.passed and aliases(mlflow, "shop") == {"champion": 2}, better.reasons

    with serve("models:/shop@champion") as url:  # the bundle carries its parser
        body = {"model": "shop", "messages": [{"role": "user", "content": ORDER}], "tools": TOOLS, "temperature": 0}
        message = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()["choices"][0]["message"]
    assert message["tool_calls"][0]["function"]["name"] == "order"


def drop_the_question(bundle):
    (bundle / "chat_template.jinja").write_text("{{ bos_token }}<|assistant|>")


def lose_the_stop_token(bundle):
    for name, key, value in (
        *((name, "eos_token_id", 0) for name in ("config.json", "generation_config.json")),
        ("tokenizer_config.json", "eos_token", "<s>"),
    ):
        with editing_json(bundle / name) as settings:
            settings[key] = value


def sample_otherwise(bundle):
    with editing_json(bundle / "generation_config.json") as settings:
        settings |= {"do_sample": True, "temperature": 1.5}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "reasons", "cause"),
    [
        (drop_the_question, ["its chat template drops the user's question"], "chat template"),
        (
            lose_the_stop_token,
            ["its stop tokens are not", "its chat template makes other prompts", "it writes on past a stop token"],
            "stop token",
        ),
        (sample_otherwise, ["its default for temperature is not"], "generation defaults"),
    ],
)
def test_a_bundle_with_sound_weights_and_broken_chats_fails(
    prepare, recipe_for, keys, first_week, tmp_path, fault, reasons, cause
):
    from kiln.flows.promote import promote

    fault(bundle := shutil.copytree(prepare(first_week).bundle, tmp_path / "bundle"))
    reseal(bundle)
    outcome = promote(str(bundle), recipe_for(first_week, name="broken", **keys | {"benchmark__cases": None}))
    assert outcome.verdict == "fail" and cause in outcome.causes[0]
    assert [found[: len(one)] for found, one in zip(outcome.reasons, reasons, strict=True)] == reasons


def test_a_refusal_names_its_keys_and_a_command_that_runs(release_on_gaudi, kiln, tmp_path):
    outcome = release_on_gaudi(name="strict", gate__max_kl=1e-9, gate__max_kl_by_length=1)
    assert outcome.verdict == "fail" and outcome.reasons[0].endswith("(gate.max_kl)")
    assert "It did not become the champion." in outcome.report.read_text()
    _, command, *arguments = shlex.split(outcome.next_step)
    again = kiln("recipe", *arguments)
    assert (command, again["name"], again["gate"]["max_kl"]) == ("run", "strict", 1e-9)
    assert again["quantization"]["preset"] == "auto"


@pytest.fixture
def foreign(tiny_source, tmp_path):
    """Quantized and saved by the library compressed-tensors, as llm-compressor does it."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = AutoModelForCausalLM.from_pretrained(tiny_source(), dtype=torch.bfloat16)
    apply_quantization_config(model, QuantizationConfig(config_groups={"FP8_DYNAMIC": ["Linear"]}, ignore=["lm_head"]))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        module.weight_scale.data.copy_(module.weight.abs().amax(1, keepdim=True) / 448)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder := tmp_path / "foreign")
    compressor.update_config(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "modeling.py").write_text("raise SystemExit\n")
    return folder


@pytest.mark.extended
def test_a_checkpoint_from_another_tool_is_judged_registered_and_left_untouched(foreign, recipe_for, kiln):
    from kiln.flows.promote import promote

    before, recipe = folder_sha256(foreign), recipe_for(name="foreign", benchmark__max_samples=16)
    outcome = promote(str(foreign), recipe)
    assert outcome.passed and outcome.figures.quality.kl > 0 and folder_sha256(foreign) == before, outcome.reasons
    assert kiln("verify", outcome.bundle)["verification"]["checks"] and not (outcome.bundle / "modeling.py").exists()
    launch = kiln("serve", "models:/foreign@champion", "--backend", "hpu", "--dry-run")
    assert launch["verdict"] == "pass" and launch["env"]["VLLM_SCALE_ADJUSTMENT"] is None  # 448 must be halved
    assert promote("models:/foreign@champion", recipe).release.version == 1


def test_a_checkpoint_from_another_tool_that_cannot_work_is_refused(foreign, tiny_source, kiln):
    def complaint(*flags):
        return kiln("promote", foreign, *flags, status=2)["error"]

    assert "Give --model" in complaint()
    assert "its model_type differs" in complaint("--model", tiny_source("qwen2"))
    with editing_tensors(foreign) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"].view(torch.uint8)[0, 0] = 0xFF
    assert "holds NaN" in complaint("--model", tiny_source())
    with editing_json(foreign / "config.json") as config:
        config["quantization_config"]["quant_method"] = "bitsandbytes"
    assert "does not serve bitsandbytes" in complaint("--model", tiny_source())

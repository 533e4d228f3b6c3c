"""Whole releases on Intel's own plugin."""

from pathlib import Path

import httpx
import pytest

from kiln.api import serve
from kiln.core.bundle.manifest import read_manifest
from kiln.core.models.families import FAMILIES
from kiln.serving.gaudi import limits
from support.bundles import FOUR_BITS, make_bundle, mixed
from support.edits import put_experts_in_mxfp4
from support.plugin import AS_PUBLISHED, NOT_ON_THE_PLUGIN, PLUGIN_PYTHON, needs_plugin
from support.tiny_models import WITH_NODES, save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.extended, needs_plugin]


@pytest.fixture
def emulated(run_release, tmp_path, monkeypatch, request):
    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)

    def emulated(family, config=None, edit=lambda model: None, **keys):
        model = save_tiny_model(tmp_path / family, family, **AS_PUBLISHED.get(family, {}) | (config or {}))
        edit(model)
        keys |= {"serving__backend": "emulated", "gate__max_engine_error": 4, "name": tmp_path.name}
        keys |= {"benchmark__max_samples": 16}  # a random model's continuations part early
        return run_release(model, **keys)

    return emulated


@pytest.mark.parametrize("target", ["gaudi2", "gaudi3"])
@pytest.mark.parametrize("family", WITH_NODES)
def test_every_family_passes(emulated, mlflow, family, target):
    outcome = emulated(family, target=target, quantization__kv_cache="auto" if family == "mixtral" else "fp8")
    assert outcome.passed and outcome.release, outcome.reasons
    assert set(outcome.figures.findings.engine_errors) == {"prompts", "decoding"}
    assert outcome.backend == read_manifest(outcome.bundle).verification.backend == "emulated"
    record = mlflow.get_run(outcome.mlflow_run_id).data
    assert record.tags["kiln.backend"] == "emulated" and not [key for key in record.metrics if "speed" in key]
    assert outcome.figures.candidate is None and "Tokens/s" not in outcome.report.read_text()


@pytest.mark.parametrize("family", [one for one in FAMILIES if one not in (*WITH_NODES, *NOT_ON_THE_PLUGIN)])
def test_so_does_every_other_that_the_plugin_computes(emulated, family):
    keys = {"quantization__block_names": ["experts"]} if family == "granitemoehybrid" else {}
    outcome = emulated(family, target="gaudi3", **keys)
    assert outcome.passed and outcome.release, outcome.reasons
    assert set(outcome.figures.findings.engine_errors) == {"prompts", "decoding"}


def test_gpt_oss_passes_from_mxfp4(emulated):
    outcome = emulated("gpt_oss", edit=put_experts_in_mxfp4, target="gaudi3")
    assert outcome.passed and outcome.release, outcome.reasons


def test_llama_4_fails_since_the_plugin_weighs_its_experts_outputs_and_not_their_inputs(emulated):
    outcome = emulated("llama4", target="gaudi3")
    assert outcome.verdict == "fail"
    assert all(reason.startswith("this engine computes this model wrongly") for reason in outcome.reasons)


def test_experts_in_parallel_from_rank_files_with_derived_buckets_and_never_as_a_gaudi(emulated):
    sizes = {"serving__tp": 2, "serving__expert_parallel": True, "serving__rank_files": True}
    buckets = {"serving__buckets": "derive", "serving__max_num_seqs": 2, "serving__max_model_len": 500}
    outcome = emulated("qwen3_moe", target="gaudi3", gate__require_backend="hpu", **sizes, **buckets)
    assert outcome.reasons == ["the backend is emulated, but must be hpu; run `kiln promote` there"]
    log = Path(outcome.report).with_name("candidate.log").read_text()
    assert "Loading weights from" in log and "Warmup finished" in log and "not warmed-up" not in log


def test_an_engine_that_computes_the_model_wrongly_fails(emulated, monkeypatch):
    monkeypatch.setattr(limits, "check_model", lambda *_: None)
    outcome = emulated("qwen2_moe", {"norm_topk_prob": False})
    assert outcome.verdict == "fail"
    assert all(reason.startswith("this engine computes this model wrongly") for reason in outcome.reasons)


def test_a_seed_repeats_a_sampled_reply(home, tiny_source, monkeypatch):
    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    body = {"model": str(tiny_source()), "prompt": "Hello", "top_p": 0.9, "top_k": 50, "presence_penalty": 0.1}
    with serve(tiny_source(), backend="emulated", max_model_len=256) as url:
        replies = [httpx.post(f"{url}/v1/completions", json=body | {"seed": seed}, timeout=60) for seed in (1, 1, 2)]
    first, again, other = (reply.raise_for_status().json()["choices"][0]["text"] for reply in replies)
    assert first == again != other


def test_a_prepared_bundle_is_promoted(prepare, recipe_for, monkeypatch):
    from kiln.flows.promote import promote

    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    recipe = recipe_for(name="promoted", serving__backend="emulated", benchmark__samples=8, benchmark__max_samples=8)
    outcome = promote(str(prepare().bundle), recipe)
    assert outcome.release and outcome.backend == "emulated", outcome.reasons


def test_a_sweep_names_a_winner_without_a_speed(home, recipe_for, monkeypatch):
    from kiln.flows.sweep import sweep

    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    recipe = recipe_for(name="swept", serving__backend="emulated", benchmark__samples=8, benchmark__max_samples=8)
    winner = sweep(recipe, ("intel",)).winner
    assert winner and winner.kl > 0 and winner.output_tokens_per_s is None


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe"])
def test_four_bits_pass_through_intels_loader(emulated, family):
    keys = {"quantization__preset": "w4a16", "quantization__group_size": 16, "gate__min_top1_agreement": 0.3}
    outcome = emulated(family, target="gaudi3", **keys)
    assert outcome.passed and outcome.int4_share > 0.9, outcome.reasons


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_so_does_a_mix_with_fp8_and_bf16(recipe_for, tmp_path, monkeypatch, family):
    from kiln.flows.promote import promote

    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    model = save_tiny_model(tmp_path / family, family, **AS_PUBLISHED.get(family, {}))
    (bundle := make_bundle(model, tmp_path / "mix", edit=mixed, **FOUR_BITS)).joinpath("manifest.json").unlink()
    keys = {"serving__backend": "emulated", "benchmark__max_samples": 16, "gate__min_top1_agreement": 0.3}
    outcome = promote(str(bundle), recipe_for(model, name=f"mixed-{family}", **keys))
    assert outcome.passed and outcome.int4_share and outcome.fp8_share, outcome.reasons

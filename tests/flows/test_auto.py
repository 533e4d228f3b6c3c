"""The presets `auto` and `w4a16`, through whole releases."""

import json
import shlex
from dataclasses import replace

import pytest
import torch

from kiln.core.bundle.estimate import WORKING_BYTES
from kiln.core.bundle.manifest import read_manifest
from kiln.core.errors import InputError
from kiln.core.numerics.devices import DEVICES
from kiln.core.recipe import DEFAULT_LIMITS
from support.bundles import FOUR_BITS, make_bundle
from support.edits import all_tensors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]
LOOSE = {"gate__max_perplexity_ratio": 1.5, "gate__min_top1_agreement": 0.1}
ROWS = {"benchmark__samples": 16, "benchmark__max_samples": 16, "serving__backend": "simulated"}


@pytest.fixture(scope="module")
def auto(run_release):
    return lambda name, *model, **keys: run_release(
        *model, name=name, quantization__preset="auto", **LOOSE | ROWS | keys
    )


@pytest.fixture(scope="module")
def plain(auto):
    return auto("plain")


def test_static_fp8_that_holds_is_the_only_trial_and_is_what_tuned_makes(plain, prepare, mlflow):
    (trial,) = plain.trials
    assert plain.release and trial.chosen and (trial.label, trial.verdict) == ("static FP8, BF16 cache", "pass")
    tuned = read_manifest(prepare(quantization__preset="tuned").bundle)
    assert read_manifest(plain.bundle).model_fingerprint == tuned.model_fingerprint
    child = mlflow.get_run(trial.mlflow_run_id)
    assert child.data.tags["mlflow.parentRunId"] == plain.mlflow_run_id and child.info.status == "FINISHED"
    assert "Size against KL" in plain.report.read_text()


def test_a_tight_limit_keeps_groups_in_bf16_with_the_tuned_weights_of_the_rest(auto, plain, prepare):
    outcome = auto("tight", gate__max_kl=plain.trials[0].kl * 0.4)
    chosen = next(trial for trial in outcome.trials if trial.chosen)
    assert outcome.passed and len(outcome.trials) > 2 and 0 < chosen.shares["bf16"] < 1, outcome.reasons
    assert outcome.fp8_share == pytest.approx(chosen.shares["fp8"])
    ours, whole = all_tensors(outcome.bundle), all_tensors(prepare(quantization__preset="dynamic").bundle)
    rounded = [name for name, tensor in ours.items() if tensor.dtype == torch.float8_e4m3fn]
    assert rounded and all(torch.equal(ours[name].float(), whole[name].float()) for name in rounded)


def test_if_nothing_passes_it_names_the_nearest_miss_and_leaves_no_bundle(auto, home, mlflow):
    outcome = auto("hopeless", gate__max_kl=1e-12)
    assert (outcome.verdict, outcome.bundle, outcome.release) == ("fail", None, None)
    assert "The nearest miss is dynamic FP8" in outcome.causes[0] and outcome.causes[0] in outcome.report.read_text()
    assert not list(home.bundles.glob("hopeless-*")) and "benchmark" not in outcome.stages
    assert mlflow.get_run(outcome.mlflow_run_id).data.tags["kiln.winner"] == "none"


def test_the_gate_sees_no_row_that_the_search_saw(auto, mlflow, tmp_path):
    rows = [json.dumps({"text": f"{number} is row {number * 7919}, and says {'ab' * number}"}) for number in range(24)]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(rows))
    outcome = auto("apart", data__source=str(data))
    texts, metrics = read_manifest(outcome.bundle).texts, mlflow.get_run(outcome.mlflow_run_id).data.metrics
    assert (len({*texts.rows, *texts.searched}), metrics["evaluation/samples_used"]) == (14, 10)


def test_four_bits_make_it_fit_its_cards_and_the_mix_is_served(auto, plain, monkeypatch):
    cache = 8 * 256 * plain.estimate.kv_bytes_per_token / 0.81
    memory = WORKING_BYTES + cache + plain.estimate.bundle_bytes - 12_000
    monkeypatch.setitem(DEVICES, "gaudi2", replace(DEVICES["gaudi2"], memory_bytes=int(memory)))
    keys = {"quantization__cards": 1, "quantization__group_size": 32, "serving__max_model_len": 256}
    outcome = auto("cramped", **keys, benchmark__concurrency=8, serving__backend="cpu", benchmark__samples=8)
    assert outcome.release and outcome.estimate.fits, outcome.reasons
    assert outcome.int4_share > 0 and outcome.fp8_share > 0
    with pytest.raises(InputError, match="Even in 4 bits"):
        auto("cramped", **keys, benchmark__concurrency=16)


def test_a_refusal_under_another_preset_suggests_it_and_that_passes(run_release, plain, kiln):
    keys = {"quantization__preset": "w4a16", "quantization__group_size": 32, "gate__max_kl": 3 * plain.trials[0].kl}
    refused = run_release(name="advised", **keys, **LOOSE | ROWS)
    assert refused.verdict == "fail" and refused.next_step.endswith("--preset auto")
    assert kiln(*shlex.split(refused.next_step)[1:])["trials"][0]["verdict"] == "pass"


def test_a_schedule_searches_too_and_then_finds_nothing_to_do(recipe_for, tmp_path):
    from kiln.flows.recalibrate import recalibrate

    (logs := tmp_path / "logs").mkdir()
    recipe = recipe_for(name="scheduled-auto", quantization__preset="auto", schedule__traffic=str(logs), **LOOSE | ROWS)
    first = recalibrate(recipe).outcome
    assert first.release and [trial.verdict for trial in first.trials if trial.chosen] == ["pass"]
    again = recalibrate(recipe)
    assert again.outcome is None, again.reasons


def test_w4a16_is_tuned_and_has_limits_of_its_own(run_release, tiny_source):
    keys = {"quantization__preset": "w4a16", "quantization__group_size": 16, "gate__max_perplexity_ratio": None}
    outcome = run_release(tiny_source("qwen3_moe"), name="four", gate__min_top1_agreement=0.1, **keys, **ROWS)
    limits = {check.key: check.limit for check in outcome.checks}
    assert limits["gate.max_perplexity_ratio"] == DEFAULT_LIMITS["int4"]["max_perplexity_ratio"]
    assert outcome.release and outcome.int4_share > 0.9 and "tune" in outcome.stages, outcome.reasons
    assert read_manifest(outcome.bundle).launch.kv_cache == "bf16"


def test_four_bits_from_elsewhere_are_judged(recipe_for, tiny_source, tmp_path):
    from kiln.flows.promote import promote

    (folder := make_bundle(tiny_source(), tmp_path / "theirs", **FOUR_BITS)).joinpath("manifest.json").unlink()
    outcome = promote(str(folder), recipe_for(name="theirs", **LOOSE | ROWS))
    assert outcome.release and outcome.int4_share == 1 and outcome.figures.quality.kl > 0, outcome.reasons

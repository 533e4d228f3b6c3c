"""DeepSeek through the same flow as every other family, from its published formats."""

import shutil

import pytest

from kiln.api.session import check
from kiln.core.bundle.manifest import read_manifest
from kiln.core.bundle.verify import find_problems
from kiln.core.errors import InputError
from support.edits import editing_json

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

JUDGING = ["prepare", "verify", "benchmark", "gate", "register"]
# A random model's routers and index are all near ties, so FP8 moves it much further than it does a trained one.
LOOSE = {"gate__max_kl": 0.2, "gate__min_top1_agreement": 0.3}


@pytest.mark.extended
def test_v4_is_released_without_calibration(run_release, deepseek, mlflow, home):
    from kiln.tasks.registry.versions import fetch_bundle

    outcome = run_release(deepseek.source("v4").folder, name="v4", benchmark__max_samples=16, **LOOSE)
    assert (outcome.verdict, list(outcome.stages)) == ("pass", ["plan", "checkpoint", "dataset", *JUDGING]), (
        outcome.reasons
    )
    assert outcome.figures.quality.top1_agreement < 1  # 1 would mean that nothing was rounded as on a card
    assert mlflow.get_run(outcome.mlflow_run_id).data.metrics["conversion/changed_values"] > 0
    registered = fetch_bundle(home, "models:/v4@champion")[1]
    assert read_manifest(registered).kind == "rank-files" and find_problems(registered) == []
    refused = run_release(deepseek.source("v4").folder, name="v4", **LOOSE | {"gate__max_kl": 1e-9})
    assert refused.verdict == "fail" and refused.report.is_file()


@pytest.mark.extended
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_latent_attention_is_calibrated_and_released(run_release, deepseek, tiny_source, version):
    source = deepseek.v3().folder if version == "v3" else tiny_source("deepseek_v2")
    outcome = run_release(source, name=version, quantization__kv_cache="fp8", **LOOSE)
    assert (outcome.verdict, list(outcome.stages)[3:]) == ("pass", ["measure", "scales", *JUDGING]), outcome.reasons
    assert outcome.figures.quality.top1_agreement < 1
    assert "latent_cache_k" in next(outcome.bundle.glob("inc/g2/*maxabs_0_1.json")).read_text()


@pytest.mark.parametrize("version", ["v3", "v41"])
def test_published_weights_are_kept_and_a_second_run_reuses_them(prepare, deepseek, version):
    source, tp = (deepseek.v3(), 1) if version == "v3" else (deepseek.source(version), 4)
    keys = {"quantization__preset": "dynamic", "serving__tp": tp}
    first, second = (prepare(source.folder, **keys) for _ in range(2))
    assert list(first.stages) == ["plan", "checkpoint", "dataset", "prepare", "verify"]
    assert (first.stages["prepare"].cached, second.stages["prepare"].cached) == (False, True)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"until": "measure"}, "nothing to calibrate"),
        ({"quantization__kv_cache": "bf16"}, "Unset quantization.kv_cache"),
        ({"quantization__block_names": ["lm_head"]}, "Unset quantization.block_names"),
        ({"serving__backend": "emulated"}, "only a card runs"),
        ({"serving__buckets": "derive"}, "takes no bucket file"),
        ({"serving__tp": 3}, "sizes that fit: 1, 2, 4"),
    ],
)
def test_what_does_not_apply_to_v4_is_refused_in_the_plan(recipe_for, deepseek, keys, complaint):
    with pytest.raises(InputError, match=complaint):
        check(recipe_for(deepseek.source("v4").folder, **keys))


def test_a_plan_checks_the_index_before_the_weights_arrive(recipe_for, deepseek, tmp_path):
    folder = shutil.copytree(
        deepseek.source("v41").folder, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert check(recipe_for(folder, until="plan")).estimate.cards == 1
    with editing_json(folder / "model.safetensors.index.json") as index:
        del index["weight_map"]["layers.3.ffn.experts.7.w2.weight"]
    with pytest.raises(InputError, match=r"lacks the tensor layers\.3\.ffn\.experts\.7\.w2"):
        check(recipe_for(folder, until="plan"))

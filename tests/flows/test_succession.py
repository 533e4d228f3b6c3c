"""Whole flows in which a bundle waits for a person, or must stay where it is. The server is a stand-in."""

import json
import shutil

import pytest

from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import folder_sha256
from support.edits import editing_tensors
from support.gaudi import gaudi_host
from support.records import events, state_of
from support.verdicts import aliases, waits_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

OTHER_SCALES = {"quantization__scale_method": "maxabs_arbitrary"}


@pytest.fixture
def fine_tune(own_source):
    with editing_tensors(folder := own_source()) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"][0, 0] = 0.25
    return folder


def test_own_data_is_held_out_and_sets_the_context(release_on_gaudi, texts, mlflow, kiln, home):
    with texts.open("a") as file:
        file.write(json.dumps({"text": "a long request " * 40}) + "\n")
    wide = {"gate__max_perplexity_ratio": 2}  # two samples give a wide interval
    first = release_on_gaudi(
        name="own", data__source=str(texts), data__samples=100, serving__max_model_len=None, **wide
    )
    metrics = mlflow.get_run(first.mlflow_run_id).data.metrics
    assert (first.verdict, metrics["calibration/samples_used"], metrics["evaluation/samples_used"]) == ("pass", 7, 2)
    assert "judged up to 143 of the server's 1,024 tokens" in first.figures.findings.notes[0]  # two short rows
    command = kiln("serve", "models:/own@champion", "--backend", "hpu", "--dry-run")["command"]
    assert command[command.index("--max-model-len") + 1] == "1024"
    short = release_on_gaudi(name="own")
    assert (
        "passed on your own data" in waits_for(short) and read_manifest(short.bundle).verification.max_model_len == 1024
    )


@pytest.mark.extended
def test_a_damaged_champion_is_repaired_by_its_own_bundle_alone(release_on_gaudi, kiln, home, mlflow):
    from kiln.tasks.registry.versions import fetch_bundle

    release_on_gaudi(name="hurt")
    (fetch_bundle(home, "models:/hurt/1")[1] / "model.safetensors").unlink()
    assert "registry is damaged" in waits_for(release_on_gaudi(name="hurt", **OTHER_SCALES))
    kiln("approve", "hurt", "--reason", "Nothing else is whole.")
    assert "is damaged" in kiln("rollback", "hurt", status=1)["error"] and aliases(mlflow, "hurt") == {"champion": 2}
    (fetch_bundle(home, "models:/hurt/2")[1] / "model.safetensors").unlink()
    assert release_on_gaudi(name="hurt", **OTHER_SCALES).release.version == 3
    assert (fetch_bundle(home, "models:/hurt@champion")[1] / "model.safetensors").exists()


@pytest.mark.extended
def test_a_new_engine_needs_the_earlier_ones_answers(release_on_gaudi, fine_tune, home):
    release_on_gaudi(model=fine_tune, name="engine")
    keys = {"model": fine_tune, "name": "engine", "versions": {"vllm-gaudi": "0.27.0"}}
    asked_otherwise = release_on_gaudi(**keys, benchmark__samples=3, until="gate")
    assert asked_otherwise.verdict == "pass" and "earlier" in asked_otherwise.figures.findings.comparisons
    hidden = (home.cache / "baselines").rename(home.cache / "hidden")
    try:
        assert "no earlier answers" in waits_for(release_on_gaudi(**keys))
        flagged = release_on_gaudi(model=fine_tune, name="engine", serving__extra_flags=["--seed 1"], until="gate")
        assert flagged.verdict == "pass" and "earlier" in flagged.figures.findings.comparisons
    finally:
        shutil.rmtree(home.cache / "baselines")
        hidden.rename(home.cache / "baselines")


@pytest.mark.parametrize(("roles", "status"), [(["candidate"], 400), (["candidate", "original"], 500)])
def test_no_pass_with_broken_logprobs(release_on_gaudi, texts, monkeypatch, roles, status):
    refusing = {role: {"refuses": ["logprobs", "prompt_logprobs"], "refusal": [status, ""]} for role in roles}
    keys = {"name": f"mute-{status}", "benchmark__source": str(texts), "until": "gate"}
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_BEHAVIOUR", json.dumps(refusing))
        outcome = release_on_gaudi(**keys)
    assert outcome.verdict == "fail" and "logprobs" in outcome.reasons[0]
    assert release_on_gaudi(**keys).verdict == "pass"  # the refusal was not cached


def test_a_release_keeps_its_folder_until_another_has_passed(release_on_gaudi, tmp_path, kiln):
    output, impossible = tmp_path / "live", {"gate__max_kl": 1e-9}
    keys = {"name": "kept", "output": str(output)}
    release_on_gaudi(**keys)
    files = folder_sha256(output)
    for other in (impossible, impossible | OTHER_SCALES, {"until": "prepare"} | OTHER_SCALES):
        outcome = release_on_gaudi(**keys, **other)
        assert (outcome.bundle, folder_sha256(output)) == (tmp_path / "live.candidate", files)
        assert read_manifest(outcome.bundle).verification.verdict == "fail"
    assert "--allow-failed" in kiln("serve", outcome.bundle, "--dry-run", status=2)["error"]
    assert release_on_gaudi(**keys, **OTHER_SCALES).bundle == output and not outcome.bundle.exists()
    assert kiln("verify", output)["sound"] and read_manifest(output).scale_method == "maxabs_arbitrary"


def test_other_weights_wait_and_move_into_the_output_once_approved(release_on_gaudi, fine_tune, tmp_path, kiln, mlflow):
    keys = {"name": "moved", "output": str(tmp_path / "live")}
    release_on_gaudi(**keys)
    outcome = release_on_gaudi(model=fine_tune, **keys)
    assert "other weights" in waits_for(outcome) and not outcome.figures.findings.against_champion
    assert state_of(mlflow, outcome.mlflow_run_id).name == "AwaitingApproval"
    files = read_manifest(outcome.bundle).files
    kiln("approve", "moved", "--reason", "It won.")
    release_on_gaudi(**keys, until="prepare")
    assert read_manifest(tmp_path / "live").files == files


@pytest.mark.extended
def test_a_bundle_that_used_every_row_waits(prepare, recipe_for, texts, tmp_path):
    from kiln.flows.promote import promote

    texts.write_text(texts.read_text().replace('"text"', '"body"'))
    keys = {"data__source": str(texts), "data__samples": 8, "data__column": "body", "name": "used-up"}
    bundle = prepare(**keys).bundle
    with gaudi_host(tmp_path, busy=[]):
        assert "calibrated on every row" in waits_for(promote(str(bundle), recipe_for(**keys)))


@pytest.mark.extended
def test_a_host_without_the_data_still_holds_its_rows_out(prepare, recipe_for, texts, tmp_path, mlflow):
    from kiln.flows.promote import promote

    bundle = prepare(data__source=str(texts), output=str(tmp_path / "made")).bundle
    same_rows = texts.rename(tmp_path / "elsewhere.jsonl")
    with gaudi_host(tmp_path, busy=[]):
        assert "give --eval-data" in waits_for(promote(str(bundle), recipe_for(name="far")))
        outcome = promote(str(bundle), recipe_for(name="far", benchmark__source=str(same_rows), benchmark__samples=8))
    assert outcome.verdict == "pass"
    assert mlflow.get_run(outcome.mlflow_run_id).data.metrics["evaluation/samples_used"] == 8 - 4


@pytest.mark.parametrize(
    ("target", "plugin", "asked", "cache"),
    [
        ("gaudi2", None, "auto", "bf16"),
        ("gaudi2", "0.30.0", "auto", "bf16"),
        ("gaudi2", "0.33.0", "auto", "fp8"),
        ("gaudi2", "0.26.0", "fp8", "fp8"),
        ("gaudi3", None, "auto", "fp8"),
    ],
)
def test_gaudi_2_gets_an_fp8_cache_only_where_it_is_sound(home, recipe_for, monkeypatch, target, plugin, asked, cache):
    from kiln.api.session import check
    from kiln.serving import plan

    monkeypatch.setattr(plan, "engine_versions", lambda: {"vllm-gaudi": plugin})
    recipe = recipe_for(target=target, quantization__kv_cache=asked, until="prepare")
    assert check(recipe).quant.scheme.kv_cache == cache


def test_a_snapshot_in_the_hubs_cache_is_named_after_its_model(home, recipe_for, tiny_source, tmp_path):
    from kiln.api.session import check

    snapshot = shutil.copytree(tiny_source(), tmp_path / "models--org--Shop-Bot" / "snapshots" / ("5e" * 20))
    assert check(recipe_for(snapshot, until="plan")).name == "shop-bot-gaudi2"


@pytest.mark.extended
def test_a_failed_retest_and_a_sweep_without_a_winner_show(release_on_gaudi, recipe_for, mlflow, tmp_path):
    from kiln.flows.retest import retest
    from kiln.flows.sweep import sweep

    release_on_gaudi(name="stale")
    strict = recipe_for(name="stale", measure__device="cpu", gate__max_kl=1e-9)
    with gaudi_host(tmp_path, busy=[]):
        failed, swept = retest(strict), sweep(strict, ("intel",))
        assert "kiln.failed_retest" in mlflow.get_model_version("stale", "1").tags
        assert retest(recipe_for(name="stale")).outcome.verdict == "pass"
    assert [state_of(mlflow, one.mlflow_run_id).name for one in (failed, swept)] == ["RetestFailed", "NoWinner"]
    assert "still the champion" in events("retest_failed", "stale")[0] and events("no_winner", "stale")
    assert "kiln.failed_retest" not in mlflow.get_model_version("stale", "1").tags

"""What may replace the champion, what waits for a person, and what stays where it is. The server is a stand-in."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest

from kiln.cli.main import main
from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import folder_sha256
from support.edits import editing_tensors
from support.gaudi import gaudi_host
from support.records import events, state_of

pytestmark = pytest.mark.slow

OTHER_SCALES = {"quantization__scale_method": "maxabs_arbitrary"}


@pytest.fixture
def fine_tune(own_source):
    with editing_tensors(folder := own_source()) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"][0, 0] = 0.25
    return folder


@pytest.fixture
def kiln(capsys, home):
    def kiln(*arguments, status=0):
        capsys.readouterr()
        found = main([*map(str, arguments), "--json"])
        captured = capsys.readouterr()
        assert found == status, captured.err
        return json.loads(captured.out)

    return kiln


def aliases(mlflow, name):
    return {alias: int(number) for alias, number in mlflow.get_registered_model(name).aliases.items()}


def waits_for(outcome):
    assert (outcome.verdict, outcome.faithful, outcome.release) == ("inconclusive", "pass", None), outcome.reasons
    assert outcome.challenger
    return "; ".join(outcome.reasons)


def test_other_weights_wait_are_approved_and_stay_out_after_a_rollback(release_on_gaudi, fine_tune, kiln, mlflow, home):
    from kiln.tasks.registry.holds import keep_hold

    release_on_gaudi(name="shop")
    outcome = release_on_gaudi(model=fine_tune, name="shop")
    assert "other weights" in waits_for(outcome) and not outcome.figures.findings.against_champion
    assert aliases(mlflow, "shop") == {"champion": 1, "challenger": 2}
    assert state_of(mlflow, outcome.mlflow_run_id).name == "AwaitingApproval"
    assert "kiln approve shop --version 2" in events("waiting", "shop")[0]
    assert "never the champion" in kiln("rollback", "shop", "--to", 2, status=2)["error"]
    assert "1 to 2,000 characters" in kiln("approve", "shop", "--reason", " ", status=2)["error"]

    assert kiln("approve", "shop", "--reason", "It won our test.", "--by", "release team")["replaced"] == 1
    tags = mlflow.get_model_version("shop", "2").tags
    assert (tags["kiln.approved_by"], tags["kiln.approval_reason"]) == ("release team", "It won our test.")
    assert aliases(mlflow, "shop") == {"champion": 2} and "It won our test." in events("approved", "shop")[0]
    assert "No challenger" in kiln("approve", "shop", "--reason", "again", status=2)["error"]

    assert kiln("rollback", "shop", "--dry-run")["version"] == 1 and aliases(mlflow, "shop") == {"champion": 2}
    assert "keep the old weights" in kiln("rollback", "shop", "--to", 1, "--reason", "Rude replies.")["message"]
    assert kiln("rollback", "shop", "--to", 1)["rolled_back"] is None  # as a job that is retried
    assert mlflow.get_model_version("shop", "2").tags["kiln.rollback_reason"] == "Rude replies."
    assert "Rude replies." in events("rolled_back", "shop")[0]
    assert "kiln approve shop --version 2" in kiln("rollback", "shop", "--to", 2, status=2)["error"]

    keep_hold(mlflow, mlflow.get_model_version("shop", "2"))  # as pruning does
    mlflow.delete_model_version("shop", "2")
    again = release_on_gaudi(model=fine_tune, name="shop", gate__new_model="promote", **OTHER_SCALES)
    assert "version 2 had these weights, and was rolled back" in waits_for(again)
    assert aliases(mlflow, "shop") == {"champion": 1, "challenger": 3}


def test_a_retry_does_not_undo_a_rollback(release_on_gaudi, kiln, mlflow):
    from kiln.flows.approve import approve

    release_on_gaudi(name="retried")
    assert release_on_gaudi(name="retried", **OTHER_SCALES).release.version == 2
    kiln("rollback", "retried")
    assert "was rolled back" in waits_for(release_on_gaudi(name="retried", **OTHER_SCALES))
    assert approve("retried", "The fault lay elsewhere.").version == 3
    assert "kiln.rolled_back" not in mlflow.get_model_version("retried", "2").tags
    assert kiln("rollback", "retried")["version"] == 1


def test_another_tokenizer_waits_unless_the_recipe_promotes_new_models(release_on_gaudi, own_source, mlflow):
    from support.tiny_models import tiny_tokenizer

    release_on_gaudi(name="tokens")
    (tokenizer := tiny_tokenizer()).add_tokens(["<order>"])
    tokenizer.save_pretrained(folder := own_source())
    assert "another tokenizer" in waits_for(release_on_gaudi(model=folder, name="tokens"))
    assert release_on_gaudi(model=folder, name="tokens", gate__new_model="promote").verdict == "pass"
    assert aliases(mlflow, "tokens") == {"champion": 3}


def test_own_data_is_held_out_and_sets_the_context_and_the_evidence(release_on_gaudi, texts, mlflow, kiln, home):
    with texts.open("a") as file:
        file.write(json.dumps({"text": "a long request " * 40}) + "\n")
    first = release_on_gaudi(name="own", data__source=str(texts), data__samples=100, serving__max_model_len=None)
    metrics = mlflow.get_run(first.mlflow_run_id).data.metrics
    assert (first.verdict, metrics["calibration/samples_used"], metrics["evaluation/samples_used"]) == ("pass", 7, 2)
    assert first.figures.findings.comparisons["fixed"].bands[-1].longest > 600
    command = kiln("serve", "models:/own@champion", "--backend", "hpu", "--dry-run")["command"]
    assert command[command.index("--max-model-len") + 1] == "1024"
    short = release_on_gaudi(name="own")
    assert (
        "passed on your own data" in waits_for(short) and read_manifest(short.bundle).verification.max_model_len == 1024
    )


@pytest.fixture
def release_on_cpu(release_on_gaudi):
    """The stand-in answers here too: only the backend's name differs."""
    from kiln.tasks import plan

    def release_on_cpu(**keys):
        find_engine = plan.find_engine
        with mock.patch.object(plan, "find_engine", lambda _, *rest: replace(find_engine("hpu", *rest), backend="cpu")):
            return release_on_gaudi(serving__backend="cpu", **keys)

    return release_on_cpu


def test_a_cpu_does_not_overrule_a_gaudi(release_on_gaudi, release_on_cpu, kiln):
    keys = {"name": "carded"} | OTHER_SCALES
    release_on_gaudi(name="carded")
    assert "the champion passed on hpu" in waits_for(release_on_cpu(**keys))
    assert release_on_gaudi(**keys, gate__max_kl=1e-9).verdict == "fail"
    again = release_on_cpu(**keys)
    assert not again.challenger and "as version 2 it did not pass on hpu" in "; ".join(again.reasons)
    assert (
        "did not pass when it was last judged" in kiln("approve", "carded", "--reason", "Why not.", status=2)["error"]
    )


def test_a_rollback_leaves_every_version_of_that_bundle(release_on_gaudi, kiln):
    release_on_gaudi(name="twins")
    for long_tokens in (256, 300):
        release_on_gaudi(name="twins", benchmark__long_tokens=long_tokens, **OTHER_SCALES)
    assert (done := kiln("rollback", "twins"))["rolled_back"] == 3 and done["version"] == 1
    assert "rolled back itself" in kiln("rollback", "twins", "--to", 2, status=2)["error"]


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


@pytest.mark.parametrize(("roles", "verdict"), [(["candidate"], "fail"), (["candidate", "original"], "inconclusive")])
def test_no_pass_without_logprobs(release_on_gaudi, texts, monkeypatch, roles, verdict):
    refusing = {role: {"refuses": ["logprobs", "prompt_logprobs"]} for role in roles}
    keys = {"name": f"mute-{verdict}", "benchmark__source": str(texts), "until": "gate"}
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_BEHAVIOUR", json.dumps(refusing))
        outcome = release_on_gaudi(**keys)
    assert outcome.verdict == verdict and "logprobs" in outcome.reasons[0]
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


def test_an_approved_candidate_moves_into_the_output(release_on_gaudi, fine_tune, tmp_path, kiln):
    keys = {"name": "moved", "output": str(tmp_path / "live")}
    release_on_gaudi(**keys)
    files = read_manifest(release_on_gaudi(model=fine_tune, **keys).bundle).files
    kiln("approve", "moved", "--reason", "It won.")
    release_on_gaudi(**keys, until="prepare")
    assert read_manifest(tmp_path / "live").files == files


def test_a_bundle_that_used_every_row_waits(run_release, recipe_for, texts, tmp_path):
    from kiln.flows.promote import promote

    texts.write_text(texts.read_text().replace('"text"', '"body"'))
    keys = {"data__source": str(texts), "data__samples": 8, "data__column": "body", "name": "used-up"}
    bundle = run_release(until="prepare", **keys).bundle
    with gaudi_host(tmp_path, busy=[]):
        assert "calibrated on every row" in waits_for(promote(str(bundle), recipe_for(**keys)))


def test_a_host_without_the_data_still_holds_its_rows_out(run_release, recipe_for, texts, tmp_path, mlflow):
    from kiln.flows.promote import promote

    bundle = run_release(until="prepare", data__source=str(texts), output=str(tmp_path / "made")).bundle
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

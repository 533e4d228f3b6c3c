"""What status, history and MLflow tell of a model's life."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kiln.api import InputError, history, status
from kiln.cli.main import main
from kiln.core.drift.judgement import Drift, drift_table
from kiln.core.recipe import Schedule
from support.gaudi import gaudi_host
from support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture(scope="module")
def life(release_on_gaudi, mlflow, tmp_path_factory):
    """Released, refused, replaced, rolled back and challenged. Gives the training run and the first outcome."""
    training = mlflow.create_run(mlflow.create_experiment("fine-tuning")).info.run_id
    first = release_on_gaudi(name="seen", tags={"week": 1, "team": "a=b"}, parent_run=training)
    assert not release_on_gaudi(name="seen", gate__max_kl=1e-9).passed
    for seed in (5, 6):
        assert release_on_gaudi(name="seen", model=save_tiny_model(tmp_path_factory.mktemp("week"), seed=seed)).waits
        if seed == 5:
            assert main(["approve", "seen", "--reason", "better at refunds", "--by", "ops"]) == 0
            assert main(["rollback", "seen", "--reason", "rude \x1b[2J"]) == 0
    return training, first


def test_status_has_the_champion_and_what_waits(life, kiln):
    (model,) = (one for one in kiln("status")["models"] if one["name"] == "seen")
    champion, quality = model["champion"], life[1].figures.quality
    assert (champion["version"], champion["backend"], model["challenger"]["version"]) == (1, "hpu", 3)
    assert champion["figures"]["kl"] == pytest.approx(quality.kl, rel=1e-3)
    assert (champion["tags"], champion["parent_run"]) == ({"week": "1", "team": "a=b"}, life[0])
    assert (model["last_recalibration"], model["next_recalibration"]) == (None, None)


def test_history_tells_what_happened_and_why(life, capsys):
    events = history("seen").events
    assert [(one.event, one.version) for one in events] == [
        ("promoted", 1),
        ("refused", None),
        ("waiting", 2),
        ("approved", 2),
        ("rolled back", 2),
        ("waiting", 3),
    ]
    assert "KL" in events[1].reasons and (events[3].by, events[3].reasons) == ("ops", "better at refunds")
    assert main(["history", "seen"]) == 0 and "rude \\x1b[2J" in capsys.readouterr().out
    for name in ("unseen", "x' OR '1'='1"):
        with pytest.raises(InputError, match="has no model"):
            history(name)


def test_status_has_the_last_recalibration_and_the_next(life, recipe_for, home, tmp_path):
    from prefect import get_client

    from kiln.flows.offers import Offer, options_for
    from kiln.flows.recalibrate import recalibrate

    keys = {"schedule__cron": "0 3 1 1 *", "schedule__timezone": "Europe/Berlin", "schedule__traffic": str(tmp_path)}
    recipe = recipe_for(name="seen", **keys)
    done = recalibrate(recipe)
    with get_client(sync_client=True) as client:
        options = options_for(client, Offer(recalibrate, "seen", recipe, is_scheduled=True))
        deployment = recalibrate.to_deployment(**options).apply()
        try:
            for is_embedded in (False, True):
                with pytest.MonkeyPatch.context() as patch:
                    if is_embedded:
                        patch.delenv("PREFECT_API_URL")
                    (model,) = (one for one in status() if one.name == "seen")
                assert model.next_recalibration.endswith("-01-01T02:00:00+00:00")
                assert model.last_recalibration.mlflow_run_id == done.mlflow_run_id
        finally:
            client.delete_deployment(deployment)


@pytest.mark.parametrize("command", [["status"], ["history", "seen"]])
def test_neither_loads_prefect_or_torch(life, command):
    loaded = "{'prefect', 'torch'} & {*sys.modules}"
    code = f"import sys; from kiln.cli.main import main; sys.exit(main({command}) or {loaded} or 0)"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ, capture_output=True, text=True)
    assert done.returncode == 0 and "version 1" in done.stdout, done.stderr


def test_a_version_leads_to_its_checks_its_report_and_its_training(life, mlflow):
    training, first = life
    version, run = mlflow.get_model_version("seen", "1"), mlflow.get_run(first.mlflow_run_id)
    assert (run.data.tags["mlflow.parentRunId"], run.data.tags["week"]) == (training, "1")
    for part in (f"{first.mlflow_run_id}/artifacts/report.html", training, "| perplexity ratio |"):
        assert part in version.description
    (output,) = run.outputs.model_outputs
    logged = mlflow.get_logged_model(output.model_id)
    assert json.loads(logged.tags["mlflow.modelVersions"]) == [{"name": "seen", "version": 1}]
    assert "model/kl" in [metric.key for metric in logged.metrics]


def test_a_parent_that_mlflow_lacks_is_refused(run_release):
    with pytest.raises(InputError, match="to be the parent"):
        run_release(parent_run="0" * 32)


def test_speed_is_compared_only_where_the_gate_would(life, release_on_gaudi, kiln, mlflow):
    assert kiln("compare", "seen/1", "seen/2")["slowdowns"]
    other = release_on_gaudi(name="loaded", benchmark__output_tokens=6)
    found = kiln("compare", "seen/1", other.mlflow_run_id)
    assert found["speed_note"] == "A was timed under other loads" and not found["slowdowns"]
    assert not [key for key in found["figures"] if "speed" in key] and "bundle" not in found["differences"]["weights"]
    mlflow.set_tag(other.mlflow_run_id, "kiln.speed_is_a_check", "true")
    assert "short check" in kiln("compare", other.mlflow_run_id, other.mlflow_run_id)["speed_note"]


def test_a_version_that_is_judged_again_keeps_its_lineage(life, recipe_for, tmp_path, mlflow):
    from kiln.flows.promote import promote

    with gaudi_host(tmp_path, busy=[]):
        again = promote("models:/seen/1", recipe_for(name="copied", measure__device="cpu", tags=["week=2"]))
    tags = mlflow.get_model_version("copied", str(again.release.version)).tags
    assert (tags["week"], tags["team"], tags["kiln.parent_run"]) == ("2", "a=b", life[0])


def test_a_refusal_says_which_limit_follows_another(release_on_gaudi):
    outcome = release_on_gaudi(name="following", gate__max_kl=1e-9)
    said = [note for note in outcome.figures.findings.notes if "follows" in note]
    assert said == ["gate.max_kl_by_length is not set, so it follows gate.max_kl."]
    assert said[0] in outcome.report.read_text()


def test_a_pass_is_green_only_if_it_can_move_the_champion(life, release_on_gaudi):
    trial = release_on_gaudi(name="only-tried", until="gate")
    assert trial.passed and '<span class="">PASS' in trial.report.read_text()
    assert '<span class="pass">PASS' in life[1].report.read_text()


def test_a_retest_names_the_keys_that_changed(release_on_gaudi, recipe_for, tmp_path):
    from kiln.flows.recalibrate import recalibrate

    release_on_gaudi(name="retried-keys")
    (logs := tmp_path / "logs").mkdir()
    recipe = recipe_for(name="retried-keys", measure__device="cpu", gate__max_kl=0.5, schedule__traffic=str(logs))
    with gaudi_host(tmp_path, busy=[]):
        done = recalibrate(recipe)
    assert (done.action, done.reasons[0].rpartition(": ")[2]) == ("retest", "gate.max_kl")


def test_status_shows_a_candidate_until_it_is_judged(run_release, recipe_for, tmp_path, monkeypatch):
    from kiln.flows.promote import promote

    def candidate():
        return next(one.candidate for one in status() if one.name == "handed")

    monkeypatch.setattr("prefect.deployments.run_deployment", lambda *_, **__: SimpleNamespace(id="1", name="run"))
    run_release(name="handed", hand_over="promote/gaudi", target="gaudi2")
    assert (candidate().version, candidate().backend) == (1, None)
    with gaudi_host(tmp_path, busy=[]):
        assert promote("models:/handed@candidate", recipe_for(measure__device="cpu")).passed
    assert candidate() is None


def test_the_drift_table_begins_with_its_limits():
    table = drift_table(Drift(4, [], [], []), Schedule(max_range_growth=3))
    assert dict(zip(table.columns, table.rows[0], strict=True))["Range growth"] == "3"

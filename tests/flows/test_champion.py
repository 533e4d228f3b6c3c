"""Meeting, moving and restoring the champion. The server is a stand-in, whose faults a test can choose."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest

from kiln.cli.main import main
from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import file_sha256
from kiln.core.errors import InputError
from kiln.serving.process.ports import claim_port
from support.edits import editing_tensors
from support.gaudi import gaudi_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture
def serve_as(monkeypatch):
    return lambda **by_role: monkeypatch.setenv("STAND_IN_BEHAVIOUR", json.dumps(by_role))


@pytest.fixture(scope="module")
def first(release_on_gaudi):
    return release_on_gaudi(name="judged", serving__buckets="derive")


def champion(mlflow, name):
    return int(mlflow.get_model_version_by_alias(name, "champion").version)


def notes(outcome):
    return " ".join(outcome.figures.findings.notes)


def test_the_first_release_has_no_baseline_and_a_full_record(first, mlflow):
    assert first.verdict == "pass" and "Speed has no baseline" in notes(first)
    metrics = mlflow.get_run(first.mlflow_run_id).data.metrics
    assert metrics["speed_hpu/candidate_engine_warm_up_s"] == 7 and metrics["speed_hpu/candidate_boot_s"] > 0
    assert metrics["speed_hpu/candidate_mixed_c2/p99_itl_ms"] > 0
    assert metrics["buckets/derived_graphs"] < metrics["buckets/default_graphs"]
    log = Path(mlflow.download_artifacts(first.mlflow_run_id, "servers/candidate/server.log")).read_text()
    host = json.loads(log.partition("\n")[0])["host"]
    assert host["HABANA_VISIBLE_MODULES"] == "0" and "(1, 1, [" in Path(host["VLLM_BUCKETING_FROM_FILE"]).read_text()
    assert "PASS" in Path(mlflow.download_artifacts(first.mlflow_run_id, "report.html")).read_text()


@pytest.mark.parametrize(
    ("cards", "how"),
    [
        (8, "the champion's server, in turns"),
        pytest.param(1, "the champion's server, over", marks=pytest.mark.extended),
    ],
)
def test_a_slower_server_is_timed_again_beside_the_champions(first, release_on_gaudi, serve_as, mlflow, cards, how):
    serve_as(candidate={"token_s": 0.08})
    outcome = release_on_gaudi(cards, name="judged", serving__buckets="derive", benchmark__reuse=False)
    assert (outcome.verdict, champion(mlflow, "judged")) == ("fail", first.release.version)
    assert "The server is slower" in outcome.causes[0] and how in notes(outcome)


@pytest.mark.extended
def test_a_new_engine_reruns_the_evaluation_and_answers_for_its_speed(first, release_on_gaudi, serve_as):
    serve_as(candidate={"token_s": 0.08}, champion={"token_s": 0.08})
    outcome = release_on_gaudi(versions={"vllm-gaudi": "0.27.0"}, name="judged", serving__buckets="derive")
    assert outcome.stages["prepare"].cached and not outcome.stages["benchmark"].cached
    assert outcome.verdict == "fail" and "The engine changed" in outcome.causes[0]


@pytest.mark.extended
def test_a_fault_that_hits_the_original_too_is_found_against_its_earlier_answers(first, release_on_gaudi, serve_as):
    fault = {"long_noise": 1, "long_from": 128}
    serve_as(original=fault, champion=fault, candidate=fault)
    keys = {"name": "judged", "serving__extra_flags": ["--enforce-eager"], "until": "gate"}
    outcome = release_on_gaudi(**keys)
    assert outcome.verdict == "fail" and all("on the champion's engine" in line for line in outcome.reasons)
    assert "only on long prompts" in outcome.causes[0] and "the new engine or its settings" in outcome.causes[1]
    assert release_on_gaudi(**keys, gate__hold_to_earlier_engine=False).verdict == "pass"


def test_quality_must_keep_up_with_the_champions(first, release_on_gaudi, serve_as):
    serve_as(candidate={"noise": 0.25})
    outcome = release_on_gaudi(name="judged", quantization__kv_cache="fp8", serving__buckets="derive")
    assert outcome.verdict == "fail" and [line.partition(" is ")[0] for line in outcome.reasons] == [
        "KL over the champion's",
        "decoding KL over the champion's",
    ]


@pytest.mark.extended
def test_under_other_settings_the_champion_is_timed_under_them_too(first, release_on_gaudi, serve_as):
    serve_as(candidate={"token_s": 0.08})
    outcome = release_on_gaudi(name="judged", quantization__scale_method="maxabs_arbitrary", serving__max_num_seqs=3)
    assert outcome.verdict == "fail" and "slowdown" in outcome.reasons[0] and "in turns" in notes(outcome)


def test_a_bundle_prepared_without_a_card_is_promoted_on_one(prepare, recipe_for, own_source, mlflow, tmp_path):
    from kiln.flows.promote import promote

    bundle = prepare(output=str(tmp_path / "made")).bundle.rename(tmp_path / "moved")
    files, keys = read_manifest(bundle).files, {"name": "later", "gate__require_backend": "hpu", "until": "prepare"}
    with gaudi_host(tmp_path, busy=[]):
        with pytest.raises(InputError, match="was not made from"):
            promote(str(bundle), recipe_for(own_source("qwen2"), **keys))
        outcome = promote(str(bundle), recipe_for(own_source(), **keys))
    assert outcome.verdict == "pass" and not {"measure", "prepare"} & outcome.stages.keys()
    assert mlflow.get_model_version_by_alias("later", "champion").tags["kiln.backend"] == "hpu"
    assert (read_manifest(bundle).verification.backend, read_manifest(bundle).files) == ("hpu", files)


def test_a_scale_that_clips_fails_though_the_server_shows_nothing(first, recipe_for, tmp_path):
    from kiln.flows.promote import promote

    bundle = shutil.copytree(first.bundle, tmp_path / "bundle")
    with editing_tensors(bundle) as tensors:
        tensors["model.layers.1.mlp.down_proj.input_scale"] /= 256
    manifest = read_manifest(bundle)
    files = manifest.files | {"model.safetensors": file_sha256(bundle / "model.safetensors")}
    manifest.model_copy(update={"files": files, "scale_method": "maxabs_pow2"}).write(bundle)
    with gaudi_host(tmp_path, busy=[]):
        outcome = promote(str(bundle), recipe_for(name="clipped"))
    assert (outcome.verdict, len(outcome.reasons)) == ("fail", 1)
    assert (
        "overshoot of the scale at model.layers.1.mlp.down_proj" in outcome.reasons[0] and "clips" in outcome.causes[0]
    )


def test_another_checkpoint_is_not_served_as_a_bundles_original(first, tiny_source, capsys):
    flags = ["--backend", "hpu", "--route", "inc", "--original", str(tiny_source("qwen2")), "--port", str(claim_port())]
    assert main(["serve", str(first.bundle), *flags]) == 2 and "was not made from" in capsys.readouterr().err


@pytest.mark.extended
def test_a_candidate_that_is_overtaken_meets_the_new_champion(first, release_on_gaudi, mlflow, home, monkeypatch):
    from kiln.flows import judging
    from kiln.tasks.registry.promotion import promote_over
    from kiln.tasks.runtime.tracking import Tracker

    baselines, register_over = [], judging.register_over

    def overtaken_once(*arguments):
        if not baselines:
            promote_over(
                Tracker(home, "the other run", {}), "raced", first.bundle, {"kiln.judged_on": "packaged"}, None
            )
        baselines.append(arguments[-1])
        return register_over(*arguments)

    monkeypatch.setattr(judging, "register_over", overtaken_once)
    outcome = release_on_gaudi(name="raced", data__seed=1, data__samples=3)
    assert (baselines, outcome.release.version) == ([None, 1], 2)
    assert any("over the champion's" in reason for reason in outcome.reasons)


def test_of_runs_that_promote_at_once_one_wins(first, home, mlflow):
    from kiln.tasks.registry.promotion import promote_over
    from kiln.tasks.runtime.tracking import Tracker

    barrier = threading.Barrier(4)

    def attempt(_):
        tracker = Tracker(home, "racer", {})
        barrier.wait(60)
        return promote_over(tracker, "crowd", first.bundle, {}, None)

    with ThreadPoolExecutor(4) as pool:
        assert [release.version for release in pool.map(attempt, range(4)) if release] == [1]
    assert len(mlflow.search_model_versions("name = 'crowd'")) == 1


def test_rollback_and_pruning_follow_the_line_of_champions(first, home, mlflow, capsys, monkeypatch):
    from kiln.tasks.registry import lock as registry_lock
    from kiln.tasks.registry import pruning
    from kiln.tasks.registry.promotion import promote_over
    from kiln.tasks.registry.versions import champion_number, fetch_bundle
    from kiln.tasks.runtime.tracking import Tracker

    def add(key=None):
        tags, baseline = {"kiln.build_key": key or uuid4().hex}, champion_number(mlflow, "line")
        return promote_over(Tracker(home, "maker", {}), "line", first.bundle, tags, baseline).version

    monkeypatch.setattr(registry_lock, "STALE_S", 0.3)
    mlflow.create_registered_model("line.lock")  # as a killed run leaves it
    assert [add(), add(), add(), main(["rollback", "line"]), champion(mlflow, "line"), add()] == [1, 2, 3, 0, 2, 4]

    folders = {number: fetch_bundle(home, f"models:/line/{number}")[1] for number in range(1, 5)}
    monkeypatch.setattr(pruning, "_local_paths", lambda home: [])  # other tests share them
    assert pruning.prune(home, 1, ["line"], dry_run=False).versions == []
    assert sorted(pruning.prune(home, 0, ["line"], dry_run=True).versions) == ["line/1", "line/3"]
    assert main(["prune", "line", "--days", "0"]) == 0
    assert [number for number, folder in folders.items() if (folder / "manifest.json").exists()] == [2, 4]

    assert (main(["rollback", "line"]), champion(mlflow, "line")) == (0, 2)  # past 3, which was rolled back
    assert (main(["rollback", "line"]), main(["rollback", "unknown"]), champion(mlflow, "line")) == (2, 2, 2)
    assert "no earlier champion" in capsys.readouterr().err

    assert [add("same"), add("same")] == [5, 6]  # as after a new engine
    mlflow.copy_model_version("models:/line/5", "copied")
    assert sorted(pruning.prune(home, 0, ["line"], dry_run=False).versions) == ["line/4", "line/5"]
    assert (fetch_bundle(home, "models:/copied/1")[1] / "manifest.json").exists()
    assert (main(["rollback", "line"]), champion(mlflow, "line")) == (0, 2)


def test_pruning_keeps_what_is_young_and_the_champions_bundle(first, home):
    from kiln.tasks.registry.pruning import prune
    from kiln.tasks.runtime.abandoned import marked_as_running

    assert prune(home, 1, [], dry_run=True).paths == []
    old = prune(home, 0, [], dry_run=True).paths
    assert first.bundle not in old and {"measure", "logs"} <= {path.parent.name for path in old}
    assert list(home.cache.glob("*/.*.building")) and ".building" not in {path.suffix for path in old}
    with marked_as_running(home, "another"), pytest.raises(InputError, match="under way"):
        prune(home, 0, [], dry_run=False)


@pytest.mark.extended
def test_a_timeout_leaves_no_server_and_no_card_held(home, recipe_for, serve_as, tmp_path, texts):
    import psutil

    from kiln.core.host.card_locks import card_use
    from kiln.flows.release import release

    serve_as(original={"token_s": 600})
    before = set(psutil.Process().children(recursive=True))
    recipe = recipe_for(measure__device="cpu", benchmark__source=str(texts), benchmark__requests=1)
    with gaudi_host(tmp_path, count=1, busy=[]):
        with pytest.raises(TimeoutError):
            release.with_options(timeout_seconds=8)(recipe)
        assert card_use().free == [0]
    assert set(psutil.Process().children(recursive=True)) <= before

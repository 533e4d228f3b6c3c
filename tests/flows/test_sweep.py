import json

import pytest

from kiln.cli.main import main
from support.gaudi import gaudi_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture(scope="module")
def swept(home, recipe_for, tmp_path_factory):
    from kiln.flows.sweep import sweep

    recipe = recipe_for(name="swept", measure__device="cpu", data__seed=11, target="gaudi3")
    with gaudi_host(tmp_path_factory.mktemp("host"), "GAUDI3", busy=[]):
        return sweep(recipe, ("intel", "dynamic"), ("maxabs_hw", "maxabs_arbitrary"), ("fp8", "bf16"), True)


def test_trials_are_child_runs_over_one_measurement(swept, mlflow):
    tried = [mlflow.get_run(trial.mlflow_run_id) for trial in swept.trials if not trial.problem]
    assert len(tried) == 4 and "needs per-token scales" in swept.trials[-1].problem
    assert [run.data.tags["kiln.cached.measure"] for run in tried] == ["false", "true", "true", "true"]
    assert {run.data.tags["mlflow.parentRunId"] for run in tried} == {swept.mlflow_run_id}
    assert len({frozenset(key for key in run.data.metrics if not key.startswith("layer_")) for run in tried}) == 1
    assert tried[1].info.run_name == "intel maxabs_hw kv-bf16"
    assert len(mlflow.get_metric_history(tried[0].info.run_id, "layer_scale/down_proj")) == 2
    assert [one.dataset.name for one in tried[0].inputs.dataset_inputs] != []


def test_its_page_has_the_rule_and_links_and_its_trials_have_names(swept, mlflow):
    from prefect import get_client
    from prefect.client.schemas.filters import ArtifactFilter

    def flow_run(run_id):
        return mlflow.get_run(run_id).data.tags["prefect.flow_run_id"]

    with get_client(sync_client=True) as prefect:
        (page,) = (
            one.data
            for one in prefect.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": ["sweep"]}))
            if str(one.flow_run_id) == flow_run(swept.mlflow_run_id)
        )
        assert prefect.read_flow_run(flow_run(swept.winner.mlflow_run_id)).name == swept.winner.label
    assert all(
        part in page for part in ("least KL wins", "#/compare-runs?runs=", f"/runs/{swept.winner.mlflow_run_id}")
    )


def test_only_the_winner_is_promoted(swept, mlflow):
    assert swept.winner.kv_cache == "bf16"  # the stand-in is noisier with an FP8 cache
    assert mlflow.get_run(swept.mlflow_run_id).data.tags["kiln.winner"] == swept.winner.label
    assert [version.run_id for version in mlflow.search_model_versions("name = 'swept'")] == [
        swept.outcome.mlflow_run_id
    ]


def test_compare_says_what_differs(swept, capsys):
    def compare(*runs):
        assert main(["compare", *runs, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    aligned, _, arbitrary = (trial.mlflow_run_id for trial in swept.trials[:3])
    found = compare(aligned, arbitrary)
    differing = {subject: pairs for subject, pairs in found["differences"].items() if pairs}
    assert len(set(differing.pop("weights")["bundle"])) == 2
    assert differing == {"recipe": {"scale_method": ["maxabs_hw", "maxabs_arbitrary"]}}
    before, after = found["scales_moved"]["model.layers.1.mlp.down_proj.input_scale"]
    assert after < before < 2 * after and found["figures"]["quality/kl"][0] > 0
    assert compare(swept.winner.mlflow_run_id, "swept@champion")["scales_moved"] == {}
    assert main(["compare", aligned, arbitrary]) == 0 and "The same: data, engine" in capsys.readouterr().out
    assert main(["compare", aligned, "0" * 32]) == 2
    assert main(["compare", aligned, "swept/7"]) == 2 and "swept/1, swept@champion" in capsys.readouterr().err

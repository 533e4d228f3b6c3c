"""A model from an adapter, from MLflow and from S3, with a record of where it came from."""

import shutil

import pytest

from kiln.core.bundle.manifest import read_manifest
from kiln.core.errors import InputError
from support.adapters import save_adapter
from support.gaudi import gaudi_host
from support.stores import s3
from support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]


@pytest.fixture
def weights_of(run_release):
    """What vLLM would load from the bundle of this model, and the run's tags."""
    from kiln.core.disk.home import open_home
    from kiln.tasks.runtime.tracking import mlflow_client

    def weights_of(model):
        outcome = run_release(model, until="prepare")
        tags = mlflow_client(open_home()).get_run(outcome.mlflow_run_id).data.tags
        return read_manifest(outcome.bundle).model_fingerprint, tags

    return weights_of


def test_an_adapter_is_released_and_judged_again_as_the_merged_model(
    release_on_gaudi, recipe_for, own_source, mlflow, kiln, tmp_path
):
    from kiln.flows.promote import promote

    save_adapter(base := own_source(), adapter := tmp_path / "adapter")
    base = shutil.move(base, tmp_path / "moved")
    outcome = release_on_gaudi(model=adapter, base=str(base), name="tuned-shop")
    source, tags = read_manifest(outcome.bundle).source, mlflow.get_model_version("tuned-shop", "1").tags
    assert outcome.passed and source.base and {"adapter_model.safetensors", "model.safetensors"} <= source.files.keys()
    assert (tags["kiln.model"], tags["kiln.base"]) == (str(adapter), str(base))
    assert "a LoRA adapter, merged into" in (outcome.bundle / "README.md").read_text()
    with gaudi_host(tmp_path, busy=[]):
        assert promote("models:/tuned-shop/1", recipe_for(adapter, until="gate")).passed
        command = kiln("serve", outcome.bundle, "--route", "inc", "--dry-run")["command"]
        assert "/cache/import/" in str(command)
        save_adapter(base, adapter, strength=0.2)
        with pytest.raises(InputError, match=r"adapter_\S+ differs"):
            promote("models:/tuned-shop/1", recipe_for(adapter, until="gate"))


def test_the_share_in_fp8_is_in_the_summary_mlflow_and_the_card(run_release, mlflow, capsys):
    from kiln.cli.summary import show_outcome

    outcome = run_release(until="prepare", quantization__allow_names=["layers.0.self_attn.o_proj"])
    show_outcome(outcome, as_json=False)
    assert mlflow.get_run(outcome.mlflow_run_id).data.metrics["bundle/fp8_share"] == pytest.approx(1 / 18)
    assert "5.6% of the weights" in capsys.readouterr().out and "5.6%" in (outcome.bundle / "README.md").read_text()


def test_a_training_runs_files_and_a_registered_version(weights_of, mlflow, tiny_source, tmp_path):
    expected, _ = weights_of(tiny_source())
    training = mlflow.create_run(mlflow.create_experiment("training", (tmp_path / "runs").as_uri())).info.run_id
    mlflow.log_artifacts(training, tiny_source(), "final")
    mlflow.create_registered_model("support")
    mlflow.create_model_version("support", f"{mlflow.get_run(training).info.artifact_uri}/final", training)
    mlflow.set_registered_model_alias("support", "best", "1")
    for address, pinned in ((f"runs:/{training}/final",) * 2, ("models:/support@best", "models:/support/1")):
        found, tags = weights_of(address)
        assert (found, tags["kiln.model"], tags["kiln.source_run"]) == (expected, pinned, training)
        assert f"/runs/{training}" in tags["mlflow.note.content"] and "in Prefect" in tags["mlflow.note.content"]
    assert tags["kiln.name"] == "support-gaudi2"
    mlflow.log_artifacts(training, other := save_tiny_model(tmp_path / "other", seed=3), "final")
    assert weights_of(f"runs:/{training}/final")[0] == weights_of(other)[0] != expected
    for address, message in ((f"runs:/{training}/nothing", "has no config.json"), ("runs:/abc/final", "Cannot read")):
        with pytest.raises(InputError, match=message):
            weights_of(address)


def test_a_model_that_mlflow_transformers_logged(weights_of, mlflow, tiny_source, tmp_path):
    import mlflow as fluent
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parts = {
        "model": AutoModelForCausalLM.from_pretrained(tiny_source()),
        "tokenizer": AutoTokenizer.from_pretrained(tiny_source()),
    }
    with fluent.start_run(experiment_id=mlflow.create_experiment("flavor", tmp_path.as_uri())) as run:
        logged = fluent.transformers.log_model(parts, name="bot", task="text-generation", pip_requirements=[])
    for address in (logged.model_uri, f"runs:/{run.info.run_id}/bot"):
        assert weights_of(address)[1]["kiln.source_run"] == run.info.run_id


@pytest.mark.extended
def test_a_prefix_on_s3(weights_of, tiny_source, tmp_path, monkeypatch):
    with s3(tmp_path, monkeypatch) as store:
        store.create_bucket(Bucket="models")
        for folder in (tiny_source(), save_tiny_model(tmp_path / "other", seed=3)):
            for path in folder.iterdir():
                store.upload_file(path, "models", f"shop/{path.name}")
            found, tags = weights_of("s3://models/shop/")
            assert (found, tags["kiln.model"]) == (weights_of(folder)[0], "s3://models/shop")
        with pytest.raises(InputError, match=r"has no config\.json"):
            weights_of("s3://models/sho")

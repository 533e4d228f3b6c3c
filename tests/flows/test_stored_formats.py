"""What commit d090926 stored still opens whole.

The archive is its own output for a tiny random model, with the stand-ins for a Gaudi: a recipe from `kiln recipe`,
a bundle, saved benchmark results, and a home in which version 2 of `shop` was rolled back. MLflow's database is in it
as SQL, so that its paths can follow the test's folder.
"""

import os
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from kiln.cli.main import main
from kiln.core.bundle.manifest import read_manifest
from kiln.core.data.chats import Chat
from kiln.core.data.sampling import row_digest
from kiln.core.disk.stored import load_results
from kiln.core.evaluation.endpoints import FORMAT_VERSION, Results
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.recipe import changed
from support.gaudi import gaudi_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

ARCHIVE, MADE_IN = Path(__file__).with_name("data") / "formats-1.tar.xz", "/srv/released"


@pytest.fixture
def stored(home, mlflow, tmp_path, monkeypatch):
    from mlflow import set_tracking_uri

    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root := tmp_path / "stored", filter="data")
    (root / "recipe.yaml").write_text((root / "recipe.yaml").read_text().replace(MADE_IN, str(root)))
    with closing(sqlite3.connect(root / "home/mlflow/mlflow.db")) as database:
        database.executescript((root / "home/mlflow/mlflow.sql").read_text().replace(MADE_IN, str(root)))
    monkeypatch.setenv("KILN_HOME", str(root / "home"))
    with gaudi_host(tmp_path, busy=[]):
        yield root
    set_tracking_uri(mlflow.tracking_uri)
    os.environ.pop("MLFLOW_TRACKING_URI", None)


def test_its_files_and_its_registry_open(stored, kiln):
    assert kiln("verify", stored / "bundle")["verification"]["verdict"] == "pass"
    assert len(load_results(stored / "results.json", Results, FORMAT_VERSION).suite.samples) == 4
    assert kiln("compare", "shop/1", "shop/2")["scales_moved"]
    assert "fp8_inc" not in kiln("serve", "models:/shop@champion", "--dry-run")["command"]
    assert kiln("prune", "shop", "--days", 0)["versions"] == []
    assert kiln("approve", "shop", "--version", 2, "--reason", "It was sound.")["replaced"] == 1
    assert kiln("rollback", "shop")["version"] == 1


def test_its_champion_is_listed_and_exported_without_its_paths(stored, kiln, tmp_path):
    (model,) = kiln("status")["models"]
    assert (model["name"], model["champion"]["version"]) == ("shop", 1) and model["champion"]["figures"]["kl"] > 0
    assert [one["event"] for one in kiln("history", "shop")["events"]] == ["promoted", "promoted", "rolled back"]
    kiln("export", "models:/shop@champion", "-o", (out := tmp_path / "out"), "--weights", out / "weights")
    assert not [path for path in out.rglob("*") if path.is_file() and MADE_IN.encode() in path.read_bytes()]
    assert kiln("verify", out / "weights")["verification"]["verdict"] == "pass"


def test_its_champion_its_rollback_and_its_own_data_still_count(stored, capsys):
    from kiln.flows.promote import promote
    from kiln.flows.release import release

    recipe = changed(load_recipe(stored / "recipe.yaml"), {"gate.max_engine_error": 0})  # the stand-in computes nothing
    again = release(
        changed(recipe, {"quantization.scale_method": "maxabs_arbitrary", "benchmark.source": "builtin:evaluation"})
    )
    assert again.challenger and [reason.partition(",")[0] for reason in again.reasons] == [
        "the champion passed on your own data",
        "version 2 had these weights",
    ]
    retested = promote(str(stored / "bundle"), recipe)
    assert retested.verdict == "pass" and read_manifest(stored / "bundle").format_version == 2
    assert main(["verify", str(stored / "bundle")]) == 0
    assert read_manifest(stored / "bundle").verification.kv_cache == "bf16"  # as this plugin serves it
    with gaudi_host(stored, versions={"vllm-gaudi": "0.33.0"}):
        assert main(["serve", str(stored / "bundle"), "--dry-run"]) == 0 and "fp8_inc" not in capsys.readouterr().out
    assert any("over the champion's" in reason for reason in release(recipe).reasons)


def test_the_hashes_by_which_a_manifest_names_rows_do_not_change():
    rows = ["Hello", Chat([{"role": "user", "content": "Hello"}])]
    assert [row_digest(row)[:8] for row in rows] == ["ac6eea95", "1172fe32"]

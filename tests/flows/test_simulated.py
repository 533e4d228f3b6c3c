"""Whole flows on the backend `simulated`, and the short check of speed on `cpu`."""

import json
from pathlib import Path

import pytest

from kiln.core.bundle.manifest import read_manifest
from kiln.core.checkpoint import shard_writer
from kiln.core.errors import InputError
from kiln.core.recipe import SPEED_KEYS, Recipe
from kiln.tasks.registry.versions import fetch_bundle
from support.verdicts import waits_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

SIMULATED = {"serving__backend": "simulated", "target": "gaudi3"}


def test_it_releases_says_so_everywhere_and_meets_its_champion(run_release, mlflow, kiln, home, monkeypatch):
    monkeypatch.setattr(shard_writer, "LEAST_LINKED_BYTES", 0)
    first = run_release(name="simulated", quantization__preset="tuned", **SIMULATED)
    assert (first.verdict, first.backend, first.release.version) == ("pass", "simulated", 1)
    assert {"KL", "KL while decoding", "top-1 agreement"} <= {check.name for check in first.checks}
    assert read_manifest(first.bundle).verification.backend == "simulated"
    assert mlflow.get_run(first.mlflow_run_id).data.tags["kiln.backend"] == "simulated"
    assert mlflow.get_model_version("simulated", "1").tags["kiln.backend"] == "simulated"
    assert "No server loaded it" in Path(first.report).read_text()
    assert "where no server loaded it" in json.dumps(kiln("serve", "models:/simulated@champion", "--dry-run"))
    shard = "model-00001-of-00003.safetensors"  # in tuning's folder, in the bundle and in the registry
    assert (fetch_bundle(home, "models:/simulated/1")[1] / shard).stat().st_nlink == 3

    assert run_release(name="simulated", quantization__preset="tuned", **SIMULATED).stages["benchmark"].cached
    worse = run_release(name="simulated", gate__max_champion_kl_ratio=0.5, **SIMULATED)
    assert worse.verdict == "fail" and "KL over the champion's" in worse.reasons[0]


def test_a_ruined_bundle_fails(run_release):
    ruined = run_release(
        name="ruined", quantization__scale_method="hw_aligned_single_scale", gate__max_kl=1e-3, **SIMULATED
    )
    assert ruined.verdict == "fail" and not ruined.release


def test_it_ranks_below_a_server_which_is_only_checked_for_speed(run_release):
    usual = Recipe(model="any").flat()
    keys = {key: usual[key] for key in SPEED_KEYS} | {"gate.min_greedy_agreement": 0.1}
    served = run_release(name="ranked", target="gaudi3", **keys)
    (timed,) = served.figures.findings.speeds["candidate"].timed
    assert served.passed and (timed.load.output_tokens, timed.load.requests, timed.load.concurrency) == (16, 2, 2)
    assert any("only a short check" in note for note in served.figures.findings.notes)
    simulated = run_release(name="ranked", quantization__scale_method="maxabs_pow2", **SIMULATED)
    assert "the champion passed on cpu" in waits_for(simulated)
    assert simulated.figures.quality.kl == pytest.approx(served.figures.quality.kl, rel=0.5)


def test_what_needs_a_server_is_refused(run_release, tmp_path):
    (cases := tmp_path / "cases.jsonl").write_text(
        json.dumps({"messages": [{"role": "user", "content": "Hi"}], "expected": "Hi"})
    )
    with pytest.raises(InputError, match="cases and tasks need replies"):
        run_release(benchmark__cases=str(cases), **SIMULATED)

"""Releases on servers without logprobs, whose tokens a reference scores."""

import json
import os
import shutil
import sys

import pytest

from kiln.api.session import check
from kiln.core.bundle.manifest import read_manifest
from kiln.core.errors import InputError
from kiln.serving.deployment import Deployment
from kiln.serving.launch import build_launch
from support.edits import editing_tensors, reseal
from support.gaudi import gaudi_host
from support.gaudi_host.made_up_server import Behaviour, serving

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

# Stands in for either of the fork's launchers. It dies of any request for logprobs.
LAUNCHER = """
import json, os, sys
from made_up_server import Behaviour, make_server
class Options(set):
    def __ior__(self, names):
        return os._exit(1) if names & {"logprobs", "prompt_logprobs", "echo"} else self
flags = dict(zip(sys.argv, sys.argv[1:]))
print(json.dumps({"model": sys.argv[1], "flags": flags}), flush=True)
noise = float(os.environ.get("STAND_IN_NOISE", 0.1))
make_server(Behaviour(noise=noise, options=Options()), int(flags["--port"])).serve_forever()
"""


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """A host with cards, the fork and its profile, and a reference at a URL. Yields the profile."""
    (entry_points := tmp_path / "fork" / "vllm_gaudi" / "entrypoints").mkdir(parents=True)
    (entry_points.parent / "__init__.py").touch()
    for family in ("deepseek_v4", "deepseek_v41"):
        (entry_points / f"{family}.py").write_text(LAUNCHER)
    (record := tmp_path / "fork" / "vllm_gaudi-0.1.dev1.dist-info").mkdir()
    (record / "direct_url.json").write_text(json.dumps({"vcs_info": {"commit_id": "074194d8" * 5}}))
    (profile := tmp_path / "runtime.json").write_text(json.dumps({"environment": {}}))
    monkeypatch.syspath_prepend(tmp_path / "fork")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fork"), prepend=os.pathsep)
    monkeypatch.setenv("KILN_FORK_PROFILE", str(profile))
    with gaudi_host(tmp_path, versions={"vllm-gaudi": "0.1.dev1"}), serving(Behaviour(root="")) as url:
        monkeypatch.setenv("KILN_REFERENCE_URL", url)
        yield profile


def launched(outcome):
    return json.loads(outcome.report.with_name("candidate.log").read_text().splitlines()[0])


@pytest.mark.extended
def test_kilns_own_server_without_logprobs_passes_a_sound_bundle_and_fails_a_wrecked_one(
    run_release, recipe_for, mlflow, tmp_path
):
    from kiln.flows.promote import promote

    keys = {"name": "mute", "serving__extra_flags": ["--max-logprobs 0"], "gate__max_engine_error": 4}
    keys |= {"benchmark__samples": 8}
    sound = run_release(**keys)
    assert sound.passed and sound.release and sound.figures.quality is None, sound.reasons
    assert read_manifest(sound.bundle).verification.by_generation
    metrics = mlflow.get_run(sound.mlflow_run_id).data.metrics
    assert 0 < metrics["quality/generated_shortfall"] < 0.05 and 0 < metrics["quality/engine_error_reference"] < 4
    assert not [key for key in metrics if "perplexity" in key]

    with editing_tensors(wrecked := shutil.copytree(sound.bundle, tmp_path / "wrecked")) as tensors:
        for name in (name for name in tensors if name.endswith("down_proj.weight_scale")):
            tensors[name] *= 16
    reseal(wrecked)
    outcome = promote(str(wrecked), recipe_for(**keys))
    assert outcome.verdict == "fail" and not outcome.release
    assert [reason.partition(" is ")[0] for reason in outcome.reasons] == [
        "top-1 agreement with the reference",
        "shortfall in logprob",
        "shortfall beyond the champion's",
    ]


def test_v4_is_judged_as_the_published_checkpoint_on_the_fork(run_release, deepseek, fork, kiln):
    source = deepseek.source("v4").folder
    outcome = run_release(source, name="v4-fork", serving__tp=2, benchmark__long_tokens=1024)
    assert outcome.passed and outcome.backend == "hpu", outcome.reasons
    assert (outcome.figures.quality, outcome.figures.original) == (None, None) and outcome.figures.candidate
    assert launched(outcome)["model"] == str(source) and launched(outcome)["flags"]["--max-model-len"] == "512"
    assert "the published checkpoint" in outcome.figures.findings.notes[0]
    assert "fork commit 074194d80741 with source" in outcome.engine.software
    served = kiln("serve", "models:/v4-fork@champion", "--dry-run")
    assert served["verdict"] == "pass" and "not the bundle's own weights" in served["notes"][0]


@pytest.mark.extended
def test_v41_is_judged_from_a_view_and_again_under_another_profile(
    run_release, recipe_for, deepseek, fork, home, monkeypatch
):
    from kiln.flows.retest import retest

    source = deepseek.source("v41").folder
    keys = {"name": "v41-fork", "serving__tp": 2, "serving__pp": 2, "benchmark__long_tokens": 600}
    first = run_release(source, **keys)
    assert first.passed and launched(first)["model"].startswith(str(home.cache / "views")), first.reasons
    assert not read_manifest(first.bundle).verification.of_original and ", profile " in first.engine.software
    assert not retest(recipe_for(source, **keys)).outcome

    fork.write_text(json.dumps({"environment": {"VLLM_HPU_DSV41_DSPARK": "1"}}))
    monkeypatch.setenv("STAND_IN_NOISE", "9")
    again = retest(recipe_for(source, **keys))
    assert "the engine has changed" in again.reasons[0] and again.outcome.verdict == "fail"
    assert any(reason.startswith("shortfall in logprob") for reason in again.outcome.reasons)


@pytest.mark.parametrize(
    ("version", "keys", "variables", "complaint"),
    [
        ("v4", {"serving__tp": 1}, {}, "only at --tp 2 --pp 1"),
        ("v4", {"serving__max_model_len": 600}, {}, "up to 512 tokens"),
        ("v4", {}, {"KILN_REFERENCE_URL": "http://me:secret@127.0.0.1:1"}, "KILN_REFERENCE_URL cannot be used"),
        ("v41", {"serving__pp": 2}, {}, "above 512"),
        ("v41", {"serving__pp": 2, "serving__max_model_len": 600}, {"KILN_FORK_PROFILE": ""}, "Set KILN_FORK_PROFILE"),
    ],
)
def test_what_the_fork_cannot_be_judged_at_is_refused_in_the_plan(
    home, recipe_for, deepseek, fork, monkeypatch, version, keys, variables, complaint
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=complaint):
        check(recipe_for(deepseek.source(version).folder, **{"serving__tp": 2} | keys))


def test_the_backend_cpu_keeps_out_of_the_plugins_python(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    deployment = Deployment(tmp_path, "m", "gaudi2", prepared=True)
    monkeypatch.setenv("KILN_VLLM_PYTHON", str(python))
    assert build_launch(deployment, "cpu", 1).command[0] == str(python)
    monkeypatch.setenv("KILN_VLLM_PYTHON", str(plugins := shutil.copy(python, tmp_path / "plugins-python")))
    with gaudi_host(tmp_path):
        programs = [build_launch(deployment, backend, 1).command[0] for backend in ("cpu", "hpu")]
    assert programs == [sys.executable, str(plugins)]


def test_a_reference_that_serves_another_model_judges_nothing(release_on_gaudi, monkeypatch):
    monkeypatch.setattr(
        "kiln.core.evaluation.client.Completions._accepts", lambda self, name, _: is_offered(self, name)
    )
    with serving(Behaviour(root="")) as url:
        monkeypatch.setenv("KILN_REFERENCE_URL", url)

        def is_offered(client, name):
            return client.url == url or name not in ("logprobs", "prompt_logprobs", "echo")

        outcome = release_on_gaudi(
            name="other-reference", gate__max_engine_error=4, data__seed=7, serving__max_num_seqs=7
        )
    assert outcome.verdict == "inconclusive" and "does not compute this model" in outcome.reasons[0]

"""What may replace the champion, on the real gate and registry. No flow runs and nothing is served."""

import shutil
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest

from kiln.core.bundle.manifest import Bundle, read_manifest
from kiln.core.evaluation.findings import FIXED, Findings
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.quality import Quality
from kiln.core.evaluation.suite import Comparison
from support.edits import editing_tensors
from support.gaudi import gaudi_host
from support.records import events
from support.tiny_models import tiny_tokenizer
from support.verdicts import aliases, waits_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages")]


@pytest.fixture(scope="module")
def bundle_of(prepare, tiny_source, tmp_path_factory):
    """Variant of the tiny model, and whether its scales are other than the usual ones -> a bundle."""
    sources = {name: tmp_path_factory.mktemp("source") / "llama" for name in ("base", "fine-tune", "tokenizer")}
    for folder in sources.values():
        shutil.copytree(tiny_source(), folder)
    with editing_tensors(sources["fine-tune"]) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"][0, 0] = 0.25
    (tokenizer := tiny_tokenizer()).add_tokens(["<order>"])
    tokenizer.save_pretrained(sources["tokenizer"])

    @cache
    def bundle_of(variant, other_scales):
        method = "maxabs_arbitrary" if other_scales else "maxabs_hw"
        folder = prepare(sources[variant], quantization__scale_method=method).bundle
        return Bundle(folder, read_manifest(folder))

    return bundle_of


@pytest.fixture
def submit(home, recipe_for, bundle_of, tmp_path, monkeypatch):
    """Ends a release as a flow does, with made-up figures of quality. Keywords are the recipe's keys."""
    from kiln.flows import judging
    from kiln.flows.outcome import begin_outcome
    from kiln.tasks import register
    from kiln.tasks.benchmarking.figures import Figures
    from kiln.tasks.benchmarking.succession import succession_gaps
    from kiln.tasks.plan import plan_run
    from kiln.tasks.registry.champion import find_champion
    from kiln.tasks.registry.failures import failure_gaps
    from kiln.tasks.runtime.tracked_run import TrackedRun
    from kiln.tasks.runtime.tracking import Tracker

    def submit(name, variant="base", *, other_scales=False, is_faithful=True, **keys):
        bundle, run = bundle_of(variant, other_scales), TrackedRun(home, Tracker(home, name, {}), ExitStack())
        with gaudi_host(tmp_path):
            plan, served = plan_run(run, recipe_for(name=name, measure__device="cpu", **keys))
        run.logs.mkdir(exist_ok=True)
        champion = find_champion(run, name)
        gaps = [*succession_gaps(served, bundle.manifest, champion)] if champion else []
        gaps += failure_gaps(run.tracker, name, bundle.manifest, plan.backend)
        quality = Quality(100, 10, 10, 1, 0.99 if is_faithful else 0.1)
        decision = judge(Findings({FIXED: Comparison(quality, [], None)}, gaps=gaps), plan.recipe.gate, plan.backend)
        figures = Figures(quality, None, None, champion_version=champion and champion.number)
        monkeypatch.setattr(register, "describe_version", lambda *_: None)  # no gate has written to the manifest
        monkeypatch.setattr(judging, "publish_report", lambda *_: None)
        monkeypatch.setattr(judging, "benchmark_bundle", lambda *_: figures)
        monkeypatch.setattr(judging, "apply_gate", lambda *_: (decision, bundle))
        outcome = begin_outcome(run, plan, served)
        judging.judge_and_promote(run, outcome, plan, None, None, SimpleNamespace(plan=served), bundle)
        return outcome

    return submit


def test_other_weights_wait_and_are_approved(submit, kiln, mlflow):
    submit("kiosk")
    assert "other weights" in waits_for(submit("kiosk", "fine-tune"))
    assert aliases(mlflow, "kiosk") == {"champion": 1, "challenger": 2}
    assert "kiln approve kiosk --version 2" in events("waiting", "kiosk")[0]
    assert "never the champion" in kiln("rollback", "kiosk", "--to", 2, status=2)["error"]
    assert "1 to 2,000 characters" in kiln("approve", "kiosk", "--reason", " ", status=2)["error"]

    assert kiln("approve", "kiosk", "--reason", "It won our test.", "--by", "release team")["replaced"] == 1
    tags = mlflow.get_model_version("kiosk", "2").tags
    assert (tags["kiln.approved_by"], tags["kiln.approval_reason"]) == ("release team", "It won our test.")
    assert aliases(mlflow, "kiosk") == {"champion": 2} and "It won our test." in events("approved", "kiosk")[0]
    assert "No challenger" in kiln("approve", "kiosk", "--reason", "again", status=2)["error"]


def test_weights_stay_out_after_a_rollback_even_when_their_version_is_gone(submit, kiln, mlflow):
    from kiln.tasks.registry.holds import keep_hold

    submit("rude")
    submit("rude", "fine-tune", gate__new_model="promote")
    assert kiln("rollback", "rude", "--dry-run")["version"] == 1 and aliases(mlflow, "rude") == {"champion": 2}
    assert "keep the old weights" in kiln("rollback", "rude", "--to", 1, "--reason", "Rude replies.")["message"]
    assert kiln("rollback", "rude", "--to", 1)["rolled_back"] is None  # as a job that is retried
    assert mlflow.get_model_version("rude", "2").tags["kiln.rollback_reason"] == "Rude replies."
    assert "Rude replies." in events("rolled_back", "rude")[0]
    assert "kiln approve rude --version 2" in kiln("rollback", "rude", "--to", 2, status=2)["error"]

    keep_hold(mlflow, mlflow.get_model_version("rude", "2"))  # as pruning does
    mlflow.delete_model_version("rude", "2")
    again = submit("rude", "fine-tune", other_scales=True, gate__new_model="promote")
    assert "version 2 had these weights, and was rolled back" in waits_for(again)
    assert aliases(mlflow, "rude") == {"champion": 1, "challenger": 3}


def test_a_retry_does_not_undo_a_rollback(submit, kiln, mlflow):
    from kiln.flows.approve import approve

    submit("retried")
    assert submit("retried", other_scales=True).release.version == 2
    kiln("rollback", "retried")
    assert "was rolled back" in waits_for(submit("retried", other_scales=True))
    assert approve("retried", "The fault lay elsewhere.").version == 3
    assert "kiln.rolled_back" not in mlflow.get_model_version("retried", "2").tags
    assert kiln("rollback", "retried")["version"] == 1


def test_another_tokenizer_waits_unless_the_recipe_promotes_new_models(submit, mlflow):
    submit("tokens")
    assert "another tokenizer" in waits_for(submit("tokens", "tokenizer"))
    assert submit("tokens", "tokenizer", gate__new_model="promote").verdict == "pass"
    assert aliases(mlflow, "tokens") == {"champion": 3}


def test_the_packaged_texts_do_not_overrule_the_users_own(submit, texts):
    submit("private-texts", benchmark__source=str(texts))
    assert "passed on your own data" in waits_for(submit("private-texts", other_scales=True))


def test_a_cpu_does_not_overrule_a_gaudi(submit, kiln):
    submit("carded")
    assert "the champion passed on hpu" in waits_for(submit("carded", other_scales=True, serving__backend="cpu"))
    assert submit("carded", other_scales=True, is_faithful=False).verdict == "fail"
    again = submit("carded", other_scales=True, serving__backend="cpu")
    assert not again.challenger and "as version 2 it did not pass on hpu" in "; ".join(again.reasons)
    refusal = kiln("approve", "carded", "--reason", "Why not.", status=2)["error"]
    assert "did not pass when it was last judged" in refusal


def test_a_rollback_leaves_every_version_of_that_bundle(submit, kiln):
    submit("rejudged")
    for long_tokens in (256, 300):
        submit("rejudged", other_scales=True, benchmark__long_tokens=long_tokens)
    assert (done := kiln("rollback", "rejudged"))["rolled_back"] == 3 and done["version"] == 1
    assert "rolled back itself" in kiln("rollback", "rejudged", "--to", 2, status=2)["error"]

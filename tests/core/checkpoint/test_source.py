import json
import shutil

import pytest

from kiln.core.checkpoint.source import ModelSource, locate_model, model_label
from kiln.core.errors import InputError
from support.hub import COMMITS, OUTAGES, running_hub

COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("model", "label"),
    [
        ("acme/bot", "acme/bot"),
        (f"/cache/hub/models--acme--bot-1.5/snapshots/{COMMIT}", "acme/bot-1.5"),
        (f"models--gpt2/snapshots/{COMMIT}/", "gpt2"),
        (f"/models/bot/snapshots/{COMMIT}", f"/models/bot/snapshots/{COMMIT}"),
    ],
)
def test_a_snapshot_in_a_cache_is_called_by_its_hub_id(model, label):
    assert model_label(model) == ModelSource(model, None).label == label


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin", "shards"])
def hub(request, tmp_path, monkeypatch):
    index = json.dumps({"weight_map": {"w": "part.safetensors"}}).encode()
    shards = {"model.safetensors.index.json": index, "part.safetensors": b"weights"}
    files = {"config.json": b"{}"} | (shards if request.param == "shards" else {request.param: b"weights"})
    with running_hub(files, tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_model_that_was_fetched_needs_no_hub(outage, hub, monkeypatch):
    folders = {revision: locate_model("acme/texts", revision).fetch() for revision in COMMITS}
    OUTAGES[outage](hub, monkeypatch)
    for revision, commit in COMMITS.items():
        source = locate_model("acme/texts", revision)
        assert (source.commit, source.read_config(), source.fetch()) == (commit, {}, folders[revision])


@pytest.mark.parametrize("outage", OUTAGES)
def test_without_the_hub_an_unknown_branch_is_told_the_cached_commits(outage, hub, monkeypatch):
    folder = locate_model("acme/texts").fetch()
    shutil.rmtree(folder.parents[1] / "refs")
    OUTAGES[outage](hub, monkeypatch)
    with pytest.raises(InputError, match=f"cannot be reached.*{COMMITS['main']}"):
        locate_model("acme/texts")
    assert locate_model("acme/texts", COMMITS["main"]).fetch() == folder


def test_a_hub_that_goes_away_after_the_config_is_not_taken_for_missing_weights(hub, monkeypatch):
    source = locate_model("acme/texts")
    source.read_config()
    OUTAGES["offline"](hub, monkeypatch)
    with pytest.raises(InputError, match="cannot be reached"):
        source.fetch()


def test_a_busy_hub_is_asked_again(hub):
    hub.outages += [503, 429]
    assert locate_model("acme/texts").commit == COMMITS["main"]


def test_a_refusal_is_not_answered_from_the_cache(hub):
    locate_model("acme/texts").fetch()
    hub.token = "hf_another"
    with pytest.raises(InputError, match="set HF_TOKEN"):
        locate_model("acme/texts")

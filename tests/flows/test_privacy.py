"""A marker is planted in the user's text, paths and passwords, and all that a run writes is searched for it."""

import json
import logging
import shutil
from uuid import uuid4

import pytest

from kiln.core.errors import InputError, KilnError
from support.records import files_holding

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]


@pytest.fixture
def marker():
    return f"zq{uuid4().hex[:10]}"


@pytest.fixture
def recorded(home):
    """The files that hold a marker, but for the cache: both databases, artifacts, logs and bundles."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    def recorded(marker):
        APILogWorker.drain_all()
        EventsWorker.drain_all()
        return files_holding(marker, *(path for path in home.root.iterdir() if path != home.cache))

    return recorded


def write_chats(path, marker, *more):
    rows = [{"messages": [{"role": "user", "content": f"{marker} asks about order {n}"}]} for n in range(8)]
    path.write_text("".join(json.dumps(row) + "\n" for row in (*rows, *more)))
    return str(path)


def test_own_text_is_recorded_only_if_the_operator_allows(release_on_gaudi, recorded, marker, tmp_path, monkeypatch):
    keys = {"data__source": write_chats(tmp_path / "chats.jsonl", marker), "data__log_example": True}
    outcome = release_on_gaudi(name="private", **keys)
    assert (outcome.verdict, outcome.figures.examples, recorded(marker)) == ("pass", [], [])
    monkeypatch.setenv("KILN_LOG_TEXT", "1")
    assert release_on_gaudi(name="private", **keys).figures.examples
    assert {"example.txt"} < {path.name for path in recorded(marker)}


def test_a_bad_row_is_quoted_on_the_terminal_alone(run_release, recorded, marker, tmp_path):
    source = write_chats(tmp_path / "chats.jsonl", "plain", {"text": {"card": marker}})
    with pytest.raises(InputError, match="line 9") as caught:
        run_release(data__source=source, until="prepare")
    assert marker in caught.value.quote and recorded(marker) == []


def test_a_librarys_error_and_a_password_are_not_recorded(run_release, recorded, marker, texts, monkeypatch):
    from kiln.tasks import dataset

    def trip(*_, **__):
        logging.getLogger("kiln.test").warning("Cannot log in with %s, as run %s.", password, trace)
        try:
            raise ConnectionError(f"http://kiln:{password}@127.0.0.1:5000")
        except ConnectionError as error:
            raise KeyError(f"{marker} with {password}") from error

    password, trace = f"p@{uuid4().hex}", uuid4().hex
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
    monkeypatch.setattr(dataset, "draw_samples", trip)
    with pytest.raises(KilnError, match="did not expect a KeyError") as caught:
        run_release(data__source=str(texts), until="prepare")
    assert marker in caught.value.quote and password not in caught.value.quote
    assert recorded(trace) and recorded(marker) == recorded(password[2:]) == []


def test_a_bundle_names_no_folder_and_its_host_still_finds_them(run_release, tiny_source, home, marker, tmp_path):
    from kiln.tasks.bundle import find_prepared

    model = shutil.copytree(tiny_source(), tmp_path / f"{marker}-model")
    data = write_chats(tmp_path / f"{marker}-data.jsonl", "plain")
    bundle = run_release(model, data__source=data, until="prepare").bundle
    assert files_holding(marker, bundle) == files_holding(str(home.root), bundle) == []
    prepared = find_prepared(str(bundle))
    resolved = prepared.resolve(prepared.recipe_from(None, {}))
    assert (resolved.model, resolved.held_out[0], resolved.name) == (str(model), data, f"{marker}-model-gaudi2")
    shutil.rmtree(home.root / "origins")
    with pytest.raises(InputError, match="Give --model"):
        find_prepared(str(bundle)).recipe_from(None, {})

"""The registry on a real MLflow: opened as a database, and through the server that `kiln up` starts."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock
from uuid import uuid4

import httpx
import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository

from kiln.cli.main import main
from kiln.core.bundle import manifest as manifests
from kiln.core.bundle.manifest import NO_DATA, LaunchSettings, Manifest, SourceRecord, Verification, read_manifest
from kiln.core.disk.files import folder_sha256
from kiln.core.disk.home import open_home
from kiln.core.disk.in_use import held_in_use, is_in_use
from kiln.core.errors import InputError, KilnError, WriteError
from kiln.serving.process.ports import claim_port
from kiln.tasks.registry import lock as locks
from kiln.tasks.registry import search as registry_search
from kiln.tasks.registry.copies import copy_to_registry, discard_copy, is_on_the_disk_of
from kiln.tasks.registry.holds import find_holds
from kiln.tasks.registry.lock import registry_lock
from kiln.tasks.registry.pruning import prune
from kiln.tasks.registry.search import all_copies, all_versions
from kiln.tasks.registry.stored_bundle import fetch_version, fetch_whole, is_stored_whole, stored_manifest
from kiln.tasks.runtime import artifact_store
from kiln.tasks.runtime.artifact_store import ArtifactStore, local_folder
from kiln.tasks.runtime.tracking import Tracker, mlflow_client
from kiln.tasks.servers.mlflow_server import as_seen_from, database_uri, start_mlflow

pytestmark = pytest.mark.slow

WEIGHTS, PASSWORD = "model.safetensors", "twelve letters"
LOGIN = "admin:twelve%20letters@"


@contextmanager
def using(root, **variables):
    """A host with this home and these settings."""
    with mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("MLFLOW_TRACKING")]:
            del os.environ[name]
        os.environ.update(variables, KILN_HOME=str(root))
        mlflow_client.cache_clear()
        try:
            yield open_home()
        finally:
            mlflow_client.cache_clear()


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory, unsynced_sqlite):
    with using(tmp_path_factory.mktemp("empty")) as home:
        mlflow_client(home)
    return home.mlflow


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    """Its home, and its address."""
    root, port = tmp_path_factory.mktemp("server"), claim_port()
    shutil.copytree(empty_database, root / "mlflow")
    with using(root, MLFLOW_AUTH_ADMIN_PASSWORD=PASSWORD, MLFLOW_FLASK_SERVER_SECRET_KEY="key") as home:
        started = start_mlflow(home, port)
    with started:
        started.wait_until_ready(300)
        yield home, f"http://{LOGIN}127.0.0.1:{port}"


@pytest.fixture
def local(tmp_path, empty_database):
    shutil.copytree(empty_database, tmp_path / "home" / "mlflow")
    with using(tmp_path / "home") as home:
        yield home


@pytest.fixture
def remote(tmp_path, server, monkeypatch):
    monkeypatch.setattr(artifact_store, "PAUSE_S", 0)
    with using(tmp_path / "home", MLFLOW_TRACKING_URI=server[1], MLFLOW_EXPERIMENT_NAME=uuid4().hex) as home:
        yield home


@pytest.fixture(params=["local", "remote"])
def home(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def name():
    return f"bot-{uuid4().hex[:8]}"


def bundle(home, build="one", engine=None, size=1000):
    folder = home.root.parent / uuid4().hex
    (folder / "inc").mkdir(parents=True)
    (folder / WEIGHTS).write_bytes(build.encode() * size)
    (folder / "inc" / "ranges.json").write_text("{}")
    Manifest(
        kiln_version="0",
        build_key=build,
        source=SourceRecord(model=None, revision=None, files={}),
        recipe={},
        data=NO_DATA,
        target="gaudi2",
        scale_method="maxabs_hw",
        launch=LaunchSettings(kv_cache="bf16", tp=1, expert_parallel=False),
        verification=engine and Verification(backend="cpu", engine=engine, verdict="pass"),
        files=folder_sha256(folder),
    ).write(folder)
    return folder


def release(home, name, build="one", engine=None, alias=None):
    tracker, tags = Tracker(home, "maker", {}), {"kiln.build_key": build}
    client, folder = tracker.client, bundle(home, build, engine)
    tracker.artifact(folder / "manifest.json")
    copy = copy_to_registry(tracker, name, folder, tags)
    with suppress(MlflowException):
        client.create_registered_model(name)
    version = client.create_model_version(name, f"models:/{copy}", tracker.run_id, tags, model_id=copy)
    if alias:
        client.set_registered_model_alias(name, alias, version.version)
    return version


def on_disk(home, version, server=None):
    location = mlflow_client(home).get_model_version_download_uri(version.name, version.version)
    return local_folder(as_seen_from(database_uri(server[0] if server else home), location))


def flip(path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")


DAMAGE = {
    "emptied": shutil.rmtree,
    "cut short": lambda folder: (folder / WEIGHTS).write_bytes(b"one"),
    "one file gone": lambda folder: (folder / "inc" / "ranges.json").unlink(),
    "manifest": lambda folder: flip(folder / "manifest.json"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_remote_copy_is_found_behind_a_good_download_and_is_not_used_again(remote, server, name, damage):
    version = release(remote, name)
    download = fetch_whole(remote, version)
    assert is_stored_whole(remote, version) and (download / WEIGHTS).read_bytes() == b"one" * 1000
    DAMAGE[damage](on_disk(remote, version, server))
    assert not is_stored_whole(remote, version) and fetch_whole(remote, version) == download
    assert stored_manifest(remote, version) == read_manifest(download)

    shutil.rmtree(download)
    assert fetch_whole(remote, version) is None
    with pytest.raises(KilnError, match=f"Version 1 of {name} is damaged in the registry"):
        fetch_version(remote, version)
    assert is_stored_whole(remote, release(remote, name)) and not download.exists()


def test_a_changed_byte_is_found_by_one_hashing_and_remembered(home, server, name):
    version = release(home, name)
    with mock.patch.object(manifests, "files_sha256", wraps=manifests.files_sha256) as hashing:
        fetch_whole(home, version)
    assert hashing.call_count == 1
    shutil.rmtree(home.cache)
    flip(on_disk(home, version, server) / WEIGHTS)
    assert fetch_whole(home, version) is None and not is_stored_whole(home, version)
    assert (fetch_whole(home, release(home, name)) / WEIGHTS).read_bytes() == b"one" * 1000


def test_a_remote_copy_without_recorded_sizes_is_checked_too(remote, server, name):
    tracker = Tracker(remote, "maker", {})
    client, copy = tracker.client, tracker.client.create_logged_model(tracker.experiment_id, name).model_id
    client.log_model_artifacts(copy, str(bundle(remote)))
    client.create_registered_model(name)
    version = client.create_model_version(name, f"models:/{copy}", tracker.run_id, model_id=copy)
    assert is_stored_whole(remote, version)
    DAMAGE["cut short"](on_disk(remote, version, server))
    assert not is_stored_whole(remote, version)


def test_weights_are_stored_once_and_each_version_keeps_its_own_verdict(home, server, name, tmp_path):
    versions = [release(home, name, engine=engine) for engine in (None, "first", "second")]
    assert len({(on_disk(home, version, server) / WEIGHTS).stat().st_ino for version in versions}) == 1
    for found in (
        [stored_manifest(home, v) for v in versions],
        [read_manifest(fetch_whole(home, v)) for v in versions],
    ):
        assert [one.verification and one.verification.engine for one in found] == [None, "first", "second"]
    plain = mlflow.artifacts.download_artifacts(f"models:/{name}/2", dst_path=str(tmp_path / "plain"))
    assert read_manifest(Path(plain)).verification.engine == "first"
    assert not manifests.damaged_files(Path(plain), read_manifest(Path(plain)))

    loser = Tracker(home, "overtaken", {})
    discard_copy(loser.client, copy_to_registry(loser, name, bundle(home), {"kiln.build_key": "one"}))
    loser.client.set_registered_model_alias(name, "challenger", "3")
    assert prune(home, 0, [name], dry_run=False).versions == [f"{name}/1", f"{name}/2"]
    assert is_stored_whole(home, versions[2])


def test_a_file_is_sent_again_alone_under_limits_that_fit_it(remote, name, monkeypatch):
    sent, send = [], HttpArtifactRepository.log_artifact

    def once_unlucky(self, file, folder=None):
        sent.append((Path(file).name, int(os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"])))
        if sent.count(sent[-1]) == 1 and file.endswith(WEIGHTS):
            raise ConnectionResetError
        send(self, file, folder)

    tracker = Tracker(remote, "maker", {})
    monkeypatch.setattr(HttpArtifactRepository, "log_artifact", once_unlucky)
    monkeypatch.setattr(artifact_store, "SLOWEST_BYTES_PER_S", 10)
    copy_to_registry(tracker, name, bundle(remote), {})
    assert sent.count((WEIGHTS, 420)) == 2 and sent.count(("ranges.json", 120)) == 1
    assert "MLFLOW_HTTP_REQUEST_TIMEOUT" not in os.environ
    with artifact_store.transfer_limits(400 * 10**9):
        assert 9000 < 400 * 10**9 / int(os.environ["MLFLOW_MULTIPART_UPLOAD_CHUNK_SIZE"]) <= 10_000


@pytest.mark.parametrize("fault", [KeyboardInterrupt, KilnError])
def test_an_interrupted_or_short_copy_leaves_nothing(home, server, name, monkeypatch, fault):
    upload, tracker = ArtifactStore.upload, Tracker(home, "maker", {})

    def faulty(self, file, stored_as):
        if stored_as != WEIGHTS:
            upload(self, file, stored_as)
        elif fault is KeyboardInterrupt:
            raise fault

    def files():
        return {path for root in (home, server[0]) for path in root.mlflow.rglob("ranges.json")}

    monkeypatch.setattr(ArtifactStore, "upload", faulty)
    before = files()
    with pytest.raises(fault):
        copy_to_registry(tracker, name, bundle(home), {})
    assert all_copies(tracker.client, tracker.experiment_id) == [] and files() == before


def test_a_disk_that_takes_no_more_is_named(local, name):
    tracker, folder = Tracker(local, "maker", {}), bundle(local, size=2_000_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))
    try:
        with pytest.raises(WriteError, match=f"at {local.mlflow}/artifacts.* Make room") as caught:
            copy_to_registry(tracker, name, folder, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(folder) not in str(caught.value) and not list(local.mlflow.rglob("ranges.json"))


def test_the_copy_counts_against_the_disk_that_holds_it(home):
    expected = 0 if "MLFLOW_TRACKING_URI" in os.environ else 7
    assert 7 * is_on_the_disk_of(home) == expected
    Tracker(home, "first", {})
    assert 7 * is_on_the_disk_of(home) == expected


KILLED_WHILE_COPYING = """
import os, pathlib, signal, sys
from kiln.tasks.runtime import abandoned
from kiln.tasks.runtime import artifact_store
from kiln.core.disk import home
from kiln.tasks.registry import copies as registry_copy
from kiln.tasks.runtime import tracking
upload = artifact_store.ArtifactStore.upload
artifact_store.ArtifactStore.upload = lambda *given: (upload(*given), os.kill(os.getpid(), signal.SIGKILL))
tracker = tracking.Tracker(home.open_home(), "killed", {})
with abandoned.marked_as_running(tracker.home, tracker.run_id):
    registry_copy.copy_to_registry(tracker, "bot", pathlib.Path(sys.argv[1]), {})
"""


def test_what_a_killed_copy_leaves_goes_and_a_copy_under_way_stays(local, name):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_COPYING, bundle(local)])
    other = Tracker(local, "on another host", {})
    client, (left,) = other.client, all_copies(other.client, other.experiment_id)
    assert killed.returncode == -signal.SIGKILL and any(local_folder(left.artifact_location).iterdir())
    busy = client.create_logged_model(other.experiment_id, name, other.run_id, {"kiln.build_key": "two"})
    foreign = client.create_logged_model(other.experiment_id, "not-kilns")

    assert prune(local, 30, [], dry_run=True).copies == prune(local, 30, [], dry_run=False).copies == [left.model_id]
    assert not local_folder(left.artifact_location).exists()
    release(local, name)
    assert busy.model_id in {copy.model_id for copy in all_copies(client, other.experiment_id)}
    other.finish("FAILED")
    release(local, name, "three")
    assert [one.model_id for one in all_copies(client, other.experiment_id, "status != 'READY'")] == [foreign.model_id]


def test_pruning_reads_every_page_and_spares_files_that_another_model_has(local, monkeypatch):
    client, odd = mlflow_client(local), 'zz "it\'s" prod'
    versions = [release(local, "bot", build, alias="champion") for build in "abc"]
    folders = [on_disk(local, version) for version in versions]
    for number in range(5):
        client.create_registered_model(f"other-{number}")
        client.create_model_version(f"other-{number}", "s3://elsewhere/model")
    client.copy_model_version("models:/bot/1", odd)
    client.set_registered_model_alias(odd, "champion", "1")
    monkeypatch.setattr(registry_search, "MODELS_PAGE", 2)
    monkeypatch.setattr(registry_search, "VERSIONS_PAGE", 2)
    assert [len(all_versions(client, name)) for name in ("bot", odd, "b_t")] == [3, 1, 0]

    with mock.patch.object(client, "get_registered_model", wraps=client.get_registered_model) as asked:
        pruned = prune(local, 0, ["bot", odd], dry_run=False)
    assert (pruned.versions, pruned.kept) == (["bot/1", "bot/2"], ["bot/3", f"{odd}/1"])
    assert [folder.exists() for folder in folders] == [True, False, True]
    assert not any(call.args[0].startswith("other") for call in asked.call_args_list)


def test_pruning_keeps_what_is_being_served(home, name, capsys):
    served, _ = (fetch_version(home, release(home, name, build)) for build in "ab")
    made, cached, origin = home.bundles / "made", home.cache / "inc" / "key" / "inner", home.root / "origins" / "one"
    for folder in (made, cached, origin):
        folder.mkdir(parents=True)
    with held_in_use(served), held_in_use(made), held_in_use(made), held_in_use(cached):
        assert main(["prune", name, "--days", "0"]) == 0
    assert f"in use, as by `kiln serve`: {name}/1, {made}, {cached.parent}" in capsys.readouterr().out
    assert [int(version.version) for version in all_versions(mlflow_client(home), name)] == [1]
    assert (served / WEIGHTS).exists() and made.exists() and cached.exists() and not is_in_use(made)
    assert prune(home, 0, [name], dry_run=False).in_use == []
    assert [folder.exists() for folder in (served, made, cached, origin)] == [False, False, False, True]


def test_a_bundle_that_was_rolled_back_stays_out_when_its_version_is_pruned(local):
    client, versions = mlflow_client(local), [release(local, "bot", build, alias="champion") for build in "ab"]
    fingerprint = stored_manifest(local, versions[0]).model_fingerprint
    client.set_model_version_tag("bot", "1", "kiln.rolled_back", "true")
    assert prune(local, 0, ["bot"], dry_run=False).versions == ["bot/1"]
    assert [hold.fingerprint for hold in find_holds(client, "bot")] == [fingerprint]


def test_a_slow_holder_keeps_the_lock_and_a_waiter_gives_up(local, monkeypatch):
    client = mlflow_client(local)
    monkeypatch.setattr(locks, "STALE_S", 1)
    monkeypatch.setattr(locks, "DEADLINE_S", 2)
    with registry_lock(client, "bot") as lock:
        with pytest.raises(KilnError, match="still does"), registry_lock(client, "bot"):
            pass
        lock.confirm()
    assert not client.search_registered_models()


def test_one_who_lost_the_lock_stops_and_leaves_it_to_the_next(local):
    client, taken, leave = mlflow_client(local), threading.Event(), threading.Event()

    def take_over():
        client.delete_registered_model("bot.lock")
        with registry_lock(client, "bot") as second:
            taken.set()
            leave.wait(60)
            second.confirm()

    with ThreadPoolExecutor(1) as pool:
        with registry_lock(client, "bot") as first:
            successor = pool.submit(take_over)
            taken.wait(60)
            with pytest.raises(KilnError, match="taken over"):
                first.confirm()
        leave.set()
        successor.result()


def test_a_dead_lock_of_another_login_ends_in_an_error(remote, server, name, monkeypatch):
    client = mlflow_client(remote)
    client.create_registered_model(f"{name}.lock")
    user = {"username": name, "password": PASSWORD}
    httpx.post(f"{server[1]}/api/2.0/mlflow/users/create", json=user, trust_env=False, timeout=60).raise_for_status()
    monkeypatch.setattr(locks, "STALE_S", 0.2)
    os.environ["MLFLOW_TRACKING_USERNAME"] = name
    with pytest.raises(KilnError, match=f"delete the registered model {name}.lock"), registry_lock(client, name):
        pass


def test_hosts_share_a_champion_through_the_server_and_never_through_a_path(server, name, tmp_path):
    with using(tmp_path / "b", MLFLOW_TRACKING_URI=server[1], MLFLOW_EXPERIMENT_NAME=name) as other:
        sent = release(other, name)
    with using(server[0].root) as own:
        assert (fetch_whole(own, sent) / WEIGHTS).read_bytes() == b"one" * 1000
        kept = release(own, name, "two")
    with using(server[0].root, MLFLOW_EXPERIMENT_NAME=name) as own:
        returned = release(own, name, "three")
    with using(tmp_path / "b", MLFLOW_TRACKING_URI=server[1]) as other:
        assert (fetch_whole(other, returned) / WEIGHTS).read_bytes() == b"three" * 1000
        assert fetch_whole(other, kept) and Tracker(other, "on the same disk", {})
        next((server[0].mlflow / "artifacts").glob(".kiln-*")).unlink()  # as another host's folder of that name
        with pytest.raises(InputError, match=r"on another host.* MLFLOW_EXPERIMENT_NAME"):
            Tracker(other, "elsewhere", {})
        with pytest.raises(InputError, match=f"Version 2 of {name} lies in .* on another host"):
            fetch_whole(other, kept)


def test_a_login_in_the_address_is_in_none_of_mlflows_errors(remote):
    client = mlflow_client(remote)
    os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
    lost = mock.patch("urllib3.connection.HTTPConnection.request", side_effect=ConnectionResetError)
    with lost, pytest.raises(MlflowException, match=r"127\.0\.0\.1") as caught:
        client.search_registered_models()
    assert "twelve" not in "".join(traceback.format_exception(caught.value))


def test_no_login_in_a_recipe_is_recorded(local, caplog):
    url = "https://me:hunter2@host/rows.jsonl?token=hunter2"
    tracker = Tracker(local, url, {"first": url})
    tracker.params({"source": url, "flags": ["--at", url, "a@b"], "long": f"{url} {'x' * 7000}"})
    tracker.tags({"later": {"at": url}})
    tracker.dataset("calibration", url, "digest", {})
    assert tracker.client.get_run(tracker.run_id).data.params["flags"] == '["--at", "https://host/rows.jsonl", "a@b"]'
    assert "hunter2" not in caplog.text
    assert not [path for path in local.root.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_dead_database_is_refused_at_once(tmp_path):
    began = time.monotonic()
    dead = using(tmp_path, MLFLOW_TRACKING_URI=f"postgresql://me:hunter2@127.0.0.1:{claim_port()}/mlflow")
    with dead as home, pytest.raises(InputError, match="Connection refused") as caught:
        mlflow_client(home)
    assert "hunter2" not in str(caught.value) and time.monotonic() - began < 20

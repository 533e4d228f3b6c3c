"""The flow with several workers, on real Ray nodes on loopback."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil
import pytest

from kiln.core.disk.files import folder_sha256
from kiln.core.errors import InputError
from kiln.core.parts import Part
from kiln.serving.process.ports import LOOPBACK, claim_port
from kiln.tasks.cluster.address import check_ray
from kiln.tasks.cluster.worker import code_fingerprint
from support.processes import survivors
from support.threads import one_thread
from support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def two_nodes(home, tmp_path, monkeypatch):
    """Each node's KILN_HOME, and the process that its workers descend from."""
    from kiln.tasks.cluster.connection import loopback_only

    with loopback_only(), tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        from ray.cluster_utils import Cluster

        monkeypatch.setenv("RAY_TMPDIR", short)
        cluster, nodes = Cluster(), {}
        try:
            for name, options in (("head", {"include_dashboard": False, "no_monitor": True}), ("other", {})):
                with mock.patch.dict(os.environ, KILN_HOME=str(tmp_path / name)):
                    node = cluster.add_node(num_cpus=1, include_log_monitor=False, **options)
                nodes[tmp_path / name] = psutil.Process(node.all_processes["raylet"][0].process.pid)
            assert cluster.address.startswith(f"{LOOPBACK}:")
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            yield nodes
        finally:
            cluster.shutdown()


def kill_a_worker_in_mid_part(nodes, over):
    """Once it has finished a layer. True if its part was indeed left unfinished."""
    while not over.wait(0.05):
        for home, raylet in nodes.items():
            for scratch in home.glob("cache/journal/[!.]*"):
                (worker,) = (child for child in raylet.children() if child.cmdline()[:1] == ["ray::part"])
                state = scratch / "journal" / "statistics"
                while not ((state.exists() and state.stat().st_size) or over.wait(0.002)):
                    pass
                worker.kill()
                return not survivors([worker]) and state.exists()
    return False


def part_states(mlflow, outcome, count):
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    flow_run = FlowRunFilter(id={"any_": [mlflow.get_run(outcome.mlflow_run_id).data.tags["prefect.flow_run_id"]]})
    deadline = time.monotonic() + 20  # the server records task runs in batches
    with get_client(sync_client=True) as client:
        while True:
            runs = client.read_task_runs(flow_run_filter=flow_run)
            states = {run.name: run.state_name for run in runs if run.name not in outcome.stages}
            if list(states.values()) == ["Completed"] * count or time.monotonic() > deadline:
                return states
            time.sleep(0.2)


@pytest.mark.extended
def test_two_nodes_give_one_processs_bytes_though_a_worker_is_killed(
    home, mlflow, run_release, two_nodes, texts, tmp_path
):
    depth, output = 12, tmp_path / "bundle"  # deep enough for a part to be caught at work
    source = save_tiny_model(tmp_path / "deep", num_hidden_layers=depth)
    keys = {"data__source": str(texts), "data__samples": 8, "measure__batch_size": 1, "until": "prepare"}
    known = set(home.cache.glob("*/*"))

    def made():
        """Hashes the measurements, the scales and the bundle, and removes them."""
        entries = [entry for kind in ("measure", "scales") for entry in set(home.cache.glob(f"{kind}/*")) - known]
        hashes = {folder: folder_sha256(folder) for folder in [*filter(Path.is_dir, entries), output]}
        for folder in hashes:
            shutil.rmtree(folder)
        return hashes

    with one_thread():  # as each node has
        run_release(source, output=str(output), **keys)
    alone, over = made(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill_a_worker_in_mid_part, two_nodes, over)
        try:
            outcome = run_release(source, output=str(output), workers=2, **keys)
        finally:
            over.set()

    assert killed.result()
    assert not sys.modules["ray"].is_initialized()
    assert len(alone) == 3 and made() == alone
    assert all(any(node.glob("cache/digests/*")) for node in two_nodes), "a node did no part"
    names = ["samples-1-4", "samples-5-8", *(f"model.layers.{index}.self_attn.qkv_proj" for index in range(depth))]
    assert part_states(mlflow, outcome, len(names)) == dict.fromkeys(names, "Completed")


@pytest.mark.extended
def test_without_an_address_ray_runs_on_loopback_and_leaves_nothing(home, monkeypatch):
    from kiln.tasks.cluster.connection import ray_runner

    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("KILN_THREADS", "1")  # one worker process to start
    earlier, handler = set(psutil.Process().children(recursive=True)), signal.getsignal(signal.SIGTERM)
    hosts, programs = set(), set()
    with ray_runner():
        import ray

        assert ray.get(ray.remote(lambda: os.environ["RAY_AUTH_MODE"]).remote()) == "token"
        assert signal.getsignal(signal.SIGTERM) == handler, "a cancellation would no longer reach Prefect"
        processes = set(psutil.Process().children(recursive=True)) - earlier
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                hosts |= {link.laddr.ip for link in process.net_connections() if link.status == "LISTEN"}
                programs |= {Path(word).name for word in process.cmdline()}
    assert hosts and hosts <= {LOOPBACK, f"::ffff:{LOOPBACK}"}
    assert "raylet" in programs and "dashboard.py" not in programs  # which would call out
    assert not survivors(processes)
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_a_node_refuses_another_model_or_another_kiln(home, own_source):
    from kiln.tasks.cluster.worker import Assignment

    source, part = own_source(), Part("any", lambda scratch: pytest.fail("the part was begun"))
    assignment = Assignment("key", code_fingerprint(), source, folder_sha256(source), "cpu", 1)
    with pytest.raises(InputError, match="has another Kiln"):
        replace(assignment, code="older").carry_out(part)
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(InputError, match=r"has another \S+model.safetensors"):
        assignment.carry_out(part)
    weights.unlink()
    with pytest.raises(InputError, match=r"cannot read \S+model.safetensors.*Mount or copy"):
        assignment.carry_out(part)


def test_a_part_claims_its_share_of_cores_and_a_card(home):
    from kiln.tasks.cluster.parts import claim

    nodes = [{"CPU": 0}, {"CPU": 64}, {"CPU": 32, "HPU": 8}]
    assert [claim(nodes, workers, "cpu")["num_cpus"] for workers in (2, 4, 200)] == [32, 21, 1]
    assert claim(nodes, 8, "hpu").items() >= {"num_cpus": 4, "resources": {"HPU": 1}}.items()
    with pytest.raises(InputError, match=r"offers CPUs and a GPU.*measure\.device"):
        claim(nodes, 2, "cuda")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("{dead}", "nothing answers"),
        ("ray://{dead}", "HOST:PORT"),
        (LOOPBACK, "HOST:PORT"),
        ("me:pw@{dead}", "HOST:PORT"),
    ],
)
def test_a_bad_address_is_refused_at_once(monkeypatch, address, message):
    monkeypatch.setenv("RAY_ADDRESS", address.format(dead=f"{LOOPBACK}:{claim_port()}"))
    check_ray(1)
    with pytest.raises(InputError, match=message):
        check_ray(2)


def test_a_missing_extra_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "prefect_ray", None)
    with pytest.raises(InputError, match=r'pip install ".\[ray\]"'):
        check_ray(2)

"""Compiled graphs on a node's own disk, which a shared KILN_HOME passes from one node to the next."""

import shutil
import sys
from dataclasses import replace

import pytest

from kiln.core.errors import InputError, KilnError
from kiln.serving.boot import boot_vllm
from kiln.serving.gaudi.compile_cache import with_compile_cache, with_local_graphs
from kiln.serving.process.ports import claim_port
from kiln.serving.process.server import Launch
from support.gaudi import gaudi_host

# Logs the graphs that it finds and whether it is to clear them, and then compiles one.
SERVER = """
import os, pathlib, sys
from made_up_server import Behaviour, make_server
folder, clears, _ = os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")
folder = pathlib.Path(folder)
print(folder.parent.name, clears, *sorted(path.name for path in folder.iterdir()), flush=True)
(folder / f"graph-of-{folder.parent.name}").touch()
make_server(Behaviour(), int(sys.argv[-1])).serve_forever()
"""


@pytest.fixture
def boot(tmp_path, monkeypatch):
    def boot(node):
        monkeypatch.setenv("KILN_LOCAL_GRAPHS", str(tmp_path / node))
        port = claim_port()
        launch = Launch([sys.executable, "-c", SERVER, "model", "--host", "any", "--port", str(port)], {}, port)
        with boot_vllm("vLLM", launch, "hpu", tmp_path / "cache", "weights", tmp_path / "log") as server:
            server.wait_until_ready(60)
        return (tmp_path / "log").read_text().splitlines()[0]

    with gaudi_host(tmp_path):
        yield boot


def test_one_nodes_warm_up_spares_the_next(boot):
    assert [boot(node) for node in "abc"] == ["a True", "b False graph-of-a", "c False graph-of-a"]


def test_a_copy_that_fails_costs_only_the_warm_up(boot, monkeypatch, caplog):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    assert [boot(node) for node in "aab"] == ["a True", "a False graph-of-a", "b True"]
    assert "could not be copied" in caplog.text


def test_a_refused_boot_shares_nothing(tmp_path, monkeypatch):
    def refuse():
        raise KilnError("Other cards.")

    monkeypatch.setenv("KILN_LOCAL_GRAPHS", str(tmp_path / "local"))
    launch = with_compile_cache(Launch(["model", "--host", "any"], {}, 1), tmp_path / "shared", "weights")
    with pytest.raises(KilnError, match="Other cards"):
        with_local_graphs(replace(launch, check_boot=refuse)).check_boot()
    assert not list(tmp_path.rglob("*.warm"))


@pytest.mark.parametrize("node", ["a,b", "file/below"])
def test_a_folder_that_cannot_be_used_is_refused(boot, tmp_path, node):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="KILN_LOCAL_GRAPHS"):
        boot(node)

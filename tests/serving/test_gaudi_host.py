"""What is checked and taken on a host with cards: versions, free modules, locks, and the compile cache."""

import json
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from kiln.cli.main import main
from kiln.core.errors import InputError, KilnError
from kiln.core.host import card_locks
from kiln.core.host.card_locks import card_use, hold_device, lease_cards, try_lease
from kiln.serving.backends import find_engine
from kiln.serving.boot import boot_vllm, resolve_launch
from kiln.serving.deployment import Deployment
from kiln.serving.gaudi import add_on
from kiln.serving.gaudi.compatibility import Stack, check_stack
from kiln.serving.launch import build_launch
from kiln.serving.process.ports import claim_port
from support.gaudi import gaudi_host

KNOWN = {"vllm": "0.26.0+empty", "torch": "2.11.0a0+git1", "habana-torch-plugin": "1.24.1.482"}
CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"


@pytest.mark.parametrize(
    ("stack", "fatal"),
    [
        (Stack("0.26.0", "0.26.0", "1.24.1.482", "2.11.0a0", "1.24.1-abc"), []),
        (Stack("0.24.0", "0.24.0", "1.24.1", "2.11.0"), []),
        (Stack("0.26.0", "0.24.0", "1.24.1", "2.11.0"), [True]),
        (Stack("0.24.0", "0.24.0", "1.24.0", "2.10.0"), [True, True]),
        (Stack("0.21.0", "0.21.0", "1.24.0", "2.10.0"), [True]),
        (Stack("0.10.1", "0.10.1", "1.21.0", "2.6.0"), [True]),
        (Stack("0.30.0", "0.30.0", "1.24.2", "2.13.0"), []),
        (Stack("0.33.0", "0.33.0", "1.24.3", "2.14.1"), []),
        (Stack("0.33.0", "0.26.0", "1.24.1", "2.11.0"), [False, False, False]),
        (Stack("0.40.0", "0.40.0", "1.26.0", "2.15.0"), [False]),
        (Stack("0.26.0", "0.26.0", "1.25.0", "2.12.0"), [False, False]),
        (Stack("0.26.0", "0.26.0", "1.24.1", "2.11.0", "1.22.0"), [False]),
    ],
)
def test_known_mismatches_stop_and_newer_sets_warn(stack, fatal):
    assert [finding.fatal for finding in check_stack(stack)] == fatal


@pytest.mark.parametrize(
    ("versions", "busy", "problem", "warning"),
    [
        (KNOWN, [], None, None),
        (KNOWN | {"torch": "2.10.0"}, [], "goes with torch 2.11", None),
        (KNOWN | {"vllm-gaudi": "0.31.0"}, [], None, "does not know vllm-gaudi 0.31.0"),
        (KNOWN, [1], None, "holds module(s) 1"),
        (KNOWN, [0, 1], "holds module(s) 0, 1", None),
    ],
)
def test_doctor_reports_them(tmp_path, capsys, versions, busy, problem, warning):
    with gaudi_host(tmp_path, "GAUDI3", 2, versions, busy):
        assert main(["doctor", "--json"]) == bool(problem)
    report = json.loads(capsys.readouterr().out)
    assert report["cards"] == {"generation": "gaudi3", "count": 2} and report["modules"]["busy"] == busy
    for found, expected in ((report["problems"], problem), (report["warnings"], warning)):
        assert [expected in text for text in found] == ([True] if expected else [])


def test_vllm_may_live_in_another_environment(tmp_path, monkeypatch):
    (python := tmp_path / "env" / "bin" / "python").parent.mkdir(parents=True)
    with gaudi_host(tmp_path, versions=KNOWN, busy=[]):
        python.write_text(f'#!/bin/sh\nPYTHONPATH={os.environ["PYTHONPATH"]} exec {sys.executable} "$@"\n')
        python.chmod(0o755)
    with gaudi_host(tmp_path, versions={"vllm-gaudi": "0.1.0"}, busy=[]):
        monkeypatch.setenv("KILN_VLLM_PYTHON", str(tmp_path / "env"))
        assert "vllm-gaudi 0.26.0, torch 2.11" in find_engine("hpu", "gaudi2", 1).software
        assert build_launch(Deployment(tmp_path, "m", "gaudi2", True), "hpu", 1).command[0] == str(python)
        monkeypatch.setenv("KILN_VLLM_PYTHON", str(tmp_path / "nothing"))
        with pytest.raises(InputError, match="which is no program"):
            find_engine("hpu", "gaudi2", 1)


def test_runs_take_different_cards_and_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(card_locks, "POLL_S", 0.02)
    monkeypatch.setattr(card_locks, "RELEASE_WAIT_S", 0.1)
    with gaudi_host(tmp_path, busy=[1]), lease_cards(4) as first, lease_cards(2) as second:
        assert (first.modules, second.modules, try_lease(2)) == ((4, 5, 6, 7), (2, 3), None)
        with pytest.raises(InputError, match=r"holds module\(s\) 1"):
            lease_cards(8)
        threading.Timer(0.3, first.release).start()
        with lease_cards(4) as third, hold_device("hpu"):
            assert (third.modules, os.environ["HABANA_VISIBLE_MODULES"]) == ((4, 5, 6, 7), "0")
            assert (os.environ["HLS_MODULE_ID"], os.environ["PT_HPU_LAZY_MODE"]) == ("0", "0")
        monkeypatch.setenv("HABANA_VISIBLE_MODULES", "3, 6")
        assert (card_use().free, card_use().locked) == ([6], [3])


def test_no_run_waits_for_the_cards_of_kiln_serve(tmp_path):
    with gaudi_host(tmp_path, count=2, busy=[]):
        with lease_cards(1, lasting=True), lease_cards(1):
            assert (card_use().busy, card_use().locked) == ([0], [1])
        assert card_use().free == [0, 1]


def test_cards_stay_locked_until_the_server_of_a_killed_kiln_has_ended(tmp_path):
    stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); print('up', flush=True); time.sleep(300)"
    script = (
        "import sys, time, pathlib; from kiln.serving.boot import *\n"
        "launch = Launch([sys.executable, '-c', sys.argv[1], '--host', 'x', '-tp', '2'], {}, 1, grace_s=1.5)\n"
        "server = boot_vllm('', launch, 'hpu', pathlib.Path(sys.argv[2]), '', None)\n"
        "time.sleep(300)"
    )
    with gaudi_host(tmp_path, count=2, busy=[]):
        with subprocess.Popen(
            [sys.executable, "-P", "-c", script, stubborn, tmp_path], stderr=subprocess.PIPE
        ) as owner:
            line = owner.stderr.readline()
            owner.kill()
        killed_at = time.monotonic()
        assert line == b"up\n"
        with lease_cards(2):
            assert time.monotonic() - killed_at > 1


def test_the_compile_cache_is_kept_but_never_stale(tiny_source, tmp_path, monkeypatch):
    def launch(port=1, **changes):
        return build_launch(Deployment(tiny_source(), f"name-{port}", "gaudi2", False, **changes), "hpu", port)

    def setting(weights="w", **changes):
        return resolve_launch(launch(**changes), "hpu", tmp_path, weights).env[CACHE].split(",")

    with gaudi_host(tmp_path, versions=KNOWN, busy=[]):
        folder, clears, _ = setting()
        with boot_vllm("vLLM", launch(claim_port()), "hpu", tmp_path, "w", tmp_path / "log") as server:
            server.wait_until_ready(60)
        assert json.loads((tmp_path / "log").read_text().splitlines()[0])["host"][CACHE].startswith(folder)
        assert (clears, setting(port=2)[:2]) == ("True", [folder, "False"])
        others = [setting("other weights"), setting(tp=2), setting(kv_cache="fp8"), setting(extra_flags=["--x"])]
        monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
        others.append(setting())
        monkeypatch.delenv("PT_HPU_LAZY_MODE")
    for card, versions in (("GAUDI3", KNOWN), ("GAUDI2", KNOWN | {"habana-torch-plugin": "1.24.1.483"})):
        with gaudi_host(tmp_path, card, versions=versions, busy=[]):
            others.append(setting())
    assert len({folder, *(other[0] for other in others)}) == 1 + len(others)


@pytest.mark.parametrize(("tp", "named"), [(1, "2"), (2, None)])
def test_a_server_is_bound_to_its_cards_and_refused_on_others(tiny_source, tmp_path, monkeypatch, tp, named):
    def boot():
        launch = build_launch(Deployment(tiny_source(), "m", "gaudi2", False, tp=tp), "hpu", claim_port())
        with boot_vllm("vLLM", launch, "hpu", tmp_path, "w", tmp_path / "log") as server:
            server.wait_until_ready(60)
            return server.launch.env

    with gaudi_host(tmp_path, versions=KNOWN, busy=[0, 1]):
        assert boot()["HLS_MODULE_ID"] == named
        monkeypatch.setenv("STAND_IN_TAKES", "7")
        with pytest.raises(KilnError, match=r"left 2(, 3)? idle, so it runs on cards that Kiln did not lock"):
            boot()


def test_each_worker_names_its_own_card(monkeypatch):
    monkeypatch.setenv("KILN_MODULES", "4,5,6,7")
    monkeypatch.setenv("HLS_MODULE_ID", "")
    named = []
    for copy, rank in ((0, 0), (0, 1), (1, 0), (1, 1)):
        add_on.take_module(rank, SimpleNamespace(data_parallel_index=copy, world_size=2))
        named.append(os.environ["HLS_MODULE_ID"])
    assert named == ["4", "5", "6", "7"]

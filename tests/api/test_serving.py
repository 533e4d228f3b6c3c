"""`serve` and `bench` as a Python program calls them."""

import json
import os
import socket
import subprocess
import sys

import pytest

from kiln.api import bench, serve
from kiln.core.disk.in_use import is_in_use
from kiln.core.errors import InputError, KilnError
from kiln.core.recipe import Benchmark, Gate, Recipe
from kiln.serving.process.ports import LOOPBACK, claim_port, release_port
from support.bundles import make_bundle
from support.gaudi import gaudi_host
from support.gaudi_host.made_up_server import Behaviour, serving

SMALL = {"samples": 8, "max_tokens": 128, "long_tokens": 256, "prompt_tokens": 8, "output_tokens": 4, "repeats": 2}
SCRIPT = """
import asyncio, json, sys, urllib.request
from pathlib import Path
from kiln.api import bench, serve

assert not {"torch", "transformers", "prefect", "mlflow", "scipy"} & set(sys.modules)
source, bundle, output, settings = sys.argv[1:]

async def main():
    with serve(source) as original, serve(Path(bundle), extra_flags=["--enforce-eager"]) as url:
        listed = json.load(urllib.request.urlopen(f"{url}/v1/models"))
        result = bench(url, original=original, tokenizer=source, **json.loads(settings))
    Path(output).write_text(json.dumps([url, listed["data"][0]["id"], result.verdict, result.reasons]))

async def in_a_thread():
    await asyncio.to_thread(asyncio.run, main())

asyncio.run(in_a_thread())
assert not {"prefect", "mlflow"} & set(sys.modules)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    for name in ("no_proxy", "NO_PROXY"):  # which both functions set
        monkeypatch.setenv(name, "")


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, int(url.rpartition(":")[2]))) == 0


def test_a_script_serves_and_judges_in_silence_from_a_thread_with_an_event_loop(tiny_source, tmp_path):
    bundle, output = make_bundle(tiny_source(), tmp_path / "bundle"), tmp_path / "output.json"
    command = [sys.executable, "-P", "-c", SCRIPT, tiny_source(), bundle, output, json.dumps(SMALL)]
    with gaudi_host(tmp_path, busy=[]), socket.socket() as proxy:
        proxy.bind((LOOPBACK, 0))  # and refuses all
        behind_proxy = os.environ | {"http_proxy": f"http://{LOOPBACK}:{proxy.getsockname()[1]}"}
        ended = subprocess.run(command, env=behind_proxy, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")
    url, model, verdict, reasons = json.loads(output.read_text())
    assert model == "made-up" and verdict in ("pass", "inconclusive") and reasons and not is_listening(url)
    logs = [log.read_text() for log in (tmp_path / "home" / "logs").glob("serve-*/server.log")]
    assert sorted("--enforce-eager" in log for log in logs) == [False, True]


def test_the_server_stops_when_the_block_raises(tiny_source, tmp_path):
    port = claim_port()
    with gaudi_host(tmp_path, busy=[]), pytest.raises(ZeroDivisionError), serve(tiny_source(), port=port) as url:
        assert url == f"http://{LOOPBACK}:{port}" and is_listening(url)
        raise ZeroDivisionError
    assert not is_listening(url)
    release_port(claim_port(port))


def test_a_server_that_cannot_boot_raises_its_cause(tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_BEHAVIOUR", "not JSON")
    with gaudi_host(tmp_path, busy=[]), pytest.raises(KilnError, match=r"JSONDecodeError.*server\.log"):
        serve(tiny_source()).__enter__()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "/no/such/model"}, "was not found"),
        ({"model": None}, "model cannot be used"),
        ({"backend": "gpu"}, "backend cannot be used"),
        ({"tp": 0}, "tp cannot be used"),
        ({"port": 70_000}, "no port 70000"),
        ({"extra_flags": "--enforce-eager"}, "extra_flags cannot be used"),
        ({"extra_flags": ["--port=1"]}, "must know the server's port"),
        ({"backend": "cpu", "route": "inc"}, "need vllm-gaudi"),
        ({"kv_cache": "fp8"}, "has no scales"),
    ],
)
def test_bad_options_start_no_server(tiny_source, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        serve(**{"model": tiny_source()} | options).__enter__()
    assert not list(tmp_path.glob("home/logs/*"))


def test_kilns_own_server_is_known_to_be_mended_while_it_runs(tiny_source, tmp_path, monkeypatch):
    source = tiny_source("granitemoe")
    monkeypatch.setenv("STAND_IN_BEHAVIOUR", json.dumps({str(source): {"version": "0.26.0", "root": str(source)}}))
    with gaudi_host(tmp_path, busy=[]), serve(source) as url:
        assert bench(url, **SMALL).perplexity
        monkeypatch.setenv("KILN_HOME", str(tmp_path / "another"))
        assert bench(url, **SMALL).perplexity is None
    assert not is_in_use(tmp_path / "home" / "cache" / "mended" / url.rpartition(":")[2])


def test_a_refusal_is_a_result_and_a_recipe_sets_the_limits(tiny_source, tmp_path):
    saved, steps = tmp_path / "saved.json", []
    lenient = Gate(max_perplexity_ratio=9, min_top1_agreement=0, max_kl=9)
    with serving(Behaviour(root=str(tiny_source()))) as original, serving(Behaviour(noise=1)) as url:
        alone = bench(original, save=str(saved), progress=lambda *step: steps.append(step), **SMALL)
        refused = bench(url, original=saved, **SMALL)
        recipe = Recipe(model="any", benchmark=Benchmark(profile="quick", requests=2, **SMALL), gate=lenient)
        assert bench(url, original=saved, recipe=recipe).verdict == "pass"
    assert (alone.verdict, alone.reasons) == (None, []) and (0, 8, "samples scored") in steps
    assert refused.verdict == "fail" and any(reason.startswith("KL is") for reason in refused.reasons)
    quality = refused.findings.comparisons["fixed"].quality
    assert (alone.perplexity, refused.perplexity) == (quality.original_perplexity, quality.candidate_perplexity)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": None}, "the server's address"),
        ({"url": "ftp://127.0.0.1"}, "http://HOST:PORT"),
        ({"samples": 0}, "samples cannot be 0"),
        ({"sample": 8}, "Did you mean"),
        ({"recipe": {"samples": 8}}, "not dict"),
        ({"original": "/no/such/results.json"}, "results.json"),
        ({"eval_data": "/no/such/data.txt"}, "data.txt"),
    ],
)
def test_bad_arguments_time_nothing(options, message):
    with serving(server := Behaviour()) as url, pytest.raises(InputError, match=message):
        bench(**{"url": url} | options)
    assert not server.streamed

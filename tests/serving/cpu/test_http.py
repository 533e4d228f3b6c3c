"""One real server, started as `kiln serve` starts it."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

from kiln.cli.main import main
from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.loads import Load
from kiln.core.evaluation.speed import Stopwatch, run_repeats, vocabulary_of
from kiln.kernels.registry import variant
from kiln.serving.cpu.placement import plan_placement
from kiln.serving.describe import describe_model
from kiln.serving.environment import TELEMETRY_OFF
from kiln.serving.launch import build_launch
from kiln.serving.process.ports import LOOPBACK, claim_port
from kiln.serving.process.server import Server

pytestmark = pytest.mark.slow
PROMPT = [0, *range(40, 60)]
ANSWER = {"max_tokens": 16, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    flags = ["--enable-prompt-tokens-details"]
    bundle = models.bundle("llama", kv_cache="bf16")  # an FP8 cache rounds a token by how its prompt was cut
    launch = build_launch(describe_model(bundle, "tiny", 1, flags, check_files=True), "cpu", claim_port())
    with pytest.MonkeyPatch.context() as patch:
        for name, value in TELEMETRY_OFF.items():
            patch.setenv(name, value)
        with Server("vLLM", launch, tmp_path_factory.mktemp("server") / "log") as server:
            server.wait_until_ready(600)
            yield server


@pytest.fixture
def client(server):
    with closing(Completions(server.launch.url, "tiny")) as client:
        yield client


def post(server, path, **body):
    response = httpx.post(
        f"{server.launch.url}/v1/{path}", json={"model": "tiny", **body}, timeout=120, trust_env=False
    )
    return response.raise_for_status().json()


def test_a_stream_brings_the_same_tokens(client):
    chunks = [choice["token_ids"] for chunk in client.stream(PROMPT, **ANSWER) for choice in chunk["choices"]]
    assert len(chunks) > 1
    assert [token for chunk in chunks for token in chunk] == client.complete(PROMPT, **ANSWER)["token_ids"]


def test_a_cached_prefix_is_used_and_changes_no_bit(server):
    first, second = (
        post(server, "completions", prompt=[0, *range(100, 200)], temperature=0, logprobs=3, **ANSWER) for _ in range(2)
    )
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in (first, second)] == [0, 96]
    assert first["choices"] == second["choices"]


def test_a_timing_gains_nothing_from_the_prefix_cache(server, client):
    def cached_tokens():
        metrics = httpx.get(f"{server.launch.url}/metrics", trust_env=False).text
        return float(re.search(r"(?m)^vllm:prefix_cache_hits_total\S* (\S+)", metrics)[1])

    before = cached_tokens()
    run_repeats([Stopwatch(client, [Load("mixed", 2, 128, 4, 4)], vocabulary_of([[5, 6]]))], 3)
    assert cached_tokens() == before
    for _ in range(2):
        client.complete([5] * 128, max_tokens=1)
    assert cached_tokens() > before


def test_kiln_bench_measures_it(server, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("KILN_HOME", str(tmp_path))
    assert main(["bench", "--url", f"{server.launch.url}/v1", "--samples", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["perplexity"] > 1


def test_an_answer_does_not_depend_on_its_batch(client):
    def answer(length):
        return client.complete(PROMPT[:length], logprobs=1, temperature=length % 2, seed=length, **ANSWER)

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(answer, range(2, 10)))
    assert together == [answer(length) for length in range(2, 10)]


def test_echo_scores_an_answer_as_it_was_generated(client):
    generated = client.complete(PROMPT, logprobs=1, **ANSWER)
    echoed = client.complete(PROMPT + generated["token_ids"], echo=True, logprobs=1, max_tokens=0)
    assert echoed["logprobs"]["token_logprobs"][len(PROMPT) :] == generated["logprobs"]["token_logprobs"]


def test_sampling_follows_its_seed_and_its_limits(client):
    def sampled(**options):
        return client.complete(PROMPT, **ANSWER | {"temperature": 1.0} | options)["token_ids"]

    assert sampled(seed=1, top_p=0.9) == sampled(seed=1, top_p=0.9) != sampled(seed=2, top_p=0.9)
    assert sampled(top_k=1) == sampled(temperature=0)
    assert set(sampled(allowed_token_ids=[7, 9], seed=0)) == {7, 9}
    assert set(sampled(logit_bias={"77": 100})) == {77}
    assert len(set(sampled(temperature=0, presence_penalty=2, frequency_penalty=2))) == ANSWER["max_tokens"]
    assert len(sampled(logit_bias={"1": 100}, min_tokens=5, ignore_eos=False)) == 6


def test_chat_obeys_a_grammar(server):
    messages = [{"role": "user", "content": "Well?"}]
    answer = post(server, "chat/completions", messages=messages, structured_outputs={"choice": ["yes", "no"]})
    assert answer["choices"][0]["message"]["content"] in ("yes", "no")


def test_the_log_names_the_kernels(server):
    assert f"{variant()} kernels" in server.log.read_text()


def test_compute_threads_are_bound_and_http_keeps_off_the_first(server, client):
    placement = plan_placement(0, 1, may_bind=True)
    if len(placement.compute) < 2:
        pytest.skip("nothing is bound on one core, or under a CPU quota")
    client.complete(PROMPT, **ANSWER)
    (front_end,) = psutil.Process(server._guard.pid).children()
    engine = max(front_end.children(), key=lambda process: process.num_threads())
    bound = [os.sched_getaffinity(thread.id) for thread in engine.threads()]
    assert os.sched_getaffinity(engine.pid) == {placement.compute[0]}
    assert all({cpu} in bound for cpu in placement.compute)
    assert all(os.sched_getaffinity(thread.id) == set(placement.others) for thread in front_end.threads())


def test_everything_listens_on_loopback(server):
    processes = psutil.Process(server._guard.pid).children(recursive=True)
    sockets = [socket for process in processes for socket in process.net_connections("tcp")]
    assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {LOOPBACK}

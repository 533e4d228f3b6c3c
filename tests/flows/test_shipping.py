"""An exported script on Intel's own plugin, with the openai client."""

import os
import subprocess
from pathlib import Path

import httpx
import openai
import pytest

from kiln.api import export
from kiln.serving.process.ports import claim_port
from support.plugin import PLUGIN_PYTHON, needs_plugin
from support.shop_assistant import ORDER, TOOLS, answers, train, write_files
from support.webhook import until

pytestmark = [pytest.mark.slow, pytest.mark.extended, needs_plugin]


def test_the_script_serves_chat_streams_and_tools_as_judged(run_release, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_VLLM_PYTHON", PLUGIN_PYTHON)
    keys = {"gate__max_perplexity_ratio": 2, "gate__min_greedy_agreement": 0.2, "benchmark__long_samples": 0}
    keys |= {"benchmark__samples": 10, "benchmark__case_tokens": 80, "serving__tool_parser": "hermes"}
    model, replies = tmp_path / "model", answers(9)
    outcome = run_release(
        train(model, replies), name="shipped", serving__backend="emulated", **write_files(tmp_path) | keys
    )
    assert outcome.release, outcome.reasons
    export("models:/shipped@champion", folder := tmp_path / "out", weights=folder / "weights", backend="emulated")

    port = claim_port()
    env = {"PATH": f"{Path(PLUGIN_PYTHON).parent}:{os.defpath}", "HOME": str(tmp_path), "SERVE_PORT": str(port)}
    http = httpx.Client(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http, max_retries=0)

    def listed():
        assert server.poll() is None, (tmp_path / "log").read_text()[-3000:]
        try:
            return [one.id for one in client.models.list()]
        except openai.APIConnectionError:
            return None

    def ask(question, **options):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(**{"model": "shipped", "messages": messages, "temperature": 0} | options)

    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([folder / "serve.sh"], env=env, stdout=log, stderr=log)
    try:
        assert until(listed, 300) == ["shipped", "shipped/1"]
        reply = ask("Price of tea?", model="shipped/1").choices[0].message.content
        assert reply == "1 euros."
        assert "".join(part.choices[0].delta.content or "" for part in ask("Price of tea?", stream=True)) == reply
        assert ask(ORDER, tools=TOOLS).choices[0].message.tool_calls[0].function.name == "order"
        with pytest.raises(openai.NotFoundError):
            ask("Price of tea?", model="shipped/2")
        assert until(lambda: list(tmp_path.glob(".cache/gaudi-graphs/*.warm")))
    finally:
        server.terminate()
        server.wait(60)

"""A logged request gives the very tokens that a real vLLM server makes of it."""

import json
from random import Random

import httpx
import pytest

from kiln.core.checkpoint.tokenizer import read_tokenizer
from kiln.core.data.chats import RowError
from kiln.core.data.rendering import Renderer
from kiln.core.data.rows import read_rows
from kiln.serving.describe import describe_model
from kiln.serving.environment import TELEMETRY_OFF
from kiln.serving.launch import build_launch
from kiln.serving.process.ports import claim_port
from kiln.serving.process.server import Server
from support.generated_requests import APIS, TEMPLATES
from support.tiny_models import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow
REQUESTS = 250


@pytest.fixture(scope="module", params=TEMPLATES)
def served(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"))
    tiny_tokenizer(TEMPLATES[request.param]).save_pretrained(folder)
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-scale-out"]
    launch = build_launch(describe_model(folder, "tiny", 1, flags, check_files=False), "cpu", claim_port())
    with pytest.MonkeyPatch.context() as patch:
        for name, value in TELEMETRY_OFF.items():
            patch.setenv(name, value)
        with Server("vLLM", launch, folder / "log") as server, httpx.Client(trust_env=False, timeout=120) as client:
            server.wait_until_ready(600)
            client.base_url = f"{launch.url}/v1/"
            yield client, read_tokenizer(folder, "tiny")


@pytest.mark.parametrize("api", APIS)
def test_generated_requests(api, served):
    (client, tokenizer), random, compared = served, Random(api), 0
    renderer = Renderer(tokenizer)
    for _ in range(REQUESTS):
        body = {"model": "tiny"} | APIS[api](random)
        answer = client.post(f"{api}/render", json=body)
        (row,) = read_rows(json.loads(json.dumps({"url": f"/v1/{api}", "body": body})))
        if answer.status_code == 400:  # the template refuses it: Kiln does too, or says what it has changed
            renderer.departures.clear()
            with pytest.raises(RowError):
                renderer.tokens(row)
                raise RowError(renderer.departures.pop())
            continue
        rendered = answer.raise_for_status().json()
        expected = (rendered[0] if isinstance(rendered, list) else rendered)["token_ids"]
        assert tokenizer.decode(found := renderer.tokens(row)) == tokenizer.decode(expected), body
        assert found == expected
        compared += 1
    assert compared > REQUESTS / 2

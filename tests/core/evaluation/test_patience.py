import json
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, repeat

import pytest

from kiln.core.evaluation import patience
from kiln.core.evaluation.client import Completions, RequestError


@contextmanager
def slow_server(counters, seconds):
    class Handler(BaseHTTPRequestHandler):
        def answer(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer(f'vllm:generation_tokens_total{{engine="0"}} {next(counters)}\nprocess_cpu {time.time()}\n')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if not over.wait(seconds):
                self.answer(json.dumps({"choices": [{"text": "done"}]}))

    over = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with closing(Completions(f"http://127.0.0.1:{server.server_port}", "m")) as client:
                yield client
        finally:
            over.set()
            server.shutdown()


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(patience, "STALL_S", 1)
    monkeypatch.setattr(patience, "POLL_S", 0.2)


def test_a_server_that_works_is_waited_for():
    with slow_server(count(), 2.5) as client:
        assert client.chat({})["choices"][0]["text"] == "done"


def test_a_server_whose_counters_stand_still_is_not():
    with slow_server(repeat(7), 60) as client, pytest.raises(RequestError, match="no sign of working"):
        client.chat({})

"""A receiver for Prefect's posts, on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kiln.serving.process.ports import LOOPBACK


def until(condition, timeout_s=400):
    deadline = time.monotonic() + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return found


@contextmanager
def webhook(delays_s=()):
    """Yields its address, and the posts that it has taken. The first ones are answered after `delays_s`."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            post = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            time.sleep(next(delays, 0))
            posts.append(post)
            self.send_response(204)
            self.end_headers()

    posts, delays = [], iter(delays_s)
    with ThreadingHTTPServer((LOOPBACK, 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}/secret-path", posts
        server.shutdown()

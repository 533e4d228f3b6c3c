"""A stand-in for the Hugging Face hub on loopback, for the real client."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from kiln.core.checkpoint import hub_access

TOKEN = "hf_stand_in_token"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    """Serves one repository, acme/texts, as a dataset and as a model."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.outages:
            return self.answer(hub.outages.pop(), {})
        if "/acme/texts" not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": "0"} for name, content in hub.files.items()
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.describe(path.partition("/revision/")[2] or "main")
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        if name in hub.broken:
            return self.answer(400, {})
        if name not in hub.files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            hub.downloads.append((commit, name))
        content = hub.files[name]
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def describe(self, revision):
        if revision not in COMMITS:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        siblings = [{"rfilename": name, "size": len(content)} for name, content in self.server.files.items()]
        info = {"id": "acme/texts", "sha": COMMITS[revision], "siblings": siblings, "cardData": self.server.card}
        return self.answer(200, {}, json.dumps(info).encode())

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub(files, folder, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.outages = files, []
        server.card, server.token, server.broken, server.downloads = None, None, [], []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client reads its environment once, on import.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(folder / "assets"))
        monkeypatch.setattr(hub_access, "RETRY_SECONDS", (0, 0))
        monkeypatch.chdir(folder)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def _stop(server, monkeypatch):
    server.shutdown()
    server.server_close()


OUTAGES = {
    "down": _stop,
    "offline": lambda server, monkeypatch: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
    "503": lambda server, monkeypatch: server.outages.extend([503] * 99),
    "429": lambda server, monkeypatch: server.outages.extend([429] * 99),
}

import sys

import httpx
import psutil
import pytest

from kiln.core.errors import KilnError
from kiln.serving.process.ports import LOOPBACK, claim_port
from kiln.serving.process.server import Launch, Server
from kiln.tasks.servers.kept_server import KeptServer
from support.webhook import until


def test_a_server_is_started_again_unless_it_keeps_dying(tmp_path):
    port = claim_port()
    launch = Launch(
        [sys.executable, "-m", "http.server", "-b", LOOPBACK, "-d", str(tmp_path), str(port)], {}, port, "/"
    )

    def kill():
        kept.server.wait_until_ready(60)
        assert httpx.get(launch.url, trust_env=False).is_success
        psutil.Process(kept.server._guard.pid).children()[0].kill()
        return kept.server

    with KeptServer(lambda: Server("Files", launch, tmp_path / "files.log")) as kept:
        first = kill()
        until(lambda: kept.keep_alive() or kept.server is not first, 30)
        kill()
        with pytest.raises(KilnError, match="Files ended with status 137"):
            until(kept.keep_alive, 30)
    assert "GET /" in (tmp_path / "files.died.log").read_text()

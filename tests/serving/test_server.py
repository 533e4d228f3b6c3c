import select
import socket
import subprocess
import sys
import time

import psutil
import pytest

from kiln.core.errors import InputError, KilnError
from kiln.serving.process.ports import LOOPBACK, claim_port, release_port
from kiln.serving.process.server import Launch, Server
from support.processes import survivors

# Ignores SIGTERM, as does the worker that it starts.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if worker := os.fork():
    print(os.getpid(), worker, flush=True)
time.sleep(300)
"""
SHARING = """
import http.server as h, sys
h.HTTPServer.allow_reuse_port = True
server = h.HTTPServer(("127.0.0.1", int(sys.argv[1])), h.SimpleHTTPRequestHandler)
print(flush=True)
server.serve_forever()
"""


def start(script, log):
    return Server("The server", Launch([sys.executable, "-c", script], {}, claim_port(), grace_s=0.3), log)


def logged_processes(log):
    deadline = time.monotonic() + 60
    while not (log.exists() and log.read_text().endswith("\n")) and time.monotonic() < deadline:
        time.sleep(0.05)
    processes = [psutil.Process(int(pid)) for pid in log.read_text().split()]
    assert len(processes) == 2
    return processes


def test_a_server_that_dies_while_booting_is_reported_with_its_cause(tmp_path):
    script = "print('ValueError: too few cards'); raise RuntimeError('Engine core initialization failed')"
    with start(script, tmp_path / "log") as server, pytest.raises(KilnError, match=r"status 1.*too few cards"):
        server.wait_until_ready(60)


def test_a_server_that_hangs_and_ignores_sigterm_is_ended_with_its_workers(tmp_path):
    with start(STUBBORN, tmp_path / "log") as server:
        processes = logged_processes(tmp_path / "log")
        with pytest.raises(KilnError, match="did not answer within"):
            server.wait_until_ready(0.2)
    assert survivors(processes) == []


def test_nothing_outlives_a_kiln_that_is_killed(tmp_path):
    owner_script = (
        "import sys, time, pathlib; from kiln.serving.process.server import *\n"
        "from kiln.serving.process.ports import claim_port\n"
        "launch = Launch([sys.executable, '-c', sys.argv[1]], {}, claim_port(), grace_s=0.3)\n"
        "server = Server('', launch, pathlib.Path(sys.argv[2]))\n"
        "time.sleep(300)"
    )
    with subprocess.Popen([sys.executable, "-P", "-c", owner_script, STUBBORN, tmp_path / "log"]) as owner:
        try:
            processes = logged_processes(tmp_path / "log")
        finally:
            owner.kill()
    assert survivors(processes) == []


def test_a_busy_port_is_named():
    with socket.create_server((LOOPBACK, 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(InputError, match=f"Port {port} .* choose another port"):
            claim_port(port)


@pytest.mark.parametrize("own", [SHARING, "import time; print(flush=True); time.sleep(300)"], ids=["shared", "taken"])
def test_another_listener_on_the_port_is_never_asked(tmp_path, own):
    port = claim_port()
    with (
        socket.create_server((LOOPBACK, port), reuse_port=True) as foreign,
        Server("Ours", Launch([sys.executable, "-c", own, str(port)], {}, port, "/"), tmp_path / "log") as server,
    ):
        while not (tmp_path / "log").read_text():
            time.sleep(0.05)
        with pytest.raises(KilnError, match=f"other than Ours listens on port {port}"):
            server.wait_until_ready(10)
        while select.select([foreign], [], [], 0)[0]:
            with foreign.accept()[0] as connection:
                assert connection.recv(100) == b""


def test_a_listener_that_joins_later_is_noticed(tmp_path):
    port = claim_port()
    with Server("Ours", Launch([sys.executable, "-c", SHARING, str(port)], {}, port, "/"), tmp_path / "log") as server:
        server.wait_until_ready(60)
        assert server.check_own_port()
        with socket.create_server((LOOPBACK, port), reuse_port=True), pytest.raises(KilnError, match="other than Ours"):
            server.check_own_port()


def test_a_wanted_port_is_kept_from_its_claim_until_its_server_stops(tmp_path):
    def is_refused_elsewhere():
        script = f"from kiln.serving.process.ports import claim_port; claim_port({port})"
        return (
            "another Kiln"
            in subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True).stderr
        )

    port = claim_port(claim_port())
    assert claim_port(port) == port and is_refused_elsewhere()
    booting = Launch([sys.executable, "-c", "import time; time.sleep(300)"], {}, port)
    with Server("Ours", booting, tmp_path / "log"):
        assert is_refused_elsewhere()
    assert not is_refused_elsewhere()
    release_port(claim_port(port))
    assert not is_refused_elsewhere()


def test_a_warm_up_is_awaited_for_as_long_as_it_makes_progress(tmp_path):
    port = claim_port()
    script = (
        "import http.server as h, sys, time\n"
        "for step in range(15): print(f'[Warmup][Decode][{step}/15]', end='\\r', flush=True); time.sleep(0.2)\n"
        "print('Warmup finished in 3 secs', flush=True)\n"
        f"h.HTTPServer(('{LOOPBACK}', {port}), h.SimpleHTTPRequestHandler).serve_forever()"
    )
    with Server("The server", Launch([sys.executable, "-c", script], {}, port, "/"), tmp_path / "log") as server:
        server.wait_until_ready(stall_s=2)
        assert server.boot_s > 3 and server.output.warm_up_s == 3


def test_a_log_that_only_repeats_itself_is_no_progress(tmp_path):
    script = (
        "import time\nprint('Loading shard 3', flush=True)\n"
        "while True: print(time.strftime('INFO %m-%d %H:%M:%S'), 'still here', flush=True); time.sleep(0.1)"
    )
    with (
        start(script, tmp_path / "log") as server,
        pytest.raises(KilnError, match=r"no progress for 1.5 s.*still here"),
    ):
        server.wait_until_ready(stall_s=1.5)


def test_a_death_in_the_driver_during_warm_up_is_named(tmp_path):
    script = "import os; print('[Warmup][1/9]\\nsynStatus=26 [Generic failure]', flush=True); os.kill(os.getpid(), 9)"
    with start(script, tmp_path / "log") as server, pytest.raises(KilnError, match=r"status 137.*synStatus=26"):
        server.wait_until_ready(stall_s=60)


def test_a_worker_that_leaves_the_process_group_is_ended_too(tmp_path):
    with start(STUBBORN.replace("time.sleep(300)", "worker or os.setsid()\ntime.sleep(300)"), tmp_path / "log"):
        processes = logged_processes(tmp_path / "log")
    assert survivors(processes) == []

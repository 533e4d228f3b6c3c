"""A real PostgreSQL and a real S3 store on loopback. Both end with the test, however it ends."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from kiln.serving.process.ports import LOOPBACK, claim_port
from kiln.serving.process.server import Launch, Server

BOOT_TIMEOUT_S = 300


def program(name):
    """Or the test is skipped. Debian keeps PostgreSQL's servers off the path."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(debian))
    return found or pytest.skip(f"{name} is not installed")


def free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(claim_port())
    return list(ports)


@contextmanager
def postgres(user, password, script):
    """Yields the variables that lead a client to it, once `script` has run."""
    programs, port = Path(program("initdb")).resolve().parent, claim_port()
    is_root = os.geteuid() == 0  # whom PostgreSQL refuses
    owner = [program("setpriv"), "--reuid=nobody", "--regid=65534", "--clear-groups"] if is_root else []
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # pytest's own are private
        (folder / "password").write_text(password)
        if is_root:
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        create = ["--username", user, "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        subprocess.run(
            [*owner, programs / "initdb", "data", "--no-sync", *create], cwd=folder, check=True, capture_output=True
        )
        command = [*owner, str(programs / "postgres"), "-D", f"{folder}/data", "-F", "-k", "", "-h", LOOPBACK]
        server = held.enter_context(Server("PostgreSQL", Launch([*command, f"-p{port}"], {}, port), folder / "log"))
        login = {"PGHOST": LOOPBACK, "PGPORT": str(port), "PGUSER": user, "PGPASSWORD": password}
        while subprocess.run([programs / "pg_isready", "--quiet"], env=login).returncode:
            server.check_alive()
            time.sleep(0.1)
        run_script = [programs / "psql", "--set=ON_ERROR_STOP=1", f"--file={script}", "postgres"]
        subprocess.run(run_script, env=login, check=True, capture_output=True)
        yield login


def seaweedfs(arguments, env, port, folder):
    """A `Server` for `weed` with these arguments, which put its S3 gateway on `port`. The rest get free ports."""
    names = [
        "s3.port.grpc",
        *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
    ]
    ports = [number for number in free_ports(len(names) + 1) if number != port]
    command = [program("weed"), "-logtostderr", *arguments, "-volume.preStopSeconds=0", "-volume.minFreeSpace=0"]
    command += [f"-{name}={number}" for name, number in zip(names, ports, strict=False)]
    return Server("SeaweedFS", Launch(command, env, port, "/healthz", grace_s=0), folder / "seaweedfs.log")


@contextmanager
def s3(folder, monkeypatch):
    import boto3

    login, port = {"AWS_ACCESS_KEY_ID": "kiln", "AWS_SECRET_ACCESS_KEY": "secret"}, claim_port()
    arguments = [
        "server",
        f"-dir={folder}",
        f"-ip={LOOPBACK}",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
    ]
    with seaweedfs([*arguments, "-s3", f"-s3.port={port}", "-s3.port.iceberg=0"], login, port, folder) as server:
        server.wait_until_ready(BOOT_TIMEOUT_S)
        for name, value in (login | {"AWS_ENDPOINT_URL": f"http://{LOOPBACK}:{port}"}).items():
            monkeypatch.setenv(name, value)
        yield boto3.Session().client("s3")

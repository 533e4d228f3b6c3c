"""Docker Compose's own reading of a file. It needs no daemon."""

import os
import shutil
import subprocess

import pytest


def read_compose(file, *options, **variables):
    command = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(command[0]) or subprocess.run([*command, "version"], capture_output=True).returncode:
        pytest.skip("Docker Compose is not installed")
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | variables
    command += ["--file", file, *options, "config", "--format=json"]
    return subprocess.run(command, env=env, capture_output=True, text=True)

"""Run the services of infra/compose.yaml without Docker: their own commands and settings, on loopback."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

from kiln.serving.process.ports import LOOPBACK
from kiln.serving.process.server import Launch, Server
from support.stores import free_ports

INFRA = Path(__file__).parents[2] / "infra"
CONTAINER_PORTS = {"prefect": 4200, "mlflow": 5000, "s3": 8333}


def new_secrets(file):
    subprocess.run([INFRA / "make-env", file], check=True)
    return dict(line.split("=") for line in file.read_text().splitlines())


class Compose:
    def __init__(self, folder, **variables):
        self.folder, self.secrets = folder, new_secrets(folder / ".env")
        self.ports = dict(zip(CONTAINER_PORTS, free_ports(len(CONTAINER_PORTS)), strict=True))
        text = (INFRA / "compose.yaml").read_text()
        for name, port in CONTAINER_PORTS.items():
            text = text.replace(f"{name}:{port}", f"{LOOPBACK}:{port}")
        moved = {str(port): str(self.ports[name]) for name, port in CONTAINER_PORTS.items()}
        text = re.sub(rf"\b({'|'.join(moved)})\b", lambda found: moved[found[0]], text)
        places = {"0.0.0.0": LOOPBACK, "=/data": f"={folder}", "/etc/": f"{INFRA}/", "/home/kiln": str(folder)}
        for inside, here in places.items():
            text = text.replace(inside, here)
        values = self.secrets | variables
        text = re.sub(
            r"\$\{(\w+):([?-])([^}]*)}", lambda m: values[m[1]] if m[2] == "?" else values.get(m[1], m[3]), text
        )
        self.services = yaml.safe_load(text)["services"]

    def url(self, service):
        return f"http://{LOOPBACK}:{self.ports[service]}"

    def command(self, service):
        return shlex.split(self.services[service]["command"])

    def environment(self, service):
        """With folders of its own, as on a host of its own."""
        home = self.folder / service
        own = {"HOME": str(home), "PREFECT_HOME": str(home / "prefect"), "KILN_HOME": str(home / "kiln")}
        home.mkdir(exist_ok=True)
        return self.services[service]["environment"] | own | {"HF_HOME": str(home / "hub"), "HF_HUB_OFFLINE": "1"}

    def start(self, service, health_path="/health", **env):
        """One whose program is a Python package."""
        launch = Launch(
            [sys.executable, "-P", "-m", *self.command(service)],
            self.environment(service) | env,
            self.ports.get(service, 0),
            health_path,
            grace_s=0,
        )
        return Server(service, launch, self.folder / f"{service}.log")

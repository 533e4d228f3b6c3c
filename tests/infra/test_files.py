"""What can be checked of infra/ without Docker."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from uuid import uuid4

import pytest

from kiln.cli.main import main
from kiln.flows.pools import open_variables
from kiln.serving.engine_python import installed_version
from kiln.serving.gaudi.compile_cache import LOCAL_VARIABLE
from support.compose import INFRA, new_secrets
from support.compose_tool import read_compose

ROOT = INFRA.parent


def compose_config(env_file):
    return read_compose(INFRA / "compose.yaml", "--env-file", env_file, "--profile", "*")


def test_compose_takes_the_file_and_publishes_only_on_loopback(tmp_path):
    new_secrets(tmp_path / ".env")
    config = compose_config(tmp_path / ".env")
    assert config.returncode == 0, config.stderr
    services = json.loads(config.stdout)["services"]
    published = {(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])}
    assert published == {("prefect", "127.0.0.1"), ("mlflow", "127.0.0.1")}
    near_stores = {name for name, service in services.items() if "stores" in service["networks"]}
    assert near_stores == {"postgres", "s3", "prefect", "mlflow"}


def test_the_operators_webhook_and_aws_login_reach_only_who_needs_them(tmp_path):
    new_secrets(tmp_path / ".env")
    own = {"KILN_WEBHOOK_URL": "https://chat.example/hook", "AWS_SECRET_ACCESS_KEY": "the-operators"}
    with (tmp_path / ".env").open("a") as file:
        file.writelines(f"{name}={value}\n" for name, value in own.items())
    services = json.loads(compose_config(tmp_path / ".env").stdout)["services"]
    reached = {(name, key) for name, one in services.items() for key, _ in one["environment"].items() & own.items()}
    assert reached == {("deploy", "KILN_WEBHOOK_URL"), ("prepare", "AWS_SECRET_ACCESS_KEY")}


def test_a_kubernetes_job_gets_no_login_from_its_worker():
    from prefect.client.schemas.objects import FlowRun
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_KEY, temporary_settings
    from prefect.workers.base import BaseJobConfiguration

    template = json.loads((INFRA / "kubernetes" / "gaudi-pool.json").read_text())["job_configuration"]
    job = BaseJobConfiguration(env=template.get("env", {}))
    with temporary_settings({PREFECT_API_AUTH_STRING: "me:in-the-clear", PREFECT_API_KEY: "in-the-clear"}):
        job.prepare_for_flow_run(FlowRun(flow_id=uuid4()))
    assert "PREFECT__FLOW_RUN_ID" in job.env and "in-the-clear" not in str(job.env)
    assert template["job_manifest"]["spec"]["template"]["spec"]["containers"][0]["envFrom"][0]["secretRef"]


@pytest.mark.parametrize(
    ("variables", "cpus", "limits"),
    [
        ({}, 40, [1, "400Gi", "9800Mi"]),
        ({"cards": 8, "cpus": 96, "memory_gib": 690, "huge_pages_mib": 42_000}, 96, [8, "690Gi", "42000Mi"]),
    ],
)
def test_a_kubernetes_job_has_its_runs_sizes_and_compiles_on_the_nodes_disk(variables, cpus, limits):
    from prefect.workers.base import BaseJobConfiguration

    class Job(BaseJobConfiguration):
        job_manifest: dict

    template = json.loads((INFRA / "kubernetes" / "gaudi-pool.json").read_text())
    assert open_variables(template) == []
    assert all(
        one["minimum"] <= one["default"] <= one["maximum"] for one in template["variables"]["properties"].values()
    )
    job = asyncio.run(Job.from_template_and_values(template, variables, client=object()))
    pod = job.job_manifest["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    limits = dict(zip(("habana.ai/gaudi", "memory", "hugepages-2Mi"), limits, strict=True))
    assert container["resources"] == {"requests": {"cpu": cpus}, "limits": limits}
    graphs = next(one["value"] for one in container["env"] if one["name"] == LOCAL_VARIABLE)
    volume = next(mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == graphs)
    assert {"name": volume, "emptyDir": {}} in pod["volumes"]


@pytest.mark.parametrize("installed", [["vllm-gaudi"], ["habana-torch-plugin"], ["vllm-gaudi", "habana-torch-plugin"]])
def test_the_gaudi_image_needs_both_of_intels_packages(tmp_path, installed):
    if any(map(installed_version, ("vllm-gaudi", "habana-torch-plugin"))):
        pytest.skip("Intel's own packages are installed")
    for name in installed:
        (info := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    step = re.search(r"^RUN (.*)", (INFRA / "gaudi.Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)[1]
    env = {"PYTHONPATH": str(tmp_path), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}
    assert subprocess.run(["sh", "-c", step], env=env, capture_output=True).returncode == 2 - len(installed)


def test_compose_has_no_secret_of_its_own(tmp_path):
    (tmp_path / ".env").touch()
    config = compose_config(tmp_path / ".env")
    assert config.returncode != 0 and "run infra/make-env" in config.stderr


def test_secrets_are_private_distinct_and_never_overwritten(tmp_path):
    file = tmp_path / ".env"
    secrets = new_secrets(file)
    assert len(set(secrets.values())) == len(secrets) and file.stat().st_mode & 0o077 == 0
    assert subprocess.run([INFRA / "make-env", file], capture_output=True).returncode == 2
    assert secrets["POSTGRES_PASSWORD"] in file.read_text()


@pytest.mark.parametrize("image", ["cpu", "gaudi"])
def test_an_image_copies_all_that_is_installed_and_names_real_extras(image):
    text = (INFRA / f"{image}.Dockerfile").read_text()
    copied = {name for line in re.findall(r"^COPY (?!--from)(.+) \S+$", text, re.MULTILINE) for name in line.split()}
    folders = re.findall(r'"(\w+)"', re.search(r"^FOLDERS = .*", (ROOT / "setup.py").read_text(), re.MULTILINE)[0])
    assert {*folders, "setup.py", "pyproject.toml", "README.md"} <= copied <= {path.name for path in ROOT.iterdir()}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name for names in re.findall(r'"\.\[(.+)]"', text) for name in names.split(",")} <= extras.keys()


def test_deploy_refuses_bad_input_before_it_needs_a_server(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PREFECT_PROFILES_PATH", str(tmp_path / "none"))
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    assert main(["deploy", "--prepare-pool", "cpu", "--serve-pool", "gaudi"]) == 2
    assert "Set PREFECT_API_URL" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["deploy", "--prepare-pool", "a/b", "--serve-pool", "gaudi"])
    assert "cannot name a pool" in capsys.readouterr().err

"""The services of infra/compose.yaml as real processes: PostgreSQL, S3, both servers with logins, and two workers."""

import gzip
import json
import os
import shutil
import sys
import time
from contextlib import ExitStack, closing
from unittest import mock

import httpx
import pytest

from kiln.cli.main import main
from kiln.core.drift.traffic import read_traffic
from kiln.core.errors import InputError
from support.compose import INFRA, Compose
from support.gaudi import gaudi_host
from support.stores import BOOT_TIMEOUT_S, postgres, program, seaweedfs

pytestmark = [pytest.mark.slow, pytest.mark.extended]

RUN_TIMEOUT_S = 600
RECIPE = {
    "name": "tiny",
    "target": "gaudi2",
    "data": {"samples": 4, "max_tokens": 64},
    "quantization": {"preset": "intel"},
    "gate": {"max_perplexity_ratio": 1.1, "min_top1_agreement": 0.5, "max_slowdown": 3, "max_engine_error": 0},
    "benchmark": {
        **{"samples": 4, "max_tokens": 64, "long_samples": 0, "continuations": 4, "continuation_tokens": 4},
        **{"profile": "quick", "prompt_tokens": 8, "output_tokens": 4, "requests": 2, "concurrency": 2, "repeats": 2},
    },
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny_source):
    for name in ("boto3", "psycopg2", "flask_wtf"):
        pytest.importorskip(name, reason="the extra `stores` is not installed")
    for name in ("weed", "initdb"):
        program(name)
    folder = tmp_path_factory.mktemp("stack")
    (folder / "recipe.yaml").write_text(json.dumps(RECIPE | {"model": str(tiny_source())}))
    compose = Compose(folder, MLFLOW_WORKERS="1", KILN_RECIPE=str(folder / "recipe.yaml"))
    with ExitStack() as held:
        s3 = held.enter_context(
            seaweedfs(compose.command("s3"), compose.environment("s3"), compose.ports["s3"], folder)
        )
        database = postgres("kiln", compose.secrets["POSTGRES_PASSWORD"], INFRA / "databases.sql")
        compose.database = held.enter_context(database)
        place = {"PGHOST": compose.database["PGHOST"], "PGPORT": compose.database["PGPORT"]}
        lean = {"PREFECT_SERVER_UI_ENABLED": "false", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
        prefect = held.enter_context(compose.start("prefect", "/api/health", **place, **lean))
        mlflow = held.enter_context(compose.start("mlflow", **place))
        for server in (s3, prefect, mlflow):
            server.wait_until_ready(BOOT_TIMEOUT_S)
        yield compose


def client(stack, service, path):
    login = ("kiln", stack.secrets[f"{service.upper()}_PASSWORD"])
    return httpx.Client(base_url=stack.url(service) + path, auth=login, timeout=60, trust_env=False)


@pytest.fixture
def prefect(stack):
    with client(stack, "prefect", "/api") as http:
        yield http


@pytest.fixture
def deploy(stack, capsys):
    """`kiln deploy`, in this process: its status, and what it printed."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    def deploy(*arguments, login=None):
        login = login or stack.environment("deploy")["PREFECT_API_AUTH_STRING"]
        url = f"{stack.url('prefect')}/api"
        settings = temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: login})
        with mock.patch.dict(os.environ, PREFECT_API_URL=url), settings:
            return main(["deploy", *arguments]), "".join(capsys.readouterr())

    return deploy


def start_run(prefect, deployment, **body):
    found = prefect.get(f"/deployments/name/{deployment}").raise_for_status().json()
    return prefect.post(f"/deployments/{found['id']}/create_flow_run", json=body | {"state": {"type": "SCHEDULED"}})


def work_off(stack, prefect, service, pool, **env):
    """Has a worker finish the pool's one waiting run."""
    query = {"work_pools": {"name": {"any_": [pool]}}, "flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}}
    (waiting,) = (run for run in prefect.post("/flow_runs/filter", json=query).json() if not run["auto_scheduled"])
    deadline = time.monotonic() + RUN_TIMEOUT_S
    with stack.start(service, PREFECT_WORKER_QUERY_SECONDS="1", **env) as worker:
        while time.monotonic() < deadline:
            run = prefect.get(f"/flow_runs/{waiting['id']}").json()
            if run["state_type"] not in ("SCHEDULED", "PENDING", "RUNNING"):
                break
            worker.check_alive()
            time.sleep(0.5)
    assert run["state_type"] == "COMPLETED", worker.log.read_text()[-6000:]
    return run


def rows(stack, database, query):
    import psycopg2

    login = {name.removeprefix("PG").lower(): value for name, value in stack.database.items()}
    with closing(psycopg2.connect(dbname=database, **login)) as connection, connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchall()


@pytest.fixture
def s3(stack, monkeypatch):
    import boto3

    login = {name: value for name, value in stack.environment("mlflow").items() if name.startswith("AWS_")}
    place = {"AWS_ENDPOINT_URL": stack.url("s3"), "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in (login | place | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    return boto3.Session().client("s3")


def stored_object(s3, ending):
    names = [item["Key"] for item in s3.list_objects_v2(Bucket="kiln")["Contents"]]
    return s3.get_object(Bucket="kiln", Key=next(name for name in names if name.endswith(ending)))["Body"].read()


def test_traffic_is_read_from_a_prefix_in_the_store(s3, tmp_path):
    logs = {"logs/a.jsonl": b'{"prompt": "one"}\n', "logs/day/b.jsonl.gz": gzip.compress(b'{"prompt": "two"}\n')}
    for key, body in (logs | {"logs-of-another/c.jsonl": b'{"prompt": "three"}\n'}).items():
        s3.put_object(Bucket="kiln", Key=key, Body=body)
    for prefix, rows in (("logs", ["one", "two"]), ("logs/a.jsonl", ["one"]), ("logs/#files=day/*", ["two"])):
        assert sorted(read_traffic(f"s3://kiln/{prefix}", 1, 9, tmp_path).rows) == rows
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="Check the bucket"):
        read_traffic("s3://no-such-bucket/logs", 1, 9, tmp_path)
    with pytest.raises(InputError, match="holds no log"):
        read_traffic("s3://kiln/mistyped", 1, 9, tmp_path)


def test_a_cpu_worker_prepares_and_a_gaudi_worker_promotes(stack, prefect, deploy, s3, tmp_path):
    status, printed = deploy(*stack.command("deploy")[2:])
    assert status == 0 and "release/tiny runs on: prefect worker start --pool cpu" in printed
    start_run(prefect, "release/tiny").raise_for_status()

    work_off(stack, prefect, "prepare", "cpu")
    aliases = "SELECT alias, version FROM registered_model_aliases WHERE name = 'tiny'"
    assert rows(stack, "mlflow", aliases) == [("candidate", 1)]
    (prepared,) = (stack.folder / "prepare").glob("kiln/bundles/*/model.safetensors")
    weights = prepared.read_bytes()
    assert stored_object(s3, "/model.safetensors") == weights
    shutil.rmtree(stack.folder / "prepare")  # only the registry has the bundle now

    with gaudi_host(tmp_path):
        stand_ins = {"PYTHONPATH": os.pathsep.join(sys.path[:2]), "KILN_CARD_LOCKS": str(tmp_path / "locks")}
        judging = work_off(stack, prefect, "serve", "gaudi", **stand_ins)
    assert judging["parameters"]["bundle"] == "models:/tiny/1"
    links = prefect.post("/artifacts/filter", json={"artifacts": {"key": {"any_": ["mlflow-run"]}}}).json()
    assert links and all(f"http://localhost:{stack.ports['mlflow']}/#/" in link["data"] for link in links)
    (judged,) = (stack.folder / "serve").glob("kiln/bundles/*/model.safetensors")
    assert judged.read_bytes() == weights
    with client(stack, "mlflow", "/api/2.0/mlflow") as mlflow:
        champion = mlflow.get("/registered-models/alias", params={"name": "tiny", "alias": "champion"}).json()
    assert {"key": "kiln.backend", "value": "hpu"} in champion["model_version"]["tags"]
    assert rows(stack, "prefect", "SELECT count(*) FROM flow_run WHERE state_type = 'COMPLETED'") == [(2,)]
    logs = "".join(log.read_text() for log in stack.folder.rglob("*.log") if log.parent == stack.folder)
    assert not [name for name, secret in stack.secrets.items() if secret in logs]


def test_an_upgrade_of_the_serving_pool_has_the_champion_retested(stack, prefect, deploy, tiny_source, tmp_path):
    (tmp_path / "logs").mkdir()
    schedule = {"cron": "0 3 1 1 *", "traffic": str(tmp_path / "logs")}
    recipe = RECIPE | {"name": "upgraded", "model": str(tiny_source("qwen2")), "schedule": schedule}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert deploy(str(tmp_path / "recipe.yaml"), "--prepare-pool", "cpu", "--serve-pool", "gaudi")[0] == 0

    for plugin, deployment in (("0.26.0", "promote/gaudi"), ("0.40.0", "retest/upgraded")):
        start_run(prefect, "recalibrate/upgraded").raise_for_status()
        work_off(stack, prefect, "prepare", "cpu")
        with gaudi_host(tmp_path, versions={"vllm-gaudi": plugin}):
            stand_ins = {"PYTHONPATH": os.pathsep.join(sys.path[:2]), "KILN_CARD_LOCKS": str(tmp_path / "locks")}
            judging = work_off(stack, prefect, "serve", "gaudi", **stand_ins)
        assert judging["deployment_id"] == prefect.get(f"/deployments/name/{deployment}").json()["id"]
        with client(stack, "mlflow", "/api/2.0/mlflow") as mlflow:
            champion = mlflow.get("/registered-models/alias", params={"name": "upgraded", "alias": "champion"}).json()
        tags = {tag["key"]: tag["value"] for tag in champion["model_version"]["tags"]}
        assert f"vllm-gaudi {plugin}" in tags["kiln.engine"]


def test_every_server_wants_its_login_and_its_own_origin(stack, prefect):
    models = "/api/2.0/mlflow/registered-models/search"
    for service, path, status in (("prefect", "/api/admin/version", 401), ("mlflow", models, 401), ("s3", "/", 403)):
        assert httpx.get(stack.url(service) + path, trust_env=False).status_code == status, service
    for origin, allowed in ((stack.url("prefect"), True), ("http://elsewhere.invalid", False)):
        answer = prefect.get("/admin/version", headers={"Origin": origin}).raise_for_status()
        assert ("access-control-allow-origin" in answer.headers) == allowed
    with client(stack, "mlflow", "") as mlflow:
        assert mlflow.get(models).status_code == 200
        assert mlflow.get(models, headers={"Host": "elsewhere.invalid"}).status_code == 403


def test_a_run_chooses_its_cards_but_no_program(prefect, deploy):
    from prefect.utilities.templating import apply_values

    template = json.loads((INFRA / "kubernetes" / "gaudi-pool.json").read_text())
    pool = {"name": "pods", "type": "kubernetes", "base_job_template": template}
    prefect.post("/work_pools/", json=pool).raise_for_status()
    for _ in range(2):  # the second time, all is there
        status, printed = deploy("--prepare-pool", "new", "--serve-pool", "pods", "--json")
        pools = json.loads(printed)["deployments"]
        assert (
            status == 0
            and pools.items() >= {"release/new": "new", "promote/pods": "pods", "approve/approve": "pods"}.items()
        )
    # A worker hands each job its own settings, but for those that the template unsets.
    stored = prefect.get("/work_pools/pods").json()["base_job_template"]["job_configuration"]["env"]
    assert stored["PREFECT_API_AUTH_STRING"] is stored["PREFECT_API_KEY"] is None

    bundle = {"parameters": {"bundle": "models:/any/1", "recipe": {"model": "org/any"}}}
    for deployment, body in (("release/demo", {}), ("promote/pods", bundle)):
        for variables in ({"command": "true"}, {"env": {"A": "1"}}, {"env.A": "1"}, {"image": "other"}, {"cards": 9}):
            assert start_run(prefect, deployment, job_variables=variables, **body).status_code == 422, variables
    assert start_run(prefect, "promote/pods", job_variables={"cards": 8}, **bundle).status_code == 201
    job = apply_values(template["job_configuration"], {"cards": 8})["job_manifest"]
    assert job["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"]["habana.ai/gaudi"] == 8


def test_a_pool_that_lets_runs_name_programs_needs_the_operators_word(prefect, deploy):
    from prefect.workers.process import ProcessWorker

    pool = {"name": "open", "type": "process", "base_job_template": ProcessWorker.get_default_base_job_template()}
    prefect.post("/work_pools/", json=pool).raise_for_status()
    arguments = ("--prepare-pool", "other", "--serve-pool", "open")
    status, printed = deploy(*arguments)
    assert status == 2 and "command, env" in printed and "--allow-code" in printed
    assert prefect.get("/work_pools/other").status_code == 404
    assert deploy(*arguments, "--allow-code")[0] == 0


def test_a_schedule_is_deployed_on_the_pool_that_prepares(prefect, deploy, tmp_path):
    schedule = {"cron": "0 3 1 1 *", "traffic": "/only/on/the/workers"}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"model": "org/any", "name": "fed", "schedule": schedule}))
    assert deploy(str(tmp_path / "recipe.yaml"), "--prepare-pool", "makers", "--serve-pool", "judges")[0] == 0
    found = prefect.get("/deployments/name/recalibrate/fed").json()
    assert (found["work_pool_name"], found["parameters"]["recipe"]["hand_over"]) == ("makers", "promote/judges")
    assert found["schedules"][0]["schedule"]["cron"] == "0 3 1 1 *"


def test_a_wrong_login_is_named(deploy):
    status, printed = deploy("--prepare-pool", "a", "--serve-pool", "b", login="kiln:not-the-password")
    assert status == 2 and "PREFECT_API_AUTH_STRING" in printed and "not-the-password" not in printed

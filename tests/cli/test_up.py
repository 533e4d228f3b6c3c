"""`kiln up` as people use it, with real Prefect, MLflow and vLLM, and in Chromium. The tests follow one another."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from mlflow import MlflowClient

from kiln.core.planning.recipe_file import load_recipe
from kiln.core.recipe import DEMO, Recipe, changed
from kiln.serving.process.ports import claim_port
from support.browser import CHROMIUM, browser_page
from support.processes import survivors
from support.webhook import until, webhook

pytestmark = pytest.mark.slow
in_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

KILN = Path(sys.executable).with_name("kiln")
STALL_S = 150  # Prefect on SQLite now and then answers nothing until its 60 s wait for a lock has run out
RECIPE = """
name: tiny
data: {samples: 4, max_tokens: 64}
benchmark: {samples: 4, max_tokens: 64, long_tokens: 256, continuation_tokens: 16, profile: quick,
            prompt_tokens: 8, output_tokens: 4, requests: 2, concurrency: 2}
gate: {max_perplexity_ratio: 1.1, min_top1_agreement: 0.5}
schedule: {cron: "0 3 1 1 *", timezone: Europe/Berlin, traffic: logs}
"""


def why_it_failed(error):
    """With the end of the log that the error names."""
    logs = map(Path, re.findall(r"/\S+\.log", error))
    return "\n".join([error, *(log.read_text()[-3000:] for log in logs)])


@contextmanager
def kiln_up(folder, *arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "MLFLOW_"))}
    env |= {"KILN_HOME": str(folder / "home"), "PREFECT_PROFILES_PATH": str(folder / "none"), **variables}
    command = [KILN, "up", "--json", "--prefect-port", claim_port(), "--mlflow-port", claim_port(), *arguments]
    with (folder / "up.log").open("w") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=env, stdout=subprocess.PIPE, stderr=log)
    try:
        pages = json.loads(process.stdout.readline())
        assert "error" not in pages, why_it_failed(pages["error"])
        api = httpx.Client(base_url=f"{pages['prefect']}/api", trust_env=False, timeout=STALL_S)
        yield SimpleNamespace(process=process, api=api, env=env, folder=folder, **pages)
    finally:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def up(tmp_path_factory, tiny_source):
    folder = tmp_path_factory.mktemp("operator")
    (folder / "logs").mkdir()
    (folder / "recipe.yaml").write_text(f"model: {tiny_source()}{RECIPE}")
    with webhook() as (url, posts), kiln_up(folder, "recipe.yaml", KILN_WEBHOOK_URL=url) as up:
        up.posts, up.recipe = posts, load_recipe(folder / "recipe.yaml").model_dump(mode="json")
        yield up


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page


def deployment(up, name="release/release"):
    return up.api.get(f"/deployments/name/{name}").json()


def runs_of(up, name="release/release", **filters):
    body = {"deployments": {"id": {"any_": [deployment(up, name)["id"]]}}, "sort": "EXPECTED_START_TIME_ASC", **filters}
    return up.api.post("/flow_runs/filter", json=body).json()


def state(up, flow_run):
    return up.api.get(f"/flow_runs/{flow_run}").json()["state"]


def ends(up, flow_run):
    return until(
        lambda: (now := state(up, flow_run))["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and now
    )


def mlflow_runs(up, flow_run):
    client = MlflowClient(up.mlflow)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.`prefect.flow_run_id` = '{flow_run}'")


def vllm_processes(up):
    def is_vllm(process):
        try:
            return "vllm" in " ".join(process.cmdline()).lower()
        except psutil.Error:
            return False

    return list(filter(is_vllm, psutil.Process(up.process.pid).children(recursive=True)))


def field(page, help_text):
    return page.locator(".schema-form-property", has_text=help_text).last


def form_of(up, name="release/release"):
    return f"{up.prefect}/deployments/deployment/{deployment(up, name)['id']}/run"


@pytest.mark.extended
@in_chromium
@pytest.mark.parametrize("name", ["release/release", "sweep/sweep", "release/demo"])
def test_what_a_form_shows_is_what_it_sends(up, page, name):
    page.goto(form_of(up, name))
    model = field(page, "A checkpoint or LoRA adapter").locator("textarea")
    opened = DEMO if name == "release/demo" else Recipe(model="org/typed")
    assert model.input_value() == (DEMO.model if name == "release/demo" else "")
    model.fill(opened.model)
    field(page, "Above 1, measuring and preparing").locator("input").fill("3")
    page.route("**/create_flow_run", lambda route: route.abort(), times=1)
    with page.expect_request("**/create_flow_run") as sent:
        page.get_by_role("button", name="Submit").click()
    assert Recipe.model_validate(sent.value.post_data_json["parameters"]["recipe"]) == changed(opened, {"workers": 3})


@pytest.mark.extended
@in_chromium
def test_a_bad_name_is_told_beside_submit(up, page):
    page.goto(form_of(up))
    field(page, "A checkpoint or LoRA adapter").locator("textarea").fill("org/typed")
    (name := field(page, "The name in the model registry")).get_by_role("button", name="Set", exact=True).click()
    name.locator("textarea").fill("support bot v1.2")
    page.get_by_role("button", name="Submit").click()
    page.get_by_text(re.compile("field 'recipe.name'.*does not match")).first.wait_for()


@pytest.mark.extended
@in_chromium
def test_a_run_is_started_from_the_form_cancelled_and_retried(up, page):
    page.goto(form := form_of(up))
    field(page, "A checkpoint or LoRA adapter").wait_for()
    first = ("A checkpoint or LoRA", "A file, a folder or a Hugging Face", "The name in the model", "tuned: static")
    assert all(page.get_by_text(text).first.bounding_box()["y"] < 1000 for text in first)
    assert page.get_by_text("How vLLM is started").is_visible() and not page.get_by_text("Tensor parallel size").count()
    assert not page.get_by_text("For the flow `recalibrate`").count()
    assert page.locator(".schema-form-property .p-code-input, input[type=password]").count() == 0

    # The tiny model, so that the run is quick; the preset comes from its drop-down.
    up.api.patch(f"/deployments/{deployment(up)['id']}", json={"parameters": {"recipe": up.recipe}}).raise_for_status()
    page.goto(form)
    arrows = field(page, "static scales, rounding that preserves").locator(".p-select-button__icon")
    arrows.scroll_into_view_if_needed()
    arrows.click()
    page.get_by_role("option", name="intel").last.click()
    page.get_by_role("button", name="Submit").click()
    (flow_run,) = (run["id"] for run in until(lambda: runs_of(up)))

    until(lambda: state(up, flow_run)["type"] != "SCHEDULED")
    body = {"parameters": {"name": "nobody", "reason": "none"}}
    approval = up.api.post(f"/deployments/{deployment(up, 'approve/approve')['id']}/create_flow_run", json=body).json()
    until(lambda: state(up, approval["id"])["type"] != "SCHEDULED")  # beside the release, and not behind it
    assert state(up, flow_run)["type"] in ("PENDING", "RUNNING")

    page.goto(f"{up.prefect}/runs/flow-run/{flow_run}")
    until(
        lambda: (
            any("seconds/verify" in run.data.metrics for run in mlflow_runs(up, flow_run))
            if vllm_processes(up)
            else None
        )
    )
    servers = vllm_processes(up)
    page.get_by_role("button", name="Cancel").first.click()
    page.get_by_role("button", name="Confirm").click()
    assert ends(up, flow_run)["type"] == "CANCELLED" and servers and survivors(servers, timeout_s=30) == []

    page.reload()
    page.get_by_role("button", name="Retry").first.click()
    page.get_by_role("button", name="Retry").last.click()
    until(lambda: state(up, flow_run)["type"] != "CANCELLED")
    assert ends(up, flow_run)["name"] == "Completed"
    retried, cancelled = mlflow_runs(up, flow_run)
    assert (cancelled.info.status, retried.data.tags["kiln.preset"]) == ("KILLED", "intel")
    assert retried.data.tags["kiln.cached.measure"] == retried.data.tags["kiln.cached.prepare"] == "true"
    assert until(lambda: up.posts)[0]["text"].startswith("tiny: Version 1 is the champion")
    assert (refusal := ends(up, approval["id"]))["type"] == "FAILED" and "nobody" in refusal["message"]


@pytest.mark.extended
@in_chromium
def test_the_runs_page_shows_stages_progress_and_verdict_and_mlflow_links_back(up, page):
    flow_run = runs_of(up)[0]["id"]
    page.goto(f"{up.prefect}/runs/flow-run/{flow_run}")
    outcome = page.get_by_text("PASS: ").inner_text()  # before any click
    assert all(
        part in outcome for part in ("perplexity ratio is", "version 1, is the champion", "kiln export", "measure")
    )
    page.locator(".p-tab", has_text="Task Runs").click()
    page.get_by_role("link", name="benchmark").first.wait_for()
    page.locator(".p-tab", has_text="Artifacts").click()
    page.get_by_text("benchmark: done").first.wait_for()
    artifacts = up.api.post(
        "/artifacts/filter", json={"flow_runs": {"id": {"any_": [flow_run]}}, "sort": "CREATED_DESC"}
    ).json()

    def show(key):
        page.goto(f"{up.prefect}/artifacts/artifact/{next(one['id'] for one in artifacts if one['key'] == key)}")

    show("verdict")
    page.get_by_role("heading", name="PASS: tiny").wait_for()
    assert page.get_by_text("Recipe: intel, maxabs_hw, KV cache").is_visible()
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth == 900).length") == 2
    show("mlflow-run")
    page.goto(page.get_by_role("link", name="This run in MLflow").get_attribute("href"))
    assert page.get_by_role("link", name="This run in Prefect").get_attribute("href").endswith(flow_run)

    page.goto(f"{up.mlflow}/#/models/tiny/versions/1")
    page.get_by_role("cell", name="perplexity ratio", exact=True).wait_for()
    assert page.get_by_role("link", name="The report").get_attribute("href").endswith("/artifacts/report.html")


@pytest.mark.extended
@in_chromium
def test_the_report_fits_a_phone(up, page):
    (report,) = (up.folder / "home" / "logs").glob("*/report.html")
    phone = page.context.browser.new_page(viewport={"width": 375, "height": 800})
    phone.set_content(report.read_text())
    assert phone.get_by_text("It is the champion").is_visible()
    assert phone.evaluate("document.documentElement.scrollWidth") <= 375
    phone.close()


@pytest.mark.extended
@in_chromium
def test_a_run_beside_it_shares_its_servers_and_mlflow_compares_the_two(up, page):
    (up.folder / "strict.yaml").write_text(
        (up.folder / "recipe.yaml").read_text().replace("agreement: 0.5", "agreement: 1")
    )
    command = [KILN, "run", "strict.yaml", "--preset", "intel", "--json"]
    done = subprocess.run(command, cwd=up.folder, env=up.env, capture_output=True, text=True, timeout=600)
    refused = json.loads(done.stdout)
    assert (done.returncode, refused["verdict"], refused["stages"]["benchmark"]["cached"]) == (3, "fail", True)
    flow_run = MlflowClient(up.mlflow).get_run(refused["mlflow_run_id"]).data.tags["prefect.flow_run_id"]
    assert (state(up, flow_run)["type"], state(up, flow_run)["name"]) == ("COMPLETED", "Refused")
    assert (
        "must be at least 1"
        in until(lambda: [post for post in up.posts if post["event"].endswith("refused")])[0]["text"]
    )

    runs = json.dumps([mlflow_runs(up, runs_of(up)[0]["id"])[0].info.run_id, refused["mlflow_run_id"]])
    page.goto(f"{up.mlflow}/#/compare-runs?runs={runs}&experiments={json.dumps([refused['mlflow_experiment_id']])}")
    page.get_by_role("row", name=re.compile(r"gate\.min_top1_agreement.*0\.5.*1\.0")).wait_for()
    page.get_by_text("Metrics", exact=True).last.scroll_into_view_if_needed()
    page.get_by_text("calibration/samples_used", exact=True).last.wait_for()


def test_other_pages_are_turned_away(up):
    create = f"/deployments/{deployment(up)['id']}/create_flow_run"
    for foreign in ({"Origin": "http://other.example"}, {"Host": "other.example"}):
        assert up.api.post(create, json={"parameters": {"recipe": up.recipe}}, headers=foreign).status_code == 403


def test_a_deployment_runs_and_mlflow_shows_the_run(up):
    body = {"parameters": {"recipe": up.recipe | {"until": "plan"}}}
    flow_run = up.api.post(f"/deployments/{deployment(up)['id']}/create_flow_run", json=body).json()["id"]
    assert ends(up, flow_run)["name"] == "Completed"
    assert [(run.info.status, run.data.params["name"]) for run in mlflow_runs(up, flow_run)] == [("FINISHED", "tiny")]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("keys", "name", "told"),
    [({"model": "/no/such"}, "Failed", "was not found"), ({"gate": {"max_kl": 1e-9}}, "Refused", "--preset auto")],
)
def test_a_mistake_and_a_refusal_end_in_red_with_no_traceback(up, keys, name, told):
    body = {"parameters": {"recipe": up.recipe | {"quantization": "intel"} | keys}}
    flow_run = up.api.post(f"/deployments/{deployment(up)['id']}/create_flow_run", json=body).json()["id"]
    assert (ended := ends(up, flow_run))["type"] == "FAILED" and ended["name"] == name

    def logged():
        lines = up.api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [flow_run]}}}).json()
        return (text := "\n".join(line["message"] for line in lines)).count(f"Finished in state {name}") and text

    assert told in (log := until(logged)) and "Traceback" not in log


@pytest.mark.extended
def test_the_form_cannot_run_code(up):
    body = {"parameters": {"recipe": up.recipe | {"serving": {"extra_flags": ["--trust-remote-code"]}}}}
    create = f"/deployments/{deployment(up)['id']}/create_flow_run"
    ended = ends(up, up.api.post(create, json=body, headers={"Origin": up.prefect}).json()["id"])
    assert ended["type"] == "FAILED" and "--allow-code" in ended["message"]
    until(lambda: [post for post in up.posts if post["event"] == "kiln.release.failed"])


def fire_schedule(up):
    """Returns the flow run, once it has begun its work."""
    scheduled = deployment(up, "recalibrate/tiny")
    (schedule,) = scheduled["schedules"]
    until(lambda: runs_of(up, "recalibrate/tiny"))  # the scheduler is alive; bring its next time forward
    soon = time.gmtime(time.time() + 15)
    cron = {"cron": f"{soon.tm_min} {soon.tm_hour} * * * {soon.tm_sec}", "timezone": "UTC"}
    up.api.patch(
        f"/deployments/{scheduled['id']}/schedules/{schedule['id']}", json={"schedule": cron}
    ).raise_for_status()
    # The scheduler looks at a deployment that has just changed within seconds, and at others once a minute.
    up.api.patch(f"/deployments/{scheduled['id']}", json={"description": "soon"}).raise_for_status()
    fired = until(lambda: runs_of(up, "recalibrate/tiny", flow_runs={"state": {"type": {"any_": ["RUNNING"]}}}), 120)[0]
    assert fired["auto_scheduled"]
    assert until(lambda: any("kiln.name" in run.data.tags for run in mlflow_runs(up, fired["id"])))
    return fired["id"]


@pytest.mark.extended
def test_a_schedule_fires(up):
    assert deployment(up, "recalibrate/tiny")["schedules"][0]["schedule"]["timezone"] == "Europe/Berlin"
    fire_schedule(up)


def terminate(up):
    """Sends SIGTERM, unless an earlier test has. `kiln up` must end with all that it started."""
    if up.process.poll() is None:
        up.children, up.runs = psutil.Process(up.process.pid).children(recursive=True), len(runs_of(up))
        up.process.send_signal(signal.SIGTERM)
    assert up.process.wait(120) == 0 and survivors(up.children, timeout_s=30) == []
    log = (up.folder / "up.log").read_text()
    assert "RuntimeWarning" not in log and "secret-path" not in log


def test_sigterm_ends_everything(up):
    terminate(up)


@pytest.mark.extended
def test_the_state_survives_a_restart_under_a_login(up):
    terminate(up)
    client = MlflowClient(f"sqlite:///{up.folder}/home/mlflow/mlflow.db")  # and what a killed run leaves
    killed = client.create_run(client.get_experiment_by_name("kiln").experiment_id).info.run_id
    (up.folder / "home" / "running" / killed).touch()

    logins = {"PREFECT_SERVER_API_AUTH_STRING": "me:one", "MLFLOW_AUTH_ADMIN_PASSWORD": "twelve letters"}
    with kiln_up(up.folder, MLFLOW_FLASK_SERVER_SECRET_KEY="key", **logins) as again:
        champion = f"{again.mlflow}/api/2.0/mlflow/registered-models/alias?name=tiny&alias=champion"
        assert again.api.post("/flows/filter").status_code == httpx.get(champion, trust_env=False).status_code == 401
        again.api.auth = ("me", "one")
        assert runs_of(again, "recalibrate/tiny")[0]["state_type"] in ("CANCELLED", "CRASHED")
        assert len(runs_of(again)) == up.runs and deployment(again, "recalibrate/tiny")["paused"]
        assert httpx.get(champion, auth=("admin", "twelve letters"), trust_env=False).is_success
        assert again.paused == ["recalibrate/tiny"]
        run = f"{again.mlflow}/api/2.0/mlflow/runs/get?run_id={killed}"
        assert (
            httpx.get(run, auth=("admin", "twelve letters"), trust_env=False).json()["run"]["info"]["status"]
            == "KILLED"
        )


@pytest.mark.extended
def test_a_schedule_outlives_a_killed_kiln_up_and_its_run_a_killed_prefect(tmp_path, tiny_source):
    (tmp_path / "logs").mkdir()
    (tmp_path / "recipe.yaml").write_text(f"model: {tiny_source()}{RECIPE}")
    with webhook() as (url, posts):
        with kiln_up(tmp_path, "recipe.yaml", KILN_WEBHOOK_URL=url) as up:
            dead, children = fire_schedule(up), psutil.Process(up.process.pid).children(recursive=True)
        assert survivors(children) == []

        with kiln_up(tmp_path, "recipe.yaml", KILN_WEBHOOK_URL=url) as up:
            assert (state(up, dead)["type"], mlflow_runs(up, dead)[0].info.status) == ("CRASHED", "KILLED")
            assert until(lambda: posts, STALL_S)[0]["event"] == "prefect.flow-run.Crashed"

            flow_run, children = fire_schedule(up), psutil.Process(up.process.pid).children(recursive=True)
            (server,) = (
                child
                for child in children
                if child.cmdline()[1:4] == ["-P", "-m", "uvicorn"]
                and "kiln.tasks.servers.prefect_app:create_app" in child.cmdline()
            )
            server.kill()
            until(lambda: "Starting it again" in (tmp_path / "up.log").read_text() and answers(up), 120)
            assert ends(up, flow_run)["name"] == "Completed"
            # Prefect repeats a post when its database was locked meanwhile.
            later = until(lambda: [post for post in posts if post["event"] != "prefect.flow-run.Crashed"], STALL_S)
            assert later[0]["event"] == "kiln.release.promoted"


def answers(up):
    with suppress(httpx.TransportError):
        return up.api.get("/health").is_success

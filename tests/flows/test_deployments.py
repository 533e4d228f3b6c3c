"""What deploying again does to deployments that exist, under `kiln up` and on pools."""

from datetime import UTC, datetime

import pytest

from kiln.core.recipe import DEMO, Recipe, changed

pytestmark = pytest.mark.slow


@pytest.fixture
def prefect(home):
    from prefect import get_client

    with get_client(sync_client=True) as client:
        before = {deployment.id for deployment in client.read_deployments()}
        yield client
        for deployment in client.read_deployments():
            if deployment.id not in before:
                client.delete_deployment(deployment.id)


@pytest.fixture(params=["up", pytest.param("deploy", marks=pytest.mark.extended)])
def offer(request, prefect):
    """Deploys the recipe `weekly`, with its schedule or without. Returns what is said to be paused."""
    from kiln.flows.deployments import offer_deployments
    from kiln.flows.pools import deploy_to_pools

    def offer(cron="0 3 * * 1"):
        recipe = changed(Recipe(model="org/any", name="weekly"), {"schedule.cron": cron})
        if request.param == "deploy":
            return deploy_to_pools(recipe, "makers", "judges")[1]
        return list(offer_deployments([recipe] * bool(cron), sole=True)[1])

    return offer


def weekly(prefect):
    return prefect.read_deployment_by_name("recalibrate/weekly")


def switches(prefect):
    found = weekly(prefect)
    return not found.paused, found.schedules[0].active


@pytest.mark.extended
def test_a_persons_pause_stays_and_kilns_own_ends(prefect, offer):
    paused = ["recalibrate/weekly"]
    assert offer() == [] and switches(prefect) == (True, True)
    assert offer(cron=None) == paused and switches(prefect) == (False, True)
    assert offer() == [] and switches(prefect) == (True, True)

    prefect.pause_deployment(weekly(prefect).id)
    for cron in (None, "0 3 * * 1"):
        assert offer(cron) == paused and switches(prefect) == (False, True)

    prefect.resume_deployment(weekly(prefect).id)
    prefect.update_deployment_schedule(weekly(prefect).id, weekly(prefect).schedules[0].id, active=False)
    assert offer("0 4 * * 2") == paused and switches(prefect) == (True, False)
    assert weekly(prefect).schedules[0].schedule.cron == "0 4 * * 2"


def test_a_slot_that_a_dead_run_holds_no_longer_blocks_the_schedule(prefect, offer):
    from prefect.client.schemas.actions import DeploymentUpdate
    from prefect.states import Pending

    def next_run():
        created = prefect.create_flow_run_from_deployment(weekly(prefect).id)
        return prefect.set_flow_run_state(created.id, Pending()).state

    offer()
    prefect.update_deployment(weekly(prefect).id, DeploymentUpdate(concurrency_limit=1))
    assert [next_run().name, next_run().name] == ["Pending", "AwaitingConcurrencySlot"]
    offer()
    started = next_run()
    assert (started.name, started.state_details.deployment_concurrency_lease_id) == ("Pending", None)


def test_on_a_pool_one_recalibration_of_a_name_runs_at_a_time(prefect):
    from prefect.states import Crashed, Running

    from kiln.flows.pools import deploy_to_pools

    deploy_to_pools(changed(Recipe(model="org/any", name="yearly"), {"schedule.cron": "0 3 1 1 *"}), "hosts", "cards")
    yearly = prefect.read_deployment_by_name("recalibrate/yearly")
    first, second = (prefect.create_flow_run_from_deployment(yearly.id).id for _ in range(2))
    for state, offered in ((Running(), []), (Crashed(), [second])):
        prefect.set_flow_run_state(first, state, force=True)
        due = prefect.get_scheduled_flow_runs_for_work_pool(
            "hosts", scheduled_before=datetime.now(UTC)
        )  # as a worker asks
        assert [found.flow_run.id for found in due] == offered


def test_only_the_demos_deployment_opens_with_the_demo(prefect):
    from prefect.client.schemas.actions import DeploymentUpdate

    from kiln.flows.deployments import offer_deployments
    from kiln.flows.pools import deploy_to_pools

    def form(name):
        return prefect.read_deployment_by_name(name).parameters.get("recipe")

    def fill_with_demo(*names):
        for name in names:
            update = DeploymentUpdate(parameters={"recipe": DEMO.model_dump(mode="json")})
            prefect.update_deployment(prefect.read_deployment_by_name(name).id, update)

    for is_new in (True, False):
        offer_deployments([], sole=True)
        assert (form("release/release"), form("sweep/sweep"), Recipe(**form("release/demo"))) == (None, None, DEMO)
        deploy_to_pools(None, "cpu", "gaudi")
        handing = {"hand_over": "promote/gaudi"}
        assert (form("release/cpu"), form("promote/gaudi")) == (handing, None)
        assert Recipe(**form("release/demo")) == changed(DEMO, handing)
        fill_with_demo("release/cpu", *["release/release", "sweep/sweep", "promote/gaudi"] * is_new)
    deploy_to_pools(Recipe(model="org/any", name="own"), "cpu", "gaudi")
    assert form("release/cpu") == handing

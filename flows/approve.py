"""The flow `approve`: a person's word that a waiting version should replace the champion."""

from prefect import flow, get_client
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from kiln.core.disk.home import open_home
from kiln.core.recipe import Name
from kiln.core.table import as_text
from kiln.tasks.registry.approval import Approval, approve_version
from kiln.tasks.registry.by_hand import this_user
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.permissions import is_from_a_deployment
from kiln.tasks.runtime.recordable import recordable_errors


@flow(name="approve", persist_result=False)
def approve(name: Name, reason: str, version: int | None = None, approver: str | None = None) -> Approval:
    """Make the challenger the champion, and record who said so and why.

    Args:
        name: The model's name in the registry.
        reason: Why it should replace the champion, such as the evaluation that it won.
        version: A version that waits, or that was rolled back. None: the challenger.
        approver: Your name. None: the user that Prefect knows, if it knows one.
    """
    with recordable_errors():
        done = approve_version(open_home(), name, reason, approver or _starter(), version)
        announce("approved", name, done.message, done.mlflow_run_id)
        create_markdown_artifact(as_text(done.message), "approval", f"{name}: version {done.version}")
        return done


def _starter() -> str:
    """Name who started the run.

    A worker's own user says nothing of who pressed the button, and only Prefect Cloud has named users.
    """
    if not is_from_a_deployment():
        return this_user()
    with get_client(sync_client=True) as client:
        creator = client.read_flow_run(flow_run.id).created_by
    is_person = creator and creator.type == "USER" and creator.display_value
    return str(creator.display_value) if creator and is_person else f"whoever started the flow run {flow_run.id}"

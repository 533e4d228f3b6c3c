"""The stages with which every flow that can move the champion ends, and the state in which a flow ends."""

from typing import TypeVar, cast

from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Failed

from kiln.core.bundle.output_folder import install
from kiln.flows.outcome import Outcome
from kiln.tasks.benchmark import serve_and_benchmark
from kiln.tasks.benchmarking.report import report_path
from kiln.tasks.benchmarking.served_model import Contestant
from kiln.tasks.dataset import Datasets
from kiln.tasks.gate import apply_gate
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.register import register_challenger, register_over
from kiln.tasks.registry.failures import clear_failures, note_failure
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.run import current_run

Result = TypeVar("Result")
MAX_MESSAGE_CHARACTERS = 1000


def judge_and_promote(outcome: Outcome, plan: Plan, datasets: Datasets, original: Contestant, bundle: Bundle) -> None:
    """If another run moves the champion first, the candidate meets the new one."""
    promotes = plan.recipe.until != "gate"
    while True:
        figures = outcome.figures = serve_and_benchmark(plan, datasets, original, bundle)
        decision, judged = apply_gate(plan, bundle, figures, datasets)
        outcome.note(decision)
        outcome.bundle, outcome.report = judged.folder, report_path()
        if decision.verdict != "pass" or not promotes:
            break
        if release := register_over(plan, judged, figures.champion_version):
            outcome.release = release
            break

    if decision.verdict == "pass" and plan.output and plan.output != judged.folder:
        install(judged.folder, plan.output)
        outcome.bundle = plan.output
        current_run().tracker.tags({"kiln.bundle": str(outcome.bundle)})
    if not promotes:
        return
    if decision.waits:
        outcome.challenger = register_challenger(plan, judged, decision.reasons)
    elif decision.verdict != "pass":
        announce("refused", plan.name, _why(outcome), outcome.mlflow_run_id)
    if outcome.release or outcome.challenger:
        clear_failures(plan.name, judged.manifest)
    elif decision.verdict == "fail" or not all(check.passed for check in decision.checks):
        note_failure(plan.name, judged.manifest, plan.backend, decision.reasons)


def concluded(outcome: Outcome, result: Result) -> Result:
    """`result` is what the flow returns: the outcome, or something that holds it."""
    if outcome.verdict in (None, "pass"):
        return result
    return ending(result, "AwaitingApproval" if outcome.challenger else "Refused", _why(outcome))


def ending(result: Result, state: str, message: str, *, alarming: bool = False) -> Result:
    """What a flow returns, so that Prefect's list of runs tells this end apart. A caller gets `result` either way.

    So only a run that has no caller can end in red: Prefect raises for such a state.
    """
    message = message[:MAX_MESSAGE_CHARACTERS]
    if alarming and deployment.id and not flow_run.parent_flow_run_id:
        return cast(Result, Failed(name=state, message=message))
    return cast(Result, Completed(name=state, message=message, data=result))


def _why(outcome: Outcome) -> str:
    return f"The verdict is {outcome.verdict}: {'; '.join(outcome.reasons)}."

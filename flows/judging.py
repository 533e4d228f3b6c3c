"""The stages with which every flow that can move the champion ends, and the state in which a flow ends."""

import shlex
from dataclasses import replace
from typing import TypeVar, cast

from prefect import get_run_logger
from prefect.runtime import deployment, flow_run
from prefect.states import Completed, Failed

from kiln.core.bundle.manifest import Bundle
from kiln.core.bundle.output_folder import install
from kiln.core.disk.home import open_home
from kiln.core.evaluation.checks import Decision
from kiln.core.evaluation.datasets import Datasets
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan
from kiln.core.secrets import without_secrets
from kiln.flows.outcome import Outcome
from kiln.flows.summary import summary
from kiln.tasks.benchmark import Original, benchmark_bundle
from kiln.tasks.benchmarking.next_step import after_refusal, after_search
from kiln.tasks.benchmarking.report import publish_miss, publish_report, report_path
from kiln.tasks.gate import apply_gate
from kiln.tasks.register import register_challenger, register_over
from kiln.tasks.registry.failures import clear_failures, note_failure
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.tracked_run import TrackedRun
from kiln.tasks.search import Found
from kiln.tasks.servers.addresses import lasting_addresses

Result = TypeVar("Result")
MAX_MESSAGE_CHARACTERS = 1000


def judge_and_promote(
    run: TrackedRun,
    outcome: Outcome,
    plan: Plan,
    model: Model,
    datasets: Datasets,
    original: Original,
    bundle: Bundle,
) -> None:
    """Benchmark, gate and register. If another run moves the champion first, the candidate meets the new one."""
    served, promotes = original.plan, plan.recipe.until != "gate"
    while True:
        figures = outcome.figures = benchmark_bundle(run, datasets, original, bundle)
        decision, judged = apply_gate(run, plan, served, model, bundle, figures, datasets)
        outcome.note(decision)
        outcome.bundle, outcome.report = judged.folder, report_path(run)
        if decision.verdict != "pass" or not promotes:
            break
        if release := register_over(run, plan, served, judged, figures.champion_version):
            outcome.release = release
            break

    if decision.verdict == "pass" and plan.output and plan.output != judged.folder:
        install(judged.folder, plan.output)
        outcome.bundle = plan.output
        run.tracker.tags({"kiln.bundle": str(outcome.bundle)})
    if promotes and decision.waits:
        outcome.challenger = register_challenger(run, plan, served, judged, decision.reasons)
    result, outcome.next_step = _result(run, outcome, plan, decision)
    publish_report(
        run,
        plan,
        served,
        figures,
        decision,
        replace(judged, folder=outcome.bundle),
        result,
        outcome.next_step,
        outcome.trials,
    )
    if not promotes:
        return
    if outcome.release or outcome.challenger:
        clear_failures(run.tracker, plan.name, judged.manifest)
        return
    announce("refused", plan.name, _why(outcome), outcome.mlflow_run_id)
    if decision.verdict == "fail" or not all(check.passed for check in decision.checks):
        note_failure(run.tracker, plan.name, judged.manifest, plan.backend, decision.reasons)


def refuse_search(run: TrackedRun, outcome: Outcome, found: Found) -> None:
    """End a run in which no trial passed. Its figures are those of the nearest miss."""
    plan, result = found.plan, f"{found.miss}."
    outcome.note(found.decision)
    outcome.causes, outcome.next_step = [result], after_search(plan, found.decision, run.logs)
    outcome.report = report_path(run)
    run.tracker.tags(
        {"kiln.verdict": outcome.verdict, "kiln.reasons": "; ".join(outcome.reasons), "kiln.causes": result}
    )
    publish_miss(run, plan, found.findings, found.decision, result, outcome.next_step, found.trials)
    if not plan.recipe.until:
        announce("refused", plan.name, f"{result} {_why(outcome)}", outcome.mlflow_run_id)


def _result(run: TrackedRun, outcome: Outcome, plan: Plan, decision: Decision) -> tuple[str, str]:
    """What became of the bundle, and the command to type next."""
    assert outcome.bundle and outcome.figures
    if release := outcome.release:
        return f"It is the champion, as version {release.version}.", f"kiln serve {release.uri}"
    if waiting := outcome.challenger:
        approve = f"kiln approve {plan.name} --version {waiting.version} --reason TEXT"
        return f"It waits for approval, as version {waiting.version}.", approve
    if decision.verdict == "pass" or decision.waits:
        return "It was not registered: this run only judged it.", f"kiln serve {shlex.quote(str(outcome.bundle))}"
    return "It did not become the champion.", after_refusal(plan, outcome.figures, decision, outcome.bundle, run.logs)


def concluded(outcome: Outcome, result: Result) -> Result:
    """End a flow by its verdict. `result` is the outcome, or something that holds it."""
    _tell(outcome)
    if outcome.verdict is None:
        return result
    if outcome.verdict == "pass":
        became = f", and version {outcome.release.version} is the champion" if outcome.release else ""
        return ending(result, "Completed", f"It passed on {outcome.backend}{became}. Next: {outcome.next_step}")
    step = f" Next: {outcome.next_step}"
    message = _why(outcome)[: max(MAX_MESSAGE_CHARACTERS - len(step), 0)] + step
    state = "AwaitingApproval" if outcome.challenger else "Refused"
    return ending(result, state, message, alarming=not outcome.waits)


def _tell(outcome: Outcome) -> None:
    """In the log, which is what a run's page opens on."""
    reused = [name for name, stage in outcome.stages.items() if stage.cached]
    page = lasting_addresses(open_home()).mlflow_page(str(outcome.mlflow_experiment_id), str(outcome.mlflow_run_id))
    more = [("Reused", ", ".join(reused) or "nothing"), *([("MLflow", page)] if page else [])]
    if page and (version := outcome.release or outcome.challenger):
        more.append(("Version", f"{page.partition('#')[0]}#/models/{version.name}/versions/{version.version}"))
    get_run_logger().info("%s", without_secrets(summary(outcome, more=more)))


def ending(result: Result, state: str, message: str, *, alarming: bool = False) -> Result:
    """End a flow in a named state, which Prefect's list of runs shows. A caller gets `result` either way.

    So only a run that has no caller can end in red: Prefect raises for such a state.
    """
    message = message[:MAX_MESSAGE_CHARACTERS]
    if alarming and deployment.id and not flow_run.parent_flow_run_id:
        return cast(Result, Failed(name=state, message=message))
    return cast(Result, Completed(name=state, message=message, data=result))


def _why(outcome: Outcome) -> str:
    return f"The verdict is {outcome.verdict}: {'; '.join(outcome.reasons)}."

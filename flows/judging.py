"""The stages with which every flow that can move the champion ends."""

from typing import cast

from prefect.states import Completed

from kiln.flows.outcome import Outcome
from kiln.tasks.benchmark import Contestant, serve_and_benchmark
from kiln.tasks.dataset import Datasets
from kiln.tasks.gate import apply_gate
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.register import register_over
from kiln.tasks.report import report_path


def judge_and_promote(outcome: Outcome, plan: Plan, datasets: Datasets, original: Contestant, bundle: Bundle) -> None:
    """If another run moves the champion first, the candidate meets the new one."""
    while not outcome.release:
        outcome.figures = serve_and_benchmark(plan, datasets, original, bundle)
        decision = apply_gate(plan, bundle, outcome.figures, datasets)
        outcome.verdict, outcome.reasons, outcome.causes = decision.verdict, decision.reasons, list(decision.causes)
        outcome.report = report_path()
        if decision.verdict != "pass" or plan.recipe.until == "gate":
            return
        outcome.release = register_over(plan, bundle, outcome.figures.champion_version)


def concluded(outcome: Outcome) -> Outcome:
    """What a flow returns. Its caller gets the outcome either way, and Prefect's list of runs tells a refusal apart."""
    if outcome.verdict in (None, "pass"):
        return outcome
    return cast(Outcome, Completed(name="Refused", message=f"The verdict is {outcome.verdict}.", data=outcome))

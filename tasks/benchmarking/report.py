"""Publish a verdict: a report of one file in MLflow, and a summary on the run's page in Prefect."""

from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from kiln.core.drift.judgement import Drift, drift_table
from kiln.core.evaluation.gate import Decision
from kiln.core.evaluation.report import Report
from kiln.core.evaluation.tables import QUESTIONS
from kiln.core.numerics.devices import DEVICES
from kiln.core.planning.plan import Plan
from kiln.core.table import as_text
from kiln.serving.backends import BACKENDS
from kiln.serving.plan import ServePlan
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.runtime.tracked_run import TrackedRun


def report_path(run: TrackedRun) -> Path:
    return run.logs / "report.html"


def publish_report(run: TrackedRun, plan: Plan, serving: ServePlan, figures: Figures, decision: Decision) -> None:
    source, scheme = plan.model.source, plan.quant.scheme
    caveat = "" if BACKENDS[plan.backend].on_cards else ". These are not Gaudi figures."
    facts = {
        "Model": f"{source.model} at {source.commit}" if source.commit else source.model,
        "Recipe": f"{plan.recipe.quantization.preset}, {scheme.scale_method}, KV cache in {figures.kv_cache}",
        "Target": DEVICES[scheme.target].label,
        "Backend": f"{plan.backend}: {serving.engine.hardware}{caveat}",
        "Engine": serving.engine.software,
        "Champion": f"version {figures.champion_version}" if figures.champion_version else "none before this run",
        "Judged on": ("your own text" if serving.held_out.is_own else "the packaged texts")
        + f", in contexts of up to {serving.served_limit:,} tokens",
        **{text: decision.answer(question) for question, text in QUESTIONS.items()},
    }
    report = Report(plan.name, facts, figures.findings, decision, plan.recipe.gate, figures.examples)
    report.write_html(report_path(run))
    run.tracker.artifact(report_path(run))
    create_markdown_artifact(report.markdown(run.mlflow_page), "verdict", f"{plan.name}: {decision.verdict}")


def publish_recalibration(
    run: TrackedRun, action: str, reasons: list[str], drift: Drift | None, verdict: str | None
) -> None:
    tags = {"kiln.action": action, "kiln.reasons": "; ".join(reasons)}
    run.tracker.tags(tags | ({"kiln.verdict": verdict} if verdict else {}))
    lines = [f"# {action.capitalize()}: {verdict}" if verdict else f"# {action.capitalize()}", ""]
    lines += [f"- {as_text(line)}" for line in (*reasons, *(drift.notes if drift else ()))]
    if drift and drift.layers:
        lines += ["", (table := drift_table(drift)).title, "", table.markdown()]
    create_markdown_artifact("\n".join(lines), "recalibration", action)

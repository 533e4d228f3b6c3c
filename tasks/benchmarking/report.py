"""Publish a verdict: a report of one file in MLflow, and a summary on the run's page in Prefect."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from prefect.artifacts import create_markdown_artifact

from kiln.core.bundle.manifest import Bundle
from kiln.core.drift.judgement import Drift, drift_table
from kiln.core.evaluation.checks import Decision
from kiln.core.evaluation.findings import Findings
from kiln.core.evaluation.gate import limit_of
from kiln.core.evaluation.report import Report
from kiln.core.evaluation.tables import QUESTIONS
from kiln.core.numerics.devices import DEVICES
from kiln.core.planning.plan import Plan
from kiln.core.recipe import Schedule
from kiln.core.search.trial import SearchTrial, plot_trials, trials_table
from kiln.core.table import as_text
from kiln.serving.backends import BACKENDS
from kiln.serving.plan import ServePlan
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.runtime.tracked_run import TrackedRun


def report_path(run: TrackedRun) -> Path:
    return run.logs / "report.html"


def publish_report(
    run: TrackedRun,
    plan: Plan,
    serving: ServePlan,
    figures: Figures,
    decision: Decision,
    bundle: Bundle,
    result: str,
    next_step: str,
    trials: list[SearchTrial],
) -> None:
    source, scheme, findings = plan.model.source, plan.quant.scheme, figures.findings
    on_cards, held_out = BACKENDS[plan.backend].on_cards, serving.held_out
    text = f"your own text, {held_out.source.name}" if held_out.is_own else "the packaged texts"
    method = bundle.manifest.scale_method
    chosen = [f"which chose {trial.label}" for trial in trials if trial.chosen]
    made_by = ", ".join(filter(None, (plan.recipe.quantization.preset, *chosen, method)))
    made_by = made_by if bundle.manifest.recipe else "quantized by another tool"
    calibrated = bundle.manifest.data.samples
    facts = {
        "Model": ", merged into ".join(
            f"{one.model} at {one.commit}" if one.commit else one.model for one in (source, source.base) if one
        ),
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "Run": f"{run.tracker.run_id}, of the bundle {bundle.manifest.model_fingerprint[:12]}",
        "Recipe": f"{made_by}, KV cache in {figures.kv_cache}"
        + (f", calibrated on {calibrated:,} samples" if calibrated else ""),
        "Judged on": f"{findings.samples:,} rows of {text}, served up to {serving.served_limit:,} tokens",
        "Target": DEVICES[scheme.target].label,
        "Backend": f"{plan.backend}: {serving.engine.hardware}{'' if on_cards else '. These are not Gaudi figures.'}",
        "Engine": serving.engine.software,
        "Champion before": f"version {figures.champion_version}" if figures.champion_version else "none",
        **{text: decision.answer(question) for question, text in QUESTIONS.items()},
    }
    gains = _gains(plan, figures, bundle, on_cards=on_cards)
    report = Report(
        plan.name, facts, findings, decision, plan.recipe.gate, figures.examples, gains, result, next_step, on_cards
    )
    _publish(run, replace(report, moves_champion=plan.recipe.until != "gate"), decision, trials)


def publish_miss(
    run: TrackedRun,
    plan: Plan,
    findings: Findings,
    decision: Decision,
    result: str,
    next_step: str,
    trials: list[SearchTrial],
) -> None:
    """For a search in which nothing passed."""
    facts = {
        "Model": plan.model.source.model,
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "Run": run.tracker.run_id,
        "Judged on": f"{findings.samples:,} rows, by simulation. These are not Gaudi figures.",
        "Target": plan.quant.scheme.device.label,
    }
    report = Report(plan.name, facts, findings, decision, plan.recipe.gate, result=result, next_step=next_step)
    _publish(run, report, decision, trials)


def _publish(run: TrackedRun, report: Report, decision: Decision, trials: list[SearchTrial]) -> None:
    if trials:
        plot = plot_trials(trials, limit_of("max_kl", report.limits))
        report = replace(report, more_plots={"Size against KL": plot}, more_tables=[trials_table(trials)])
    run.logs.mkdir(parents=True, exist_ok=True)
    report.write_html(report_path(run))
    run.tracker.artifact(report_path(run))
    create_markdown_artifact(report.markdown(run.mlflow_page), "verdict", f"{report.title}: {decision.verdict}")


def _gains(plan: Plan, figures: Figures, bundle: Bundle, *, on_cards: bool) -> list[str]:
    estimate = plan.estimate
    weights = (
        name for name in bundle.manifest.files if name.endswith(".safetensors") and not name.startswith("ranks/")
    )
    size, card = sum((bundle.folder / name).stat().st_size for name in weights), DEVICES[plan.quant.scheme.target].label
    lines = [f"The weights take {size / 1e9:,.2f} GB, where the original's take {estimate.source_bytes / 1e9:,.2f} GB."]
    if (saved := estimate.source_bytes - size) > 0 and estimate.kv_bytes_per_token:
        lines.append(f"That frees room for about {saved // estimate.kv_bytes_per_token:,} more tokens of KV cache.")
    lines.append(f"On {card}: {estimate.saving}")
    if on_cards and figures.original and figures.candidate:
        ratio = figures.candidate.output_tokens_per_s / figures.original.output_tokens_per_s
        lines.append(f"On the mixed workload it writes {ratio:.2f} times as many tokens a second as the original.")
    return lines


def publish_recalibration(
    run: TrackedRun, action: str, reasons: list[str], drift: Drift | None, limits: Schedule, verdict: str | None
) -> None:
    tags = {"kiln.action": action, "kiln.reasons": "; ".join(reasons)}
    run.tracker.tags(tags | ({"kiln.verdict": verdict} if verdict else {}))
    lines = [f"# {action.capitalize()}: {verdict}" if verdict else f"# {action.capitalize()}", ""]
    lines += [f"- {as_text(line)}" for line in (*reasons, *(drift.notes if drift else ()))]
    if drift and drift.layers:
        lines += ["", (table := drift_table(drift, limits)).title, "", table.markdown()]
    create_markdown_artifact("\n".join(lines), "recalibration", action)

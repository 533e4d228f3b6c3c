"""Stage `gate`: judge the figures, look for the cause of a refusal, and note the verdict in the bundle."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

from kiln.core.bundle.kinds import kind_of
from kiln.core.bundle.manifest import MANIFEST, Bundle, Verification, check_replaceable, read_manifest
from kiln.core.bundle.output_folder import SUFFIX, candidate_folder, link_bundle, standing
from kiln.core.errors import KilnError
from kiln.core.evaluation.checks import Decision
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.diagnosis import inspect_bundle, read_symptoms
from kiln.core.evaluation.gaps import Question
from kiln.core.evaluation.gate import followed_limits, judge
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan
from kiln.serving.backends import backend_rank
from kiln.serving.flags import without_paths
from kiln.serving.plan import ServePlan
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.benchmarking.scale_check import check_scales
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun


@stage("gate")
def apply_gate(
    run: TrackedRun, plan: Plan, served: ServePlan, model: Model, bundle: Bundle, figures: Figures, datasets: Datasets
) -> tuple[Decision, Bundle]:
    """The decision, and the bundle whose manifest now has the verdict."""
    if read_manifest(bundle.folder).files != bundle.manifest.files:
        raise KilnError(f"{bundle.folder} was replaced while it was benchmarked. Give each run its own --output.")
    tracker, limits, serving = run.tracker, plan.recipe.gate, plan.recipe.serving
    decision = judge(figures.findings, limits, plan.backend)
    causes = []
    if kind_of(bundle.manifest).has_own_scales:
        source = model.checkpoint
        checks, faults = check_scales(run, plan, bundle, source, datasets)
        decision = replace(decision, checks=(*decision.checks, *checks))
        if any(check.subject not in ("speed", "engine", "load") and not check.passed for check in decision.checks):
            causes = inspect_bundle(bundle.folder, bundle.manifest, source, faults)
    causes += read_symptoms(figures.findings, decision, limits)
    decision = replace(decision, causes=tuple(causes))
    figures.findings.notes += followed_limits(decision, limits)
    verification = Verification(
        backend=plan.backend,
        engine=served.engine.software,
        verdict=decision.verdict,
        extra_flags=tuple(without_paths(serving.extra_flags)),
        buckets=serving.buckets and Path(serving.buckets).name,
        kv_cache=figures.kv_cache,
        max_model_len=served.served_limit,
        faithful=decision.answer("faithful"),
        by_generation=bool(figures.findings.generation),
        of_original=served.judges_original,
        checks=decision.records,
    )
    bundle = _with_verdict(bundle, verification, serving.parsers)
    tracker.artifact(bundle.folder / MANIFEST)
    tracker.tags({"kiln.bundle": str(bundle.folder), "kiln.judged_context": served.served_limit})
    tracker.tags({f"kiln.{question}": decision.answer(question) for question in get_args(Question)})
    texts = {"reasons": decision.reasons, "causes": decision.causes, "notes": figures.findings.notes}
    tracker.tags({"kiln.verdict": decision.verdict} | {f"kiln.{key}": "; ".join(lines) for key, lines in texts.items()})
    return decision, bundle


def _with_verdict(bundle: Bundle, verdict: Verification, parsers: dict[str, str]) -> Bundle:
    """Write the verdict. A release of the same files that passed before stays, unless this backend ranks higher."""
    folder, before = bundle.folder, bundle.manifest.verification
    nearer = backend_rank(verdict.backend) - backend_rank(before.backend) if before else 0
    is_spared = nearer < 0 or (nearer == 0 and bundle.spares_release)
    if is_spared and standing(before) > standing(verdict) and not folder.name.endswith(SUFFIX):
        check_replaceable(folder := candidate_folder(folder))
        link_bundle(bundle.folder, folder)
    launch = bundle.manifest.launch.model_copy(update=parsers)  # `kiln promote` may name them
    manifest = bundle.manifest.model_copy(update={"verification": verdict, "launch": launch})
    manifest.write(folder)
    return replace(bundle, folder=folder, manifest=manifest)

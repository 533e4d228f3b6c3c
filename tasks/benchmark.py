"""Stage `benchmark`: serve the original, the champion and the candidate with vLLM, and ask all the same over HTTP."""

import logging
from dataclasses import replace
from pathlib import Path

from kiln.core.bundle.compressed.weights import write_widened
from kiln.core.bundle.manifest import Bundle
from kiln.core.checkpoint.ledger import Ledger
from kiln.core.data.sources import Source
from kiln.core.disk.cache import input_key
from kiln.core.disk.stored import save_results
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.findings import FIXED, FRESH, Findings, Gap, logprob_gaps
from kiln.core.evaluation.metrics import flat_metrics, length_series
from kiln.core.evaluation.report import pick_examples
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.suite import compare_answers
from kiln.core.evaluation.task_scores import compare_tasks
from kiln.core.models.pinned import Model
from kiln.core.privacy import may_record
from kiln.serving.plan import ServePlan
from kiln.tasks.benchmarking.buckets import settle_buckets
from kiln.tasks.benchmarking.challenge import Challenge
from kiln.tasks.benchmarking.earlier_original import remember_answers
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.benchmarking.served_model import Contestant
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import SPEED_ARTIFACT, find_champion
from kiln.tasks.registry.failures import failure_gaps
from kiln.tasks.registry.versions import find_version
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

NO_TRAFFIC = Gap(
    "held-out traffic",
    "it was calibrated on traffic, and judged on none: there was too little, or this host cannot read schedule.traffic",
)
NO_LOGPROBS = Gap(
    "logprobs",
    "the engine gives no logprobs, so perplexity and KL were not judged; drop any flag against them, or upgrade",
)


def _covering(run: TrackedRun, plan: ServePlan, datasets: Datasets) -> ServePlan:
    """With the text that was drawn, and a served limit that takes the user's longest request, unless one is set.

    Nor does that limit fall below the champion's: clients rely on it, also after a week of short requests.
    """
    champion = find_version(run.tracker.client, plan.name)
    least = int(champion.tags.get(version_tags.JUDGED_CONTEXT, 0)) if champion else 0
    held_out = replace(plan.held_out, source=datasets.evaluation_source or plan.held_out.source)
    covered = replace(plan, held_out=held_out, longest_request=datasets.longest, least_context=least)
    if covered.served_limit > plan.served_limit:
        why = "the champion was" if covered.served_limit <= least else "your longest request needs"
        log.info(
            "Contexts are judged up to %d tokens, as %s. --max-model-len sets another limit.", covered.served_limit, why
        )
    elif datasets.longest >= covered.served_limit:
        log.warning("Your longest request is beyond the served limit, %d. Servers will refuse it.", plan.served_limit)
    return covered


def enter_original(
    run: TrackedRun, plan: ServePlan, model: Model, datasets: Datasets, data: Source | None
) -> Contestant:
    """Boots the original's server now, to load while other stages work, if that takes nothing they need."""
    assert datasets.evaluation, "a plan that serves has held-out text"
    plan, checkpoint = _covering(run, plan, datasets), model.checkpoint
    folder = _widened_copy(run, model) if checkpoint.is_fp8 and plan.backend == "cpu" else checkpoint.folder
    original = Contestant(
        run, "original", plan, datasets.evaluation, folder, model.weights_key, settle_buckets(run, plan, model, data)
    )
    # On Gaudi, measuring needs a card.
    if plan.backend == "cpu" and original.has_room() and (datasets.fresh or not original.entry.is_whole()):
        original.boot()
    return original


def _widened_copy(run: TrackedRun, model: Model) -> Path:
    """The CPU backend serves only one of the FP8 formats, so there an FP8 source competes as the BF16 it stands for."""

    def build(folder: Path) -> None:
        ledger = Ledger(folder, "")
        write_widened(model.checkpoint, ledger, run.progress)
        ledger.close()

    entry = run.entry("dequantized", input_key("dequantize", model.digests))
    entry.ensure(build)
    return entry.folder


@stage("benchmark")
def serve_and_benchmark(run: TrackedRun, datasets: Datasets, original: Contestant, bundle: Bundle) -> Figures:
    """One server works at a time: they would compete for cores, or for cards."""
    plan, engine, findings = original.plan, original.engine, Findings(gaps=list(datasets.gaps))
    run.tracker.tags({"kiln.backend": engine.backend, "kiln.engine": engine.software, "kiln.hardware": engine.hardware})
    held_out = {FIXED: datasets.evaluation, FRESH: datasets.fresh}
    suites = {name: original.suite(samples) for name, samples in held_out.items() if samples}

    before = {name: original.answers(suite) for name, suite in suites.items()}
    remember_answers(original, suites[FIXED], before[FIXED])
    task_scores = original.task_scores(plan.held_out.tasks) if plan.held_out.tasks else {}
    findings.speeds["original"] = original.speed()
    original.stop()

    candidate = original.like("candidate", bundle.folder, bundle.manifest.model_fingerprint)
    run.tracker.tags({"kiln.kv_cache": candidate.deployment.kv_cache})
    champion = find_champion(run, plan.name)
    challenge = Challenge(champion, candidate, bundle.manifest, findings) if champion else None
    findings.gaps += failure_gaps(run.tracker, plan.name, bundle.manifest, plan.backend)
    is_retest = champion and champion.is_bundle(bundle.manifest)
    if datasets.texts and datasets.texts.kind == "traffic" and not (datasets.fresh or is_retest):
        findings.gaps.append(NO_TRAFFIC)
    if challenge:
        challenge.hear_champion(original, suites)

    after = {name: candidate.answers(suite) for name, suite in suites.items()}
    findings.comparisons = {name: compare_answers(before[name], after[name], suites[name].top) for name in suites}
    lacks = [logprob_gaps(before[name], after[name]) or [NO_LOGPROBS] * after[name].lacks_logprobs for name in suites]
    findings.gaps += dict.fromkeys(gap for gaps in lacks for gap in gaps)
    if challenge:
        challenge.compare_quality(before, after)
    findings.tasks = (
        compare_tasks(task_scores, candidate.task_scores(plan.held_out.tasks)) if plan.held_out.tasks else []
    )
    findings.speeds["candidate"] = candidate.speed()
    if challenge:
        challenge.compare_speed()
    else:
        findings.notes.append("Speed has no baseline: there is no champion yet.")

    contestants = list(filter(None, (original, candidate, challenge.rival if challenge else None)))
    for contestant in contestants:
        contestant.stop()
    run.cached = not any(contestant.worked for contestant in contestants)
    _record(run, findings)
    return Figures(
        findings.comparisons[FIXED].quality,
        original.headline(findings.speeds["original"]),
        candidate.headline(findings.speeds["candidate"]),
        findings=findings,
        kv_cache=candidate.deployment.kv_cache,
        champion_version=champion.number if champion else None,
        examples=pick_examples(before[FIXED], after[FIXED])
        if may_record(plan.recipe, plan.held_out.source.name)
        else [],
    )


def _record(run: TrackedRun, findings: Findings) -> None:
    run.tracker.metrics(flat_metrics(findings))
    run.tracker.series(length_series(findings))
    folder = run.logs / Path(SPEED_ARTIFACT).parent
    save_results(run.logs / SPEED_ARTIFACT, SpeedRecord, findings.speeds["candidate"])
    save_results(folder / "findings.json", Findings, findings)
    run.tracker.artifact(folder, folder.name)

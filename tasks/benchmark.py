"""Stage `benchmark`: ask the original, the champion and the candidate the same, as a rule on servers of vLLM."""

import logging
from dataclasses import replace
from pathlib import Path

from kiln.core.bundle.compressed.weights import write_dequantized
from kiln.core.bundle.manifest import Bundle
from kiln.core.checkpoint.source import locate_model
from kiln.core.data.sources import Source
from kiln.core.disk.cache import input_key
from kiln.core.disk.ledger import Ledger
from kiln.core.disk.stored import save_results
from kiln.core.errors import InputError
from kiln.core.evaluation.chat_api import TEMPLATE
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.driver import run_benchmark
from kiln.core.evaluation.findings import FIXED, FRESH, Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.generation_defaults import default_faults, template_faults
from kiln.core.evaluation.metrics import flat_metrics, length_series
from kiln.core.evaluation.pictured import NOT_JUDGED
from kiln.core.evaluation.reference import choose_probes, reference_probes
from kiln.core.evaluation.report import pick_examples
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.text_tests import TextTests
from kiln.core.evaluation.tokenizer import load_tokenizer
from kiln.core.models.pinned import Model
from kiln.core.privacy import may_record
from kiln.serving.backends import BACKENDS
from kiln.serving.flags import flag_value
from kiln.serving.plan import ServePlan
from kiln.tasks.benchmarking.buckets import resolve_buckets
from kiln.tasks.benchmarking.challenge import Challenge
from kiln.tasks.benchmarking.earlier_original import remember_answers
from kiln.tasks.benchmarking.engine_check import check_engine
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.benchmarking.reference import ReferenceFinder
from kiln.tasks.benchmarking.served_model import ServedModel
from kiln.tasks.benchmarking.simulation import SimulatedOriginal, simulate
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import SPEED_ARTIFACT, Champion, find_champion
from kiln.tasks.registry.failures import failure_gaps
from kiln.tasks.registry.versions import find_version
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

Original = ServedModel | SimulatedOriginal
NO_TRAFFIC = Gap(
    "held-out traffic",
    "it was calibrated on traffic, and judged on none: there was too little, or this host cannot read schedule.traffic",
)


def _fit_to_data(run: TrackedRun, plan: ServePlan, datasets: Datasets) -> ServePlan:
    """The plan with the text that was drawn, and a served limit that takes the longest request, unless one is set.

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


def _check_takes_tools(plan: ServePlan, datasets: Datasets) -> None:
    """Refuse now, and not after hours of measuring, a release that would answer 400 to its own traffic."""
    serving, drawn = plan.recipe.serving, filter(None, (datasets.evaluation, datasets.fresh))
    requests = [chat.request for some in drawn for chat in some.chats.values()]
    requests += [case.request for case in plan.held_out.cases]
    has_parser = serving.tool_parser or flag_value(serving.extra_flags, "--tool-call-parser")
    if not (has_parser or plan.launcher) and any("tools" in request for request in requests):
        raise InputError(
            "Your chats or cases have tools, and vLLM refuses those without a parser. Name this model's with "
            "--tool-parser, such as hermes for Qwen, llama3_json for Llama 3, or mistral."
        )


def start_original(run: TrackedRun, plan: ServePlan, model: Model, datasets: Datasets, data: Source | None) -> Original:
    """The original, whose server boots now, to load while other stages work, if that takes nothing they need."""
    assert datasets.evaluation, "a plan that serves has held-out text"
    _check_takes_tools(plan, datasets)
    plan, folder = _fit_to_data(run, plan, datasets), model.checkpoint.folder
    if not BACKENDS[plan.backend].serves:
        return SimulatedOriginal(plan, model)
    if plan.dequantizes:
        folder = _dequantized_copy(run, model)
    buckets = resolve_buckets(run, plan, model, data)
    original = ServedModel(run, "original", plan, datasets.evaluation, folder, model.weights_key, buckets)
    # Cards are not held through hours of measuring, which may need one too.
    if not original.on_cards and original.has_room() and (datasets.fresh or not original.has_cached_answers):
        original.boot()
    return original


def _dequantized_copy(run: TrackedRun, model: Model) -> Path:
    """An FP8 source in BF16, which every engine loads as it is."""

    def build(folder: Path) -> None:
        ledger = Ledger(folder, "")
        write_dequantized(model.checkpoint, ledger, run.progress)
        ledger.close()

    entry = run.entry("dequantized", input_key("dequantize", model.digests))
    entry.ensure(build)
    return entry.folder


@stage("benchmark")
def benchmark_bundle(run: TrackedRun, datasets: Datasets, original: Original, bundle: Bundle) -> Figures:
    plan, engine, manifest = original.plan, original.plan.engine, bundle.manifest
    run.tracker.tags({"kiln.backend": engine.backend, "kiln.engine": engine.software, "kiln.hardware": engine.hardware})
    champion = find_champion(run, plan.name)
    gaps = [*datasets.gaps, *failure_gaps(run.tracker, plan.name, manifest, plan.backend)]
    gaps += default_faults(original.folder, bundle.folder)
    is_retest = champion and champion.is_bundle(manifest)
    if datasets.texts and datasets.texts.kind == "traffic" and not (datasets.fresh or is_retest):
        gaps.append(NO_TRAFFIC)
    if isinstance(original, ServedModel):
        figures = _serve_and_ask(run, datasets, original, bundle, champion, gaps)
    else:
        figures = simulate(run, datasets, original, bundle, champion, gaps)
    run.tracker.tags({"kiln.kv_cache": figures.kv_cache})
    _record(run, figures.findings)
    return figures


def _serve_and_ask(
    run: TrackedRun,
    datasets: Datasets,
    original: ServedModel,
    bundle: Bundle,
    champion: Champion | None,
    gaps: list[Gap],
) -> Figures:
    plan, manifest, held_out = original.plan, bundle.manifest, {FIXED: datasets.evaluation, FRESH: datasets.fresh}
    questions = {name: original.questions(samples) for name, samples in held_out.items() if samples}
    candidate = original.like("candidate", bundle.folder, manifest.model_fingerprint)
    challenge = Challenge(champion, original, candidate, manifest) if champion else None
    baseline = challenge.baseline() if challenge else None
    reference = ReferenceFinder(original)
    found = run_benchmark(
        candidate,
        None if plan.launcher else original,
        baseline,
        questions,
        TextTests(plan.held_out.tasks, plan.held_out.cases),
        plan.recipe.gate,
        find_reference=reference.find,
        gaps=[*(challenge.gaps if challenge else ()), *gaps],
        one_engine=True,
        context_limit=plan.served_limit,
        judges_speed=plan.judges_speed,
    )
    findings, suites = found.findings, found.suites
    before, after = found.original.get(FIXED), found.candidate[FIXED]
    if not any(gap.name == TEMPLATE for gap in findings.gaps):
        findings.gaps += template_faults(original.deployment.folder, bundle.folder, suites[FIXED].chats)
    if before:
        remember_answers(original, suites[FIXED], before)
    if plan.judges_original:
        findings.notes.insert(
            0,
            f"What was judged is the published checkpoint as the fork serves it, to one sequence of up to "
            f"{plan.served_limit} tokens. The bundle's own weights were not loaded.",
        )
    if plan.architecture.sees_images and not any(one.samples.with_images for one in questions.values()):
        findings.notes.append(NOT_JUDGED)
    champions = (challenge.served_champion, challenge.rival) if challenge else ()
    models = list(filter(None, (original, candidate, *champions, reference.served)))
    for model in models:
        model.stop()
    probes = reference_probes(found.graded) or (choose_probes(suites[FIXED], before) if before else [])
    check_engine(findings, original, probes, is_remote=reference.is_remote)
    run.cached = not (any(model.worked for model in models) or reference.is_remote)
    examples = []
    if before and may_record(plan.recipe, plan.held_out.source.name):
        examples = pick_examples(
            suites[FIXED], before, after, load_tokenizer(locate_model(str(original.deployment.folder)))
        )
    return Figures(
        findings.comparisons[FIXED].quality if FIXED in findings.comparisons else None,
        original.headline(findings.speeds["original"]) if before else None,
        candidate.headline(findings.speeds["candidate"]),
        findings=findings,
        kv_cache=candidate.deployment.kv_cache,
        champion_version=champion.number if champion else None,
        examples=examples,
    )


def _record(run: TrackedRun, findings: Findings) -> None:
    run.tracker.metrics(flat_metrics(findings))
    run.tracker.series(length_series(findings))
    run.tracker.tags({"kiln.speed_is_a_check": findings.is_speed_a_check})
    folder = run.logs / Path(SPEED_ARTIFACT).parent
    if "candidate" in findings.speeds:
        save_results(run.logs / SPEED_ARTIFACT, SpeedRecord, findings.speeds["candidate"])
    save_results(folder / "findings.json", Findings, findings)
    run.tracker.artifact(folder, folder.name)

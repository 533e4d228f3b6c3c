"""Stage `benchmark`: serve the original, the champion and the candidate with vLLM, and ask all the same over HTTP."""

from dataclasses import dataclass, field
from pathlib import Path

from kiln.core.checkpoint.ledger import Ledger
from kiln.core.errors import InputError
from kiln.core.evaluation.findings import FIXED, FRESH, Findings
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.metrics import flat_metrics, length_series
from kiln.core.evaluation.quality import Quality
from kiln.core.evaluation.report import Example, pick_examples
from kiln.core.evaluation.slowdown import SpeedRecord, why_not_comparable
from kiln.core.evaluation.speed import Speed
from kiln.core.evaluation.stored import save_results
from kiln.core.evaluation.suite import compare_answers, compare_with_champion
from kiln.core.evaluation.task_scores import compare_tasks
from kiln.core.quantization.weights import write_widened
from kiln.tasks.buckets import settle_buckets
from kiln.tasks.cache import input_key
from kiln.tasks.champion import SPEED_ARTIFACT, Champion, find_champion
from kiln.tasks.checkpoint import Model
from kiln.tasks.contestant import LOG_FILE as LOG_FILE
from kiln.tasks.contestant import RESULTS_FILE as RESULTS_FILE
from kiln.tasks.contestant import SERVER_OVERHEAD_BYTES as SERVER_OVERHEAD_BYTES
from kiln.tasks.contestant import Contestant as Contestant
from kiln.tasks.dataset import Datasets
from kiln.tasks.earlier_original import compare_with_earlier, remember_answers
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.run import current_run
from kiln.tasks.speed_trial import compare_speed
from kiln.tasks.stage import stage


@dataclass(frozen=True)
class Figures:
    """The headline figures, and all the findings behind them."""

    quality: Quality | None  # None if a server gives no logprobs
    original: Speed
    candidate: Speed
    findings: Findings = field(default_factory=Findings, compare=False)
    champion_version: int | None = field(default=None, compare=False)
    examples: list[Example] = field(default_factory=list, compare=False)


def enter_original(plan: Plan, model: Model, datasets: Datasets) -> Contestant | None:
    """Boots the original's server now, to load while other stages work, if that takes nothing they need."""
    if datasets.evaluation is None:
        return None
    checkpoint = model.checkpoint
    folder = _widened_copy(model) if checkpoint.is_fp8 and plan.backend == "cpu" else checkpoint.folder
    original = Contestant("original", plan, datasets.evaluation, folder, model.weights_key, settle_buckets(plan, model))
    # On Gaudi, measuring needs a card.
    if plan.backend == "cpu" and original.has_room() and (datasets.fresh or not original.entry.is_whole()):
        original.boot()
    return original


def _widened_copy(model: Model) -> Path:
    """The CPU backend serves only one of the FP8 formats, so there an FP8 source competes as the BF16 it stands for."""

    def build(folder: Path) -> None:
        ledger = Ledger(folder, "")
        write_widened(model.checkpoint, ledger, run.progress)
        ledger.close()

    run = current_run()
    entry = run.entry("widened", input_key(model.digests))
    entry.ensure(build)
    return entry.folder


@stage("benchmark")
def serve_and_benchmark(plan: Plan, datasets: Datasets, original: Contestant, bundle: Bundle) -> Figures:
    """One server works at a time: they would compete for cores, or for cards."""
    run, engine, findings = current_run(), original.engine, Findings()
    run.tracker.tags({"kiln.backend": engine.backend, "kiln.engine": engine.software, "kiln.hardware": engine.hardware})
    held_out = {FIXED: datasets.evaluation, FRESH: datasets.fresh}
    suites = {name: original.suite(samples) for name, samples in held_out.items() if samples}

    before = {name: original.answers(suite) for name, suite in suites.items()}
    remember_answers(original, suites[FIXED], before[FIXED])
    task_scores = original.task_scores(plan.tasks) if plan.tasks else {}
    findings.speeds["original"] = original.speed()
    original.stop()

    candidate = _enter("candidate", original, bundle.folder, bundle.manifest.model_fingerprint)
    champion = find_champion(plan.name)
    rival = _enter_champion(champion, candidate, bundle, findings)
    is_itself = rival is not None and rival.fingerprint == candidate.fingerprint and plan.recipe.benchmark.reuse
    reigning = {name: rival.answers(suite) for name, suite in suites.items()} if rival and not is_itself else {}
    if rival and not candidate.has_room():
        rival.stop()

    after = {name: candidate.answers(suite) for name, suite in suites.items()}
    findings.comparisons = {name: compare_answers(before[name], after[name], suites[name].top) for name in suites}
    for name, answers in reigning.items():
        common = before[name] if champion and champion.shares_original(bundle.manifest) else None
        if found := compare_with_champion(common, after[name], answers):
            findings.against_champion[name] = found
    baseline = champion.speed() if champion else None
    if baseline and baseline.backend == engine.backend and plan.recipe.gate.hold_to_earlier_engine:
        compare_with_earlier(findings, original, suites[FIXED], after[FIXED], baseline)
    if not findings.comparisons[FIXED].quality:
        findings.notes.append("A server offers no logprobs, so only generated tokens were compared.")
    findings.tasks = compare_tasks(task_scores, candidate.task_scores(plan.tasks)) if plan.tasks else []
    findings.speeds["candidate"] = candidate.speed()
    if baseline:
        _judge_speed(findings, candidate, baseline, rival, is_itself)
    else:
        lack = "the champion has no record of its speed" if champion else "there is no champion yet"
        findings.notes.append(f"Speed has no baseline: {lack}.")

    contestants = list(filter(None, (original, candidate, rival)))
    for contestant in contestants:
        contestant.stop()
    run.cached = not any(contestant.worked for contestant in contestants)
    _record(findings)
    shown = plan.recipe.data.log_example or plan.recipe.held_out[0].startswith("builtin:")
    return Figures(
        findings.comparisons[FIXED].quality,
        original.headline(findings.speeds["original"]),
        candidate.headline(findings.speeds["candidate"]),
        findings=findings,
        champion_version=champion.number if champion else None,
        examples=pick_examples(before[FIXED], after[FIXED]) if shown else [],
    )


def _enter(role: str, like: Contestant, folder: Path, fingerprint: str) -> Contestant:
    return Contestant(role, like.plan, like.samples, folder, fingerprint, like.buckets)


def _enter_champion(
    champion: Champion | None, candidate: Contestant, bundle: Bundle, findings: Findings
) -> Contestant | None:
    if champion is None:
        return None
    obstacle = champion.why_not_a_rival(bundle.manifest, candidate.plan.backend)
    if champion.manifest and not obstacle:
        try:
            return _enter("champion", candidate, champion.folder, champion.manifest.model_fingerprint)
        except InputError:
            obstacle = "it cannot be served at these parallel sizes"
    findings.notes.append(f"Quality is not comparable with the champion's: {obstacle}.")
    return None


def _judge_speed(
    findings: Findings, candidate: Contestant, baseline: SpeedRecord, rival: Contestant | None, is_itself: bool
) -> None:
    record = findings.speeds["candidate"]
    if difference := why_not_comparable(record, baseline):
        findings.notes.append(f"Speed is not comparable: {difference}.")
    elif is_itself and record.software == baseline.software:
        findings.notes.append("The candidate is the champion, on the engine on which it passed.")
    elif judge(findings, candidate.plan.recipe.gate).verdict == "fail":
        findings.notes.append("Speed was not set beside the champion's, since quality had failed.")
    else:
        compare_speed(findings, candidate, rival, baseline)


def _record(findings: Findings) -> None:
    run = current_run()
    run.tracker.metrics(flat_metrics(findings))
    run.tracker.series(length_series(findings))
    folder = run.logs / Path(SPEED_ARTIFACT).parent
    save_results(run.logs / SPEED_ARTIFACT, SpeedRecord, findings.speeds["candidate"])
    save_results(folder / "findings.json", Findings, findings)
    run.tracker.artifact(folder, folder.name)

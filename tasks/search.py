"""Stage `trial`, and the search of the preset `auto` that repeats it. Each trial is a child run."""

import logging
import shutil
import time
from dataclasses import dataclass, field, replace

from kiln.core.bundle.manifest import Bundle, read_manifest
from kiln.core.bundle.ranges import Ranges
from kiln.core.disk.files import fingerprint
from kiln.core.evaluation.checks import Check, Decision
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.findings import FIXED, Findings
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.metrics import flat_metrics
from kiln.core.evaluation.questions import Questions
from kiln.core.host.card_locks import hold_device
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan, with_scheme
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.overrides import Overrides
from kiln.core.search.composed import Composed
from kiln.core.search.ladder import Ladder
from kiln.core.search.space import Space
from kiln.core.search.trial import SearchTrial, trials_table
from kiln.core.simulation.benchmark import run_simulation
from kiln.tasks.benchmarking.simulator import as_simulated, open_simulator
from kiln.tasks.prepare import prepare_bundle
from kiln.tasks.runtime.listener import StageRecord
from kiln.tasks.runtime.run import Run, stage
from kiln.tasks.scales import ChosenScales, choose_scales
from kiln.tasks.sensitivity import rank_groups
from kiln.tasks.tune import tune_rounding

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    """The winner of a search, or its nearest miss."""

    plan: Plan
    scales: ChosenScales
    findings: Findings
    decision: Decision
    trials: list[SearchTrial]

    @property
    def passed(self) -> bool:
        return self.decision.verdict == "pass"

    @property
    def miss(self) -> str:
        return f"None of the {len(self.trials)} trial(s) passed. The nearest miss is {self.chosen.label}"

    @property
    def chosen(self) -> SearchTrial:
        return next(trial for trial in self.trials if trial.chosen)


@dataclass
class Search:
    run: Run
    plan: Plan
    model: Model
    datasets: Datasets
    ranges: Ranges
    champion: Bundle | None = None  # of the same source, which the winner must not be worse than
    _tried: list[Found] = field(default_factory=list)
    _tunings: dict[str, ChosenScales] = field(default_factory=dict)
    _damages: dict[str, dict[str, float]] = field(default_factory=dict)

    def find(self) -> Found:
        start, run = time.perf_counter(), self.run
        best = Ladder(self._space, self._damages_under, self._try).climb()
        place = next(at for at, one in enumerate(self._tried) if one.plan.quant.scheme == best.scheme)
        trials = [replace(one.trials[0], chosen=at == place) for at, one in enumerate(self._tried)]
        found = replace(self._tried[place], trials=trials)
        run.stages["search"] = StageRecord(round(time.perf_counter() - start, 3), False)
        run.tracker.metrics({"seconds/search": run.stages["search"].seconds, "search/trials": len(trials)})
        run.tracker.table("trials.json", trials_table(trials).by_column())
        scheme, chosen = best.scheme, found.chosen
        run.tracker.tags({"kiln.scale_method": chosen.scale_method or "none", "kiln.kv_cache": scheme.kv_cache})
        run.tracker.tags(
            {"kiln.winner": chosen.label if found.passed else "none", "kiln.winner_run": chosen.mlflow_run_id}
        )
        log.info("%s.", f"The choice is {chosen.label}" if found.passed else found.miss)
        return found

    def _try(self, scheme: Scheme) -> list[Check]:
        start, plan, space = time.perf_counter(), with_scheme(self.plan, scheme), self._space
        shares = space.shares(scheme)
        label = _label(scheme, shares)
        log.info("Trial %d: %s.", len(self._tried) + 1, label)
        with self.run.child(f"trial {len(self._tried) + 1}: {label}") as run:
            scales = self._scales(run, plan.quant)
            arguments = plan.quant, self.model, self.datasets.texts, self.ranges, scales
            folder = prepare_bundle(run, replace(plan, output=None), *arguments)
            is_new = not run.cached
            findings, decision = _simulate(run, self, Bundle(folder, read_manifest(folder)))
            # One copy of a large model is enough, and the winner's is soon written again.
            if is_new and (decision.verdict != "pass" or plan.output):
                shutil.rmtree(folder)
            quality, size = findings.comparisons[FIXED].quality, space.weight_bytes(scheme)
            assert quality and quality.kl is not None, "a simulation has every logprob"
            trial = SearchTrial(
                label,
                scheme.scale_method if scheme.needs_method else None,
                scheme.kv_cache,
                shares,
                size,
                size / (2 * plan.estimate.parameters),
                decision.verdict,
                *(quality.kl, quality.perplexity_ratio, quality.top1_agreement),
                reasons=[check.reason for check in decision.checks if not check.passed],
                seconds=round(time.perf_counter() - start, 3),
                mlflow_run_id=run.tracker.run_id,
            )
            _record(run, trial, findings)
        log.info("It has %.2f of the size of BF16 and a KL of %.4f: %s.", trial.size_ratio, trial.kl, trial.verdict)
        self._tried.append(Found(plan, scales, findings, decision, [trial]))
        return list(decision.checks)

    def _scales(self, run: Run, quant: QuantPlan) -> ChosenScales:
        """Each format is tuned once, on all modules. A trial takes from each what it has in that format."""
        scheme, whole = quant.scheme, self._space.static.modules
        chosen, parts = choose_scales(run, quant, self.model, self.ranges), []
        for name in sorted({scheme.exceptions.get(module, scheme.weight_format) for module in scheme.modules}):
            pure = replace(quant, scheme=replace(scheme, modules=whole, weight_format=name, exceptions={}))
            modules = frozenset(one for one in scheme.modules if scheme.format_of(one) == pure.scheme.format_of(one))
            parts.append((self._tuned(run, pure), modules))
        overrides = [(tuned.overrides, modules) for tuned, modules in parts if isinstance(tuned.overrides, Overrides)]
        is_whole = len(parts) == 1 and parts[0][1] == whole
        return replace(
            chosen,
            key=fingerprint(chosen.key, [tuned.tuning_key for tuned, _ in parts]),
            overrides=overrides[0][0] if is_whole else Composed(overrides, quant.architecture),
            moved_ranges={key: peak for tuned, _ in parts for key, peak in tuned.moved_ranges.items()},
        )

    def _tuned(self, run: Run, pure: QuantPlan) -> ChosenScales:
        if (key := _form_key(pure.scheme)) not in self._tunings:
            assert self.datasets.calibration
            chosen = choose_scales(run, pure, self.model, self.ranges)
            self._tunings[key] = tune_rounding(run, pure, self.model, self.datasets.calibration, self.ranges, chosen)
        return self._tunings[key]

    def _damages_under(self, scheme: Scheme) -> dict[str, float]:
        if (key := _form_key(scheme)) not in self._damages:
            assert self.datasets.calibration
            quant = replace(self.plan.quant, scheme=scheme)
            found = rank_groups(self.run, quant, self.model, self.datasets.calibration, self.ranges)
            self._damages[key] = {group.module: group.kl for group in found.groups}
        return self._damages[key]

    @property
    def _space(self) -> Space:
        assert self.plan.space
        return self.plan.space


@stage("trial")
def _simulate(run: Run, search: Search, bundle: Bundle) -> tuple[Findings, Decision]:
    recipe, limit, samples = search.plan.recipe, search.plan.estimate.demand.limit, search.datasets.search
    assert samples, "a plan that searches has text for it"
    simulator = open_simulator(run, recipe, search.model, limit)
    rival = as_simulated("champion", search.champion) if search.champion else None
    with hold_device(simulator.how.device):
        asked = {FIXED: Questions(samples, recipe.benchmark, limit)}
        findings, _ = run_simulation(simulator, as_simulated("candidate", bundle), rival, asked, recipe.gate)
    run.cached = not simulator.worked
    return findings, Decision(judge(findings, recipe.gate).checks)  # gaps are the gate's to find


def _record(run: Run, trial: SearchTrial, findings: Findings) -> None:
    sizes = {f"bundle/{name}_share": share for name, share in trial.shares.items()}
    run.tracker.metrics(flat_metrics(findings) | sizes | {"bundle/megabytes": trial.weight_bytes / 1e6})
    tags = {"backend": "simulated", "verdict": trial.verdict, "reasons": "; ".join(trial.reasons), "trial": trial.label}
    tags |= {"scale_method": trial.scale_method or "none", "kv_cache": trial.kv_cache}
    run.tracker.tags({f"kiln.{key}": value for key, value in tags.items()})


def _form_key(scheme: Scheme) -> str:
    return repr(next(iter(scheme.formats)))


def _label(scheme: Scheme, shares: dict[str, float]) -> str:
    names = {"fp8": f"{'dynamic' if scheme.method.dynamic else 'static'} FP8", "int4": "4 bits", "bf16": "BF16"}
    parts = [names[name] if share == 1 else f"{share:.0%} {names[name]}" for name, share in shares.items() if share]
    return f"{' + '.join(parts)}, {scheme.kv_cache.upper()} cache"

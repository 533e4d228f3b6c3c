"""Stages `trials` and `winner` of a sweep."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from prefect.artifacts import create_markdown_artifact

from kiln.core.choices import KvCache, ScaleMethodName, Verdict
from kiln.core.errors import InputError
from kiln.core.evaluation.findings import FIXED
from kiln.core.planning.plan import Plan
from kiln.core.planning.quantization import bundle_scheme
from kiln.core.presets import PresetName
from kiln.core.table import Table, as_text
from kiln.serving.plan import plugin_corrupts_cache
from kiln.tasks.benchmarking.figures import Figures
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

MAX_TRIALS = 64


@dataclass
class Trial:
    preset: PresetName
    scale_method: ScaleMethodName
    kv_cache: str
    problem: str | None = None  # why it was not tried, or did not finish
    mlflow_run_id: str | None = None
    verdict: Verdict | None = None
    waits: bool = False  # it is faithful, and would wait for approval
    kl: float | None = None
    perplexity_ratio: float | None = None
    output_tokens_per_s: float | None = None
    shortfall: float | None = None  # in place of the KL, if it was judged by generation

    @property
    def label(self) -> str:
        return f"{self.preset} {self.scale_method} kv-{self.kv_cache}"

    @property
    def settings(self) -> dict[str, object]:
        return {f"quantization.{key}": getattr(self, key) for key in ("preset", "scale_method", "kv_cache")}

    def note(
        self, run: TrackedRun, mlflow_run_id: str, verdict: Verdict | None, waits: bool, figures: Figures | None
    ) -> None:
        self.mlflow_run_id, self.verdict, self.waits = mlflow_run_id, verdict, waits
        run.tracker.client.update_run(mlflow_run_id, name=self.label)
        if figures and figures.candidate:
            self.output_tokens_per_s = figures.candidate.output_tokens_per_s
        if figures and figures.quality:
            self.kl, self.perplexity_ratio = figures.quality.kl, figures.quality.perplexity_ratio
        if figures and FIXED in figures.findings.generation:
            self.shortfall = figures.findings.generation[FIXED].alone.shortfall.value


@stage("trials")
def plan_trials(
    run: TrackedRun,
    plan: Plan,
    presets: Sequence[PresetName],
    methods: Sequence[ScaleMethodName],
    kv_caches: Sequence[KvCache],
) -> list[Trial]:
    """List the combinations.

    An empty list stands for the recipe's own choice. Combinations that come to the same are tried once.
    """
    quant, base, trials = plan.quant, plan.quant.config, {}
    choices: tuple[Sequence[str | None], ...] = (
        presets or [base.preset],
        methods or [base.scale_method],
        kv_caches or [base.kv_cache],
    )
    for preset, method, kv_cache in itertools.product(*choices):
        config = base.model_copy(update={"preset": preset, "scale_method": method, "kv_cache": kv_cache})
        trial = Trial(config.preset, config.chosen_method, config.kv_cache)
        try:
            if config.searches:
                raise InputError("The preset auto is a search of its own. Use `kiln run --preset auto`.")
            scheme = bundle_scheme(config, quant.scheme.target, quant.architecture, quant.layout, plugin_corrupts_cache)
            trial.kv_cache = scheme.kv_cache
        except InputError as error:
            trial.problem = str(error)
            log.warning("%s is left out. %s", trial.label, error)
        trials[trial.label] = trial
    if not 1 <= (count := sum(not trial.problem for trial in trials.values())) <= MAX_TRIALS:
        raise InputError(
            f"{count} of these combinations can be tried, and a sweep takes 1 to {MAX_TRIALS}. Change them."
        )
    return list(trials.values())


@stage("winner")
def name_winner(run: TrackedRun, name: str, trials: list[Trial]) -> Trial | None:
    tracker = run.tracker
    passed = [trial for trial in trials if trial.verdict == "pass"] or [trial for trial in trials if trial.waits]
    winner = min(
        passed, key=lambda trial: (trial.kl or trial.shortfall or 0, -(trial.output_tokens_per_s or 0)), default=None
    )
    tracker.tags({"kiln.winner": winner.label if winner else "none"})
    if winner:
        tracker.tags({"kiln.winner_run": winner.mlflow_run_id})
        tracker.client.set_tag(winner.mlflow_run_id, "kiln.won_sweep", "true")
    else:
        announce("no_winner", name, f"None of the sweep's {len(trials)} trials passed.", tracker.run_id)
    table = trials_table(trials)
    tracker.client.log_table(tracker.run_id, table.by_column(), "trials.json")
    headline = f"# The winner: {as_text(winner.label)}" if winner else "# No trial passed"
    create_markdown_artifact(f"{headline}\n\n{table.markdown()}", "sweep")
    return winner


def trials_table(trials: list[Trial]) -> Table:
    rows = [
        [
            trial.label,
            "needs approval" if trial.waits else trial.verdict or "no result",
            *("" if x is None else f"{x:.4g}" for x in (trial.kl, trial.perplexity_ratio, trial.output_tokens_per_s)),
            trial.mlflow_run_id or trial.problem or "",
        ]
        for trial in trials
    ]
    return Table("Trials", ["Trial", "Verdict", "KL", "Perplexity ratio", "Tokens/s", "MLflow run"], rows)

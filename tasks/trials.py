"""Stages `trials` and `winner` of a sweep."""

import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode
from uuid import UUID

from prefect import get_client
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
from kiln.tasks.servers.addresses import lasting_addresses

log = logging.getLogger(__name__)

MAX_TRIALS = 64
RULE = "Of the trials that pass, the one with the least KL wins. Speed only breaks a tie."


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
    reused: bool = False  # its figures are those of an earlier run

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
        tags = run.tracker.client.get_run(mlflow_run_id).data.tags
        self.reused = tags.get("kiln.cached.benchmark") == "true"
        with get_client(sync_client=True) as prefect:
            prefect.set_flow_run_name(UUID(tags["prefect.flow_run_id"]), self.label)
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
    create_markdown_artifact("\n\n".join([headline, RULE, table.markdown(), *_links(run, trials)]), "sweep")
    return winner


def _links(run: TrackedRun, trials: list[Trial]) -> list[str]:
    addresses, experiment = lasting_addresses(run.home), run.tracker.experiment_id
    runs = {trial.label: trial.mlflow_run_id for trial in trials if trial.mlflow_run_id}
    if not (run.mlflow_page and runs):
        return []
    query = urlencode({"runs": json.dumps([*runs.values()]), "experiments": json.dumps([experiment])}, quote_via=quote)
    pages = (f"- [{as_text(label)}]({addresses.mlflow_page(experiment, one)})" for label, one in runs.items())
    return [
        f"[Compare the trials in MLflow]({run.mlflow_page.partition('#')[0]}#/compare-runs?{query})",
        "\n".join(pages),
    ]


def trials_table(trials: list[Trial]) -> Table:
    rows = [
        [
            trial.label,
            "needs approval" if trial.waits else trial.verdict or "no result",
            *("" if x is None else f"{x:.4g}" for x in (trial.kl, trial.perplexity_ratio)),
            f"{trial.output_tokens_per_s:.4g}{', timed earlier' * trial.reused}" if trial.output_tokens_per_s else "",
            trial.mlflow_run_id or trial.problem or "",
        ]
        for trial in trials
    ]
    return Table("Trials", ["Trial", "Verdict", "KL", "Perplexity ratio", "Tokens/s", "MLflow run"], rows)

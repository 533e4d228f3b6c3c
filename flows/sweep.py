"""The flow `sweep`: try ways of quantizing over one measurement, and name the best."""

from dataclasses import dataclass

from prefect import flow

from kiln.core.choices import KvCache, ScaleMethodName
from kiln.core.errors import InputError, KilnError
from kiln.core.presets import PresetName
from kiln.core.recipe import Recipe, changed
from kiln.flows.judging import concluded, ending
from kiln.flows.outcome import Outcome
from kiln.flows.release import release
from kiln.tasks.plan import plan_run
from kiln.tasks.runtime.tracked_run import tracked_run
from kiln.tasks.trials import Trial, name_winner, plan_trials


@dataclass
class Sweep:
    mlflow_run_id: str
    trials: list[Trial]
    winner: Trial | None = None
    outcome: Outcome | None = None  # of the winner's release


@flow(name="sweep", persist_result=False)
def sweep(
    recipe: Recipe,
    presets: tuple[PresetName, ...] = ("intel", "tuned", "dynamic"),
    scale_methods: tuple[ScaleMethodName, ...] = (),
    kv_caches: tuple[KvCache, ...] = (),
    promote_winner: bool = False,
) -> Sweep:
    """Prepare and judge every combination as a child run. The one that passes with the least KL wins.

    Args:
        recipe: What all trials share.
        presets: How weights are rounded.
        scale_methods: Intel Neural Compressor's. None: the recipe's.
        kv_caches: Types of the KV cache. None: the recipe's.
        promote_winner: Make the winner the champion.
    """
    with tracked_run(recipe) as run:
        plan, _ = plan_run(run, changed(recipe, {"until": "plan"}))
        result = Sweep(run.tracker.run_id, plan_trials(run, plan, presets, scale_methods, kv_caches))
        for trial in (trial for trial in result.trials if not trial.problem):
            try:  # the first measures; the others find that in the cache
                outcome = release(
                    changed(recipe, trial.settings | {"until": "gate", "output": None, "hand_over": None})
                )
                trial.note(run, str(outcome.mlflow_run_id), outcome.verdict, outcome.waits, outcome.figures)
            except InputError:
                raise
            except KilnError as error:
                trial.problem = str(error)
        result.winner = name_winner(run, plan.name, result.trials)
        if not result.winner:
            return ending(result, "NoWinner", "No trial passed. The table of trials says why.", alarming=True)
        if promote_winner:
            result.outcome = release(changed(recipe, result.winner.settings | {"until": None}))
            return concluded(result.outcome, result)
        return ending(result, "Completed", f"The winner is {result.winner.label}, which passed with the least KL.")

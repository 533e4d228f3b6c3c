"""Make, verify and release bundles."""

from __future__ import annotations

from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln.api.session import begin, callers_mlflow, check, session
from kiln.api.settings import RecipeLike, load_recipe, recipe_keys
from kiln.core.errors import InputError, KilnError
from kiln.core.recipe import Recipe, changed
from kiln.flows.outcome import Outcome, begin_outcome

if TYPE_CHECKING:
    from kiln.core.bundle.manifest import Manifest

StrPath = str | PathLike[str]


def quantize(
    model: StrPath, *, output: StrPath, data: Any = None, recipe: RecipeLike | None = None, **settings: Any
) -> Outcome:
    """Write a verified bundle to `output`, with no server, no gate and no record in Prefect or MLflow.

    `data` is a file, a folder, a dataset id, a list of strings or chats, or a `datasets.Dataset`. None is the recipe's,
    or the packaged texts. `settings` are as in `load_recipe`.
    """
    given = {"model": model, "output": output, "until": "prepare"} | ({} if data is None else {"data": data})
    loaded, home = load_recipe(recipe, settings | given), begin()
    if loaded.workers > 1:
        raise InputError("Several workers need Prefect. Set workers to 1, or call `release` with until='prepare'.")
    from kiln.core.bundle.output_folder import holds_release
    from kiln.core.planning.inputs import find_inputs
    from kiln.tasks.locating import locate

    inputs = find_inputs(loaded, locate)
    if inputs.output and holds_release(inputs.output):
        raise InputError(f"{output} holds a bundle that has passed the gate. Choose another folder, or use `release`.")
    from kiln.flows.building import find_ranges, find_scheme
    from kiln.serving.plan import served_limit
    from kiln.tasks.checkpoint import fetch_checkpoint
    from kiln.tasks.dataset import draw_datasets
    from kiln.tasks.plan import plan_run
    from kiln.tasks.prepare import prepare_bundle, verify_prepared
    from kiln.tasks.runtime.recorder import Recorder
    from kiln.tasks.runtime.run import Run

    with ExitStack() as resources:
        run = Run(home, Recorder(), resources)
        plan, _ = plan_run(run, loaded, inputs)
        outcome = begin_outcome(run, plan, None)
        pinned = fetch_checkpoint(run, plan.model)
        datasets = draw_datasets(run, plan, pinned)
        pinned = pinned.served_at(served_limit(plan, datasets.longest))
        ranges = find_ranges(run, plan.quant, pinned, datasets.calibration)
        plan, scales, found = find_scheme(run, plan, pinned, datasets, ranges)
        outcome.estimate, outcome.trials = plan.estimate, found.trials if found else []
        if found and not found.passed:
            raise KilnError(f"{found.miss}: {'; '.join(found.decision.reasons)}.")
        outcome.bundle = prepare_bundle(run, plan, plan.quant, pinned, datasets.texts, ranges, scales)
        outcome.note_bundle(verify_prepared(run, outcome.bundle, scales))
        return outcome


def release(recipe: RecipeLike | None = None, **settings: Any) -> Outcome:
    """Quantize a model, judge it beside the original, and register it if it passes, as `kiln run` does.

    A refusal by the gate is no error: see `Outcome.passed` and `Outcome.reasons`. Within a Prefect flow this is a
    subflow, and within an MLflow run a child run. `settings` are as in `load_recipe`.
    """
    loaded = load_recipe(recipe, settings)
    check(loaded)
    with session():
        from kiln.flows.release import release

        return release(loaded)


def calibrate(
    model: StrPath,
    *,
    output: StrPath,
    data: Any = None,
    unified_size: int | None = None,
    recipe: RecipeLike | None = None,
    **settings: Any,
) -> Outcome:
    """Measure a model, and write Intel Neural Compressor's files below `output`, as `kiln calibrate` does.

    They are for `tp` cards, and for `unified_size` cards too if that is given. `Outcome.tree` is their folder.
    """
    given = {"model": model, "until": "measure"} | ({} if data is None else {"data": data})
    loaded, folder = load_recipe(recipe, settings | given), Path(output)
    plan = check(loaded)
    from kiln.core.inc.family_defaults import family_defaults
    from kiln.core.planning.inc_tree import locate_tree

    is_open = loaded.serving.tp > 1 and "expert_parallel" not in loaded.serving.model_fields_set
    if is_open and family_defaults(plan.model.architecture).expert_parallel and plan.model.architecture.experts:
        plan = check(loaded := changed(loaded, {"serving.expert_parallel": True}))
    locate_tree(plan, folder, unified_size)
    with session():
        from kiln.flows.calibrate import calibrate

        return calibrate(loaded, folder, unified_size)


def promote(bundle: StrPath, recipe: RecipeLike | None = None, **settings: Any) -> Outcome:
    """Judge a prepared bundle, given as a folder or a `models:/` address, and register it if it passes.

    The recipe and the settings say how it is served and judged. What made the bundle comes from its manifest.
    """
    begin()
    with callers_mlflow():
        from kiln.tasks.bundle import find_prepared, inputs_to_judge

        prepared = find_prepared(fspath(bundle))
        if isinstance(recipe, Recipe):
            loaded = load_recipe(recipe, settings)
        else:  # which may leave the model to the bundle
            keys = recipe_keys(settings, Recipe(model=fspath(bundle)))
            loaded = prepared.recipe_from(Path(recipe).expanduser() if recipe else None, keys)
        inputs = inputs_to_judge(prepared.resolve(loaded))
    check(inputs.recipe, inputs)
    with session():
        from kiln.flows.promote import promote

        return promote(fspath(bundle), loaded)


def verify(bundle: StrPath) -> Manifest:
    """Check a bundle's hashes, completeness and scales. Return its manifest, or raise `UnsoundBundle`."""
    from kiln.core.bundle.manifest import read_manifest

    read_manifest(folder := Path(bundle).expanduser())  # before torch is loaded
    from kiln.core.bundle.verify import verify_bundle

    return verify_bundle(folder)

"""Look after what has been released: drift, recalibration, sweeps, and moving the champion by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from kiln.api.session import begin, check, session
from kiln.core.choices import KvCache, ScaleMethodName
from kiln.core.errors import InputError
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.presets import PresetName
from kiln.core.recipe import Recipe, Schedule, changed
from kiln.tasks.runtime.listener import LISTENER

if TYPE_CHECKING:
    from kiln.core.drift.judgement import Drift
    from kiln.core.drift.traffic import Traffic
    from kiln.flows.recalibrate import Recalibration
    from kiln.flows.sweep import Sweep
    from kiln.tasks.registry.approval import Approval


def find_drift(model: str, overrides: Mapping[str, Any]) -> tuple[Schedule, Traffic, Drift | None]:
    """Measure traffic against a bundle's scales. The drift is None if there are too few requests.

    `model` is a name in the registry, a `models:/` address, a bundle, or a recipe's file.
    """
    given, home, progress = Path(model).expanduser(), begin(), LISTENER.get().progress
    recipe = load_recipe(given if given.is_file() else None, overrides, Recipe(model=model))
    schedule, name = recipe.schedule, recipe.name if given.is_file() else model
    if not (schedule.traffic and name):
        raise InputError("Drift needs a model's name and its traffic. Give --traffic, or a recipe with both.")
    from kiln.core.bundle.origins import traffic_folder
    from kiln.core.drift.logs import check_traffic
    from kiln.core.drift.traffic import read_traffic

    check_traffic(schedule.traffic)
    from kiln.core.drift.check import check_drift
    from kiln.core.host.accelerators import choose_device
    from kiln.tasks.registry.versions import fetch_bundle

    if not name.startswith("models:"):
        name = f"models:/{name}" if set("/@") & set(name) else f"models:/{name}@champion"
    bundle = given if given.is_dir() else fetch_bundle(home, name)[1]
    least, most = schedule.min_requests, max(schedule.drift_samples, schedule.min_requests)
    traffic = read_traffic(
        schedule.traffic, schedule.window_hours, most, traffic_folder(home), progress=progress, least=least
    )
    if len(traffic.rows) < least:
        return schedule, traffic, None
    device = choose_device(recipe.measure.device)
    return schedule, traffic, check_drift(home, bundle, traffic.rows, recipe, device, progress)


def recalibrate(recipe: Recipe, *, force: bool = False) -> Recalibration:
    from kiln.core.drift.logs import check_traffic

    if not recipe.schedule.traffic:
        raise InputError("The recipe has no schedule.traffic. Add it, or give --traffic.")
    check_traffic(recipe.schedule.traffic)
    check(changed(recipe, {"until": "plan"}))
    with session():
        from kiln.flows.recalibrate import recalibrate

        return recalibrate(recipe, force)


def sweep(
    recipe: Recipe, presets: Sequence[str], scale_methods: Sequence[str], kv_caches: Sequence[str], *, promote: bool
) -> tuple[Sweep, str]:
    """Returns the backend too, which the trials' speeds are from."""
    given = {"presets": (presets, PresetName), "scale-methods": (scale_methods, ScaleMethodName)}
    lists: list[Any] = []
    for flag, (names, kind) in (given | {"kv-caches": (kv_caches, KvCache)}).items():
        lists.append(tuple(name.lower() for name in names))
        if unknown := sorted(set(lists[-1]) - set(get_args(kind))):
            raise InputError(f"--{flag} has {unknown[0]}. Choose among: {', '.join(get_args(kind))}.")
    plan = check(changed(recipe, {"until": "gate"}))
    with session():
        from kiln.flows.sweep import sweep

        return sweep(recipe, lists[0], lists[1], lists[2], promote), plan.backend


def approve(name: str, reason: str, approver: str | None = None, version: int | None = None) -> Approval:
    with session(runs_stages=False) as home:
        from kiln.tasks.registry.approval import approve_version
        from kiln.tasks.registry.by_hand import this_user
        from kiln.tasks.runtime.notifications import announce

        done = approve_version(home, name, reason, approver or this_user(), version)
        announce("approved", done.name, done.message, done.mlflow_run_id)
        return done


def announce_rollback(name: str, message: str, reason: str | None) -> None:
    """A step of its own, since a rollback must not wait for Prefect, or fail with it."""
    with session(runs_stages=False):
        from kiln.tasks.runtime.notifications import announce

        announce("rolled_back", name, f"{message} Reason: {reason}" if reason else message, None)

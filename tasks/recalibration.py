"""Stages `review` and `drift`: is there a reason for a new release?"""

import logging
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from kiln.core.bundle.manifest import Manifest
from kiln.core.bundle.origins import find_origin, kind_of_text
from kiln.core.data.options import absolute_source
from kiln.core.disk.files import fingerprint
from kiln.core.disk.home import Home
from kiln.core.drift.check import check_drift, remember_fit
from kiln.core.drift.judgement import Drift, LayerDrift
from kiln.core.drift.traffic import Traffic
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan
from kiln.core.recipe import Recipe
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import Champion, find_champion
from kiln.tasks.registry.holds import standing_rollback
from kiln.tasks.registry.stored_bundle import is_stored_whole
from kiln.tasks.registry.versions import Release
from kiln.tasks.retest import retest_reasons
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

_NOT_DECIDING = ("data.column", "data.log_example", "measure.device", "measure.batch_size", "measure.recordings")


@dataclass(frozen=True)
class Review:
    champion: Champion | None
    release_for: list[str]
    retest_for: list[str]
    held_by: str | None = None


@stage("review")
def review_champion(run: TrackedRun, plan: Plan, model: Model, recipe: Recipe) -> Review:
    """Find every reason that needs no measuring. `recipe` is as it was given; the plan's stops early."""
    if not (champion := find_champion(run, plan.name)):
        return Review(None, ["there is no champion yet"], [])
    if champion.manifest is None or not is_stored_whole(run.home, champion.version):
        return Review(champion, ["the champion's copy in the registry is damaged"], [])
    release_for, tags = [], champion.version.tags
    if champion.manifest.source.files != model.digests:
        commit = plan.model.source.commit
        release_for.append("the checkpoint has changed" + (f", to revision {commit}" if commit else ""))
    keys = _changed_keys(run.home, champion.manifest, plan, tags.get(version_tags.BASE_DATA))
    if keys and tags.get(version_tags.RECIPE) != _recipe_key(plan):
        release_for.append(f"the recipe has changed: {', '.join(keys)}")
    retest_for = [] if recipe.hand_over else retest_reasons(plan, tags)
    undone = standing_rollback(run.tracker.client, plan.name)
    return Review(champion, release_for, retest_for, undone and f"version {undone.version} was rolled back")


@stage("drift")
def measure_drift(run: TrackedRun, plan: Plan, champion: Champion, traffic: Traffic) -> Drift:
    if champion.folder is None:
        return Drift(0, [], ["the champion's copy in the registry is damaged"], [])
    drift = check_drift(run.home, champion.folder, traffic.rows, plan.recipe, plan.quant.device, run.progress)
    for note in drift.notes:
        log.info("%s", note)
    names = [column.name for column in fields(LayerDrift) if column.name != "layer"]
    series = {
        name: {row.layer: figure for row in drift.layers if (figure := getattr(row, name)) is not None}
        for name in names
    }
    run.tracker.series({f"drift/{name}_by_layer": values for name, values in series.items()})
    worst = {name: (min if name == "headroom" else max)(values.values()) for name, values in series.items() if values}
    run.tracker.metrics({f"drift/{name}": value for name, value in worst.items()})
    run.tracker.client.log_dict(run.tracker.run_id, asdict(drift), "drift.json")
    return drift


def remember_release(
    run: TrackedRun, plan: Plan, bundle: Path, version: Release | None, traffic: Traffic | None
) -> None:
    """Note the recipe and the traffic, so that they are no reason next time."""
    for tag, value in ((version_tags.BASE_DATA, plan.recipe.data.source), (version_tags.RECIPE, _recipe_key(plan))):
        if version:
            run.tracker.client.set_model_version_tag(plan.name, str(version.version), tag, value)
    remember_fit(run.home, bundle, traffic.rows if traffic else None, plan.recipe, plan.quant.device, run.progress)


def _recipe_key(plan: Plan) -> str:
    return fingerprint(
        plan.recipe.model_dump(mode="json", include={"data", "measure", "quantization", "serving"}),
        plan.quant.scheme.target,
    )


def _changed_keys(home: Home, manifest: Manifest, plan: Plan, base_data: str | None) -> list[str]:
    """The changed keys, of those that decide a bundle. Another copy of traffic counts as no change."""
    then = {
        f"{section}.{key}": value
        for section in ("data", "measure", "quantization")
        for key, value in manifest.recipe.get(section, {}).items()
    }
    then |= {f"serving.{key}": value for key, value in manifest.launch.model_dump(exclude={"kv_cache"}).items()}
    now = plan.recipe.flat() | {"target": plan.quant.scheme.target}
    source = base_data or find_origin(home, manifest).data
    is_known = source and kind_of_text(home, source) != "traffic"
    now["data.source"] = absolute_source(now["data.source"])
    then |= {"target": manifest.target, "data.source": absolute_source(str(source)) if is_known else now["data.source"]}
    return [key for key, value in then.items() if key not in _NOT_DECIDING and now.get(key, value) != value]

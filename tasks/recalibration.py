"""Stages `traffic`, `review` and `drift`: is there a reason for a new release, and on which text would it be made?"""

import itertools
import logging
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from kiln.core.calibration.datasets.rows import Row
from kiln.core.calibration.datasets.sampling import MIN_CLIP_CHARACTERS, Lottery
from kiln.core.checkpoint.manifest import Manifest
from kiln.core.drift.judgement import Drift, LayerDrift
from kiln.core.drift.traffic import Traffic, read_traffic, write_rows
from kiln.core.errors import InputError
from kiln.core.files import fingerprint
from kiln.core.recipe import Recipe, changed
from kiln.tasks.champion import Champion, find_champion
from kiln.tasks.checkpoint import Model
from kiln.tasks.drift_check import check_drift, remember_fit, traffic_folder
from kiln.tasks.plan import Plan
from kiln.tasks.registry import BASE_DATA_TAG, RECIPE_TAG
from kiln.tasks.retesting import retest_reasons
from kiln.tasks.rollback import standing_rollback
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

log = logging.getLogger(__name__)

TRAFFIC_SHARE = 0.75  # of the calibration samples; the recipe's own data keeps the earlier ranges covered
_NOT_DECIDING = ("data.column", "data.log_example", "measure.device", "measure.batch_size", "measure.recordings")


@dataclass(frozen=True)
class Review:
    champion: Champion | None
    release_for: list[str]
    retest_for: list[str]
    held_by: str | None = None


@stage("traffic")
def collect_traffic(plan: Plan) -> Traffic | None:
    """None if there is too little to go by."""
    run, recipe, schedule = current_run(), plan.recipe, plan.recipe.schedule
    if not schedule.traffic:
        raise InputError("Recalibrating needs schedule.traffic: a folder or an s3:// prefix of request logs.")
    most = max(recipe.data.samples, recipe.benchmark.samples, schedule.drift_samples, schedule.min_requests)
    traffic = read_traffic(
        schedule.traffic, schedule.window_hours, most, traffic_folder(run.home), progress=run.progress
    )
    for note in traffic.notes:
        log.warning("%s", note)
    run.tracker.metrics({f"traffic/{key}": getattr(traffic, key) for key in ("files", "requests", "unreadable")})
    log.info("%d requests in %d log(s) from the last %g hours.", traffic.requests, traffic.files, schedule.window_hours)
    run.tracker.tags({"kiln.traffic_notes": " ".join(traffic.notes)})
    return traffic if len(traffic.rows) >= schedule.min_requests else None


@stage("review")
def review_champion(plan: Plan, model: Model, recipe: Recipe) -> Review:
    """Every reason that needs no measuring. `recipe` is as it was given; the plan's stops early."""
    if not (champion := find_champion(plan.name)):
        return Review(None, ["there is no champion yet"], [])
    if champion.manifest is None:
        return Review(champion, ["the champion's copy in the registry is damaged"], [])
    release_for, tags = [], champion.version.tags
    if champion.manifest.source.files != model.digests:
        release_for.append(
            "the checkpoint has changed" + f", to revision {plan.source.commit}" * bool(plan.source.commit)
        )
    keys = _changed_keys(champion.manifest, plan, tags.get(BASE_DATA_TAG))
    if keys and tags.get(RECIPE_TAG) != _recipe_key(plan):
        release_for.append(f"the recipe has changed: {', '.join(keys)}")
    retest_for = [] if recipe.hand_over else retest_reasons(plan, tags)
    undone = standing_rollback(current_run().tracker.client, plan.name)
    return Review(champion, release_for, retest_for, undone and f"version {undone.version} was rolled back")


@stage("drift")
def measure_drift(plan: Plan, champion: Champion, traffic: Traffic) -> Drift:
    run = current_run()
    drift = check_drift(run.home, champion.folder, traffic.rows, plan.recipe.schedule, plan.device, run.progress)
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


def with_traffic(plan: Plan, recipe: Recipe, traffic: Traffic | None) -> Recipe:
    """The recipe of a release or retest: calibrated on traffic, and judged on other traffic beside the fixed set."""
    values: dict[str, object] = {"name": plan.name, "data.log_example": recipe.schedule.log_text}
    if traffic is None:
        return changed(recipe, values)
    rows = traffic.calibration[: max(1, int(TRAFFIC_SHARE * recipe.data.samples))]
    own = _own_rows(plan, recipe.data.samples - len(rows))
    rows = traffic.calibration[: recipe.data.samples - len(own)] + own
    sides = {"data.source": rows, "benchmark.fresh_source": traffic.held_out[: recipe.benchmark.samples]}
    if recipe.hand_over or len(traffic.held_out) < 2:
        log.warning("No traffic is held out: there is too little, or it would have to leave this host.")
        del sides["benchmark.fresh_source"]
    for key, side in sides.items():
        path = traffic_folder(current_run().home) / f"{fingerprint(ascii(side))[:32]}.jsonl"
        write_rows(path, side)
        values[key] = str(path)
    values |= {"data.column": None, "measure.recordings": None}
    if recipe.measure.recordings:  # they implied a preset, which stays
        values["quantization.preset"] = plan.recipe.quantization.preset
    return changed(recipe, values)


def remember_release(plan: Plan, version: int, traffic: Traffic | None) -> None:
    """So that the same recipe and the same traffic are no reason next time, even if they left the bundle as it was."""
    run = current_run()
    for tag, value in ((BASE_DATA_TAG, plan.recipe.data.source), (RECIPE_TAG, _recipe_key(plan))):
        run.tracker.client.set_model_version_tag(plan.name, str(version), tag, value)
    if (champion := find_champion(plan.name)) and champion.manifest and champion.number == version:
        rows = traffic.rows if traffic else None
        remember_fit(run.home, champion.folder, rows, plan.recipe.schedule, plan.device, run.progress)


def _recipe_key(plan: Plan) -> str:
    return fingerprint(
        plan.recipe.model_dump(mode="json", include={"data", "measure", "quantization", "serving"}), plan.scheme.target
    )


def _own_rows(plan: Plan, count: int) -> list[Row]:
    if not (plan.data and count):
        return []
    data = plan.recipe.data
    lottery = Lottery(plan.data, data.column, data.seed, count, MIN_CLIP_CHARACTERS * 16, current_run().progress)
    return [candidate.row for candidate in itertools.islice(lottery, count)]


def _changed_keys(manifest: Manifest, plan: Plan, base_data: str | None) -> list[str]:
    """Among those that decide a bundle. Traffic's copies are named for their content, and count as no change."""
    then = {
        f"{section}.{key}": value
        for section in ("data", "measure", "quantization")
        for key, value in manifest.recipe.get(section, {}).items()
    }
    then |= {f"serving.{key}": value for key, value in manifest.launch.model_dump(exclude={"kv_cache"}).items()}
    now = plan.recipe.flat() | {"target": plan.scheme.target}
    from_traffic = Path(then.get("data.source", "")).parent == traffic_folder(current_run().home)
    then |= {"target": manifest.target, "data.source": base_data or (now if from_traffic else then).get("data.source")}
    return [key for key, value in then.items() if key not in _NOT_DECIDING and now.get(key, value) != value]

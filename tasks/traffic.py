"""Stage `traffic`, and the recipes that calibrate on it and are judged on it."""

import itertools
import logging

from kiln.core.bundle.origins import traffic_folder
from kiln.core.data.chats import Row
from kiln.core.data.rendering import MIN_CLIP_CHARACTERS
from kiln.core.data.sampling import Lottery
from kiln.core.data.shapes import as_record
from kiln.core.disk.files import fingerprint
from kiln.core.drift.traffic import Traffic, read_traffic, write_rows
from kiln.core.errors import InputError
from kiln.core.planning.plan import Plan
from kiln.core.recipe import Recipe, changed, is_packaged
from kiln.tasks.dataset import LEAST_HELD_OUT, rows_to_calibrate_on
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

TRAFFIC_SHARE = 0.75  # of the calibration samples; the recipe's own data keeps the earlier ranges covered


@stage("traffic")
def collect_traffic(run: TrackedRun, recipe: Recipe) -> Traffic | None:
    """Read the fresh requests. None if there is too little to go by."""
    schedule = recipe.schedule
    if not schedule.traffic:
        raise InputError("Recalibrating needs schedule.traffic: a folder or an s3:// prefix of request logs.")
    most = max(recipe.data.drawn, recipe.benchmark.samples, schedule.drift_samples, schedule.min_requests)
    traffic = read_traffic(
        schedule.traffic,
        schedule.window_hours,
        most,
        traffic_folder(run.home),
        progress=run.progress,
        least=schedule.min_requests,
    )
    for note in traffic.notes:
        log.warning("%s", note)
    run.tracker.metrics(
        {f"traffic/{key}": getattr(traffic, key) for key in ("files", "requests", "unreadable", "other_calls")}
    )
    log.info("%d requests in %d log(s) from the last %g hours.", traffic.requests, traffic.files, schedule.window_hours)
    run.tracker.tags({"kiln.traffic_notes": " ".join(traffic.notes)})
    return traffic if len(traffic.rows) >= schedule.min_requests else None


def calibrated_on(run: TrackedRun, traffic: Traffic | None, plan: Plan, recipe: Recipe) -> Recipe:
    """The recipe of a release: calibrated on traffic, and judged on other traffic beside the fixed set."""
    recipe = judged_on(run, traffic, changed(recipe, {"name": plan.name}))
    if traffic is None or not traffic.calibration:
        return recipe
    rows = traffic.calibration[: max(1, int(TRAFFIC_SHARE * recipe.data.drawn))]
    own = _own_rows(run, plan, recipe.data.drawn - len(rows))
    source = _saved(run, traffic.calibration[: recipe.data.drawn - len(own)] + own)
    values: dict[str, object] = {"data.source": source, "data.column": None, "measure.recordings": None}
    if recipe.measure.recordings:  # they implied a preset, which stays
        values["quantization.preset"] = plan.recipe.quantization.preset
    return changed(recipe, values)


def judged_on(run: TrackedRun, traffic: Traffic | None, recipe: Recipe) -> Recipe:
    """Add held-out traffic to the recipe, unless it is handed over: the serving pool reads traffic itself."""
    values: dict[str, object] = {"data.log_example": recipe.schedule.log_text}
    values |= zip(("benchmark.source", "benchmark.column"), recipe.held_out, strict=True)
    if traffic and len(traffic.held_out) >= LEAST_HELD_OUT and not recipe.hand_over:
        rows = traffic.held_out[: recipe.benchmark.samples]
        # The judged context follows the longest row. If calibration takes this one, it is not scored.
        rows += [traffic.longest] if traffic.longest and traffic.longest not in rows else []
        values["benchmark.fresh_source"] = _saved(run, rows)
    return changed(recipe, values)


def with_traffic_here(run: TrackedRun, recipe: Recipe) -> Recipe:
    """Add the traffic that this host can read. Where it cannot, the gate says what it lacks."""
    if recipe.schedule.traffic and not recipe.benchmark.fresh_source:
        try:
            return judged_on(run, collect_traffic(run, recipe), recipe)
        except InputError as error:
            log.warning("This host cannot read the traffic. %s", error)
    return recipe


def _saved(run: TrackedRun, rows: list[Row]) -> str:
    path = traffic_folder(run.home) / f"{fingerprint([*map(as_record, rows)])[:32]}.jsonl"
    write_rows(path, rows)
    return str(path)


def _own_rows(run: TrackedRun, plan: Plan, count: int) -> list[Row]:
    if not (plan.quant.data and count):
        return []
    data = plan.recipe.data
    if plan.recipe.held_out[0] == data.source and not is_packaged(data.source):
        count = rows_to_calibrate_on(plan.quant.data, data.column, count)
    lottery = Lottery(plan.quant.data, data.column, data.seed, count, MIN_CLIP_CHARACTERS * 16, run.progress)
    return [candidate.row for candidate in itertools.islice(lottery, count)]

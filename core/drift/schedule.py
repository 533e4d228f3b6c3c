"""Refuse a schedule that could never fire, or never find traffic."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from kiln.core.drift.logs import check_traffic
from kiln.core.errors import InputError
from kiln.core.recipe import Recipe


def check_schedule(recipe: Recipe, origin: str, *, runs_here: bool = True) -> None:
    schedule = recipe.schedule
    needed = {"name": recipe.name, "schedule.cron": schedule.cron, "schedule.traffic": schedule.traffic}
    if missing := [key for key, value in needed.items() if not value]:
        raise InputError(f"{origin}: a scheduled recipe needs {' and '.join(missing)}. `kiln recipe` shows every key.")
    try:
        zone = ZoneInfo(schedule.timezone)
    except (KeyError, ValueError, OSError):
        raise InputError(f"{origin}: {schedule.timezone!r} is no time zone. Write one such as Europe/Berlin.") from None
    try:
        if len(str(schedule.cron).split()) != 5:  # tools disagree on where a sixth, for seconds, stands
            raise CronSimError("it must have five fields")
        next(CronSim(str(schedule.cron), datetime.now(zone)))
    except (CronSimError, StopIteration) as error:
        raise InputError(
            f"{origin}: the cron {schedule.cron!r} cannot be used ({str(error) or 'it never fires'}). "
            "Give minute, hour, day, month and weekday, in quotes."
        ) from None
    if runs_here:
        check_traffic(str(schedule.traffic))

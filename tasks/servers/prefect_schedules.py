"""When each recalibration runs next, read without importing or starting Prefect."""

import json
import os
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import httpx
from cronsim import CronSim, CronSimError

from kiln.core.disk.home import Home
from kiln.core.secrets import kept_secret
from kiln.tasks.servers.addresses import announced_addresses, find_addresses

FLOW, TIMEOUT_S = "recalibrate", 1.5
QUERY = """
    SELECT deployment.name, deployment.paused, deployment_schedule.active, deployment_schedule.schedule
    FROM deployment JOIN flow ON flow.id = deployment.flow_id
    JOIN deployment_schedule ON deployment_schedule.deployment_id = deployment.id WHERE flow.name = ?
"""

Row = tuple[str, bool, bool, dict[str, Any]]  # the model's name, paused, active, and the schedule


@dataclass(frozen=True)
class Next:
    at: str | None  # in UTC
    note: str | None = None


def next_recalibrations(home: Home) -> tuple[dict[str, Next], Next]:
    """By the model's name, and for any other model."""
    api, own = find_addresses(home).prefect_api, announced_addresses(home).prefect_api
    try:
        rows = _from_server(api) if api and api != own else _from_database(home)
    except (httpx.HTTPError, httpx.InvalidURL, sqlite3.Error, ValueError):
        return {}, Next(None, "Prefect could not be asked")
    found: dict[str, Next] = {}
    for name, paused, active, schedule in rows:
        if paused or not active:
            found.setdefault(name, Next(None, "its schedule is switched off"))
        elif due := _next_time(schedule):
            found[name] = Next(due, None if api else "only if `kiln up` is running")
        else:
            found.setdefault(name, Next(None, "only Prefect can tell, from a schedule of this form"))
    return found, Next(None, "it has no schedule")


def _next_time(schedule: dict[str, Any]) -> str | None:
    with suppress(CronSimError, KeyError, StopIteration):
        fields, zone = schedule["cron"].split(), ZoneInfo(schedule.get("timezone") or "UTC")
        cron = " ".join([*fields[5:], *fields[:5]])  # Prefect has the seconds last
        return next(CronSim(cron, datetime.now(zone))).astimezone(UTC).isoformat()
    return None


def _from_database(home: Home) -> list[Row]:
    if not (path := home.prefect / "prefect.db").is_file():
        return []
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=TIMEOUT_S)) as database:
        return [(*row[:3], json.loads(row[3])) for row in database.execute(QUERY, [FLOW])]


def _from_server(api: str) -> list[Row]:
    key, login = (os.environ.get(name) or kept_secret(name) for name in ("PREFECT_API_KEY", "PREFECT_API_AUTH_STRING"))
    answer = httpx.post(
        f"{api.rstrip('/')}/deployments/filter",
        json={"flows": {"name": {"any_": [FLOW]}}},
        headers={"Authorization": f"Bearer {key}"} if key else {},
        auth=httpx.BasicAuth(*login.partition(":")[::2]) if login else None,
        timeout=TIMEOUT_S,
    )
    deployments = answer.raise_for_status().json()
    return [
        (one["name"], one["paused"], at["active"], at["schedule"]) for one in deployments for at in one["schedules"]
    ]

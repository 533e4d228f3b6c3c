"""What differs between two runs or versions, from their records in MLflow."""

import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from safetensors.numpy import load_file

from kiln.core.errors import InputError
from kiln.core.evaluation.slowdown import slowdowns_from_records, why_not_comparable
from kiln.core.numerics.intervals import Interval
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.champion import speed_record
from kiln.tasks.registry.versions import resolve_version
from kiln.tasks.runtime.artifact_store import ArtifactStore

# What the plan resolved, by the tags that hold it.
FACTS = {
    "weights": ("weights", "commit"),
    "data": ("calibration_data", "evaluation_data", "fresh_data"),
    "recipe": ("target", "preset", "scale_method", "kv_cache"),
    "engine": ("backend", "engine", "hardware", "version"),
}
_FIGURES = re.compile(r"(quality\w*|tasks|tuning|drift)/(?!.*(_by_layer|_by_length|layer_error))|bundle/")
_SPEEDS = re.compile(r"speed_\w+/candidate_[^/]*$")
_BUNDLE_TAGS = (version_tags.FINGERPRINT, version_tags.BUILD)
_RUN_ID = re.compile(r"[0-9a-f]{32}")
# A run that has the second recorded its scales before tuning moved them.
_SCALES, _MOVED = "scales/scales.safetensors", "scales/moved_by_tuning.json"

Pair = tuple[Any, Any]


@dataclass(frozen=True)
class Differences:
    runs: Pair
    verdicts: Pair
    differences: dict[str, dict[str, Pair]]  # weights, data, recipe and engine -> what differs there
    scales_compared: int | None  # None if a run has no scales
    scales_moved: dict[str, Pair]  # by tensor; of scales for each row, the mean
    figures: dict[str, Pair]
    slowdowns: dict[str, Interval]  # by workload: the second's time over the first's, as the gate reckons it
    speed_note: str | None  # why there are none
    backends: Pair


def compare_runs(client: MlflowClient, first: str, second: str) -> Differences:
    """Compare two runs, each given by its id or by a version's address."""
    runs = _find_run(client, first), _find_run(client, second)
    differences = {
        subject: _differing(*({name: run.data.tags.get(f"kiln.{name}") for name in names} for run in runs))
        for subject, names in FACTS.items()
    }
    for key, pair in _differing(*(run.data.params for run in runs)).items():
        subject = "weights" if key in ("model", "revision") else "data" if key.endswith("source") else "recipe"
        # The target stands there as it was resolved.
        if (
            key != "target"
            and None not in pair
            and pair != differences["recipe"].get(key.removeprefix("quantization."))
        ):
            differences[subject][key] = pair
    # Runs that do not record their bundle's hash have that of its inputs.
    tag = next((key for key in _BUNDLE_TAGS if all(key in run.data.tags for run in runs)), "")
    differences["weights"] |= _differing(*({"bundle": run.data.tags.get(tag)} for run in runs))
    slowdowns, speed_note = _compare_speed(client, runs)
    before, after = (_scales(client, run) for run in runs)
    shown = [_FIGURES, _SPEEDS] if slowdowns else [_FIGURES]
    metrics = [
        {key: value for key, value in run.data.metrics.items() if any(kind.match(key) for kind in shown)}
        for run in runs
    ]
    return Differences(
        runs=(runs[0].info.run_id, runs[1].info.run_id),
        verdicts=(runs[0].data.tags.get("kiln.verdict"), runs[1].data.tags.get("kiln.verdict")),
        differences=differences,
        scales_compared=len(before | after) if before and after else None,
        scales_moved=_differing(before, after) if before and after else {},
        figures={key: (metrics[0].get(key), metrics[1].get(key)) for key in sorted(metrics[0] | metrics[1])},
        slowdowns=slowdowns,
        speed_note=speed_note,
        backends=tuple(run.data.tags.get(version_tags.BACKEND) for run in runs),
    )


def _compare_speed(client: MlflowClient, runs: Pair) -> tuple[dict[str, Interval], str | None]:
    if any(run.data.tags.get("kiln.speed_is_a_check") == "true" for run in runs):
        return {}, "off a card it is only a short check, unless --profile asks for more"
    first, second = (speed_record(client, run.info.run_id) for run in runs)
    if not (first and second):
        return {}, "a run was not timed"
    why = why_not_comparable(second, first, ("B", "A"))
    return ({}, why) if why else (slowdowns_from_records(second, first), None)


def _find_run(client: MlflowClient, given: str) -> Any:
    given = given.strip()
    run_id = given.lower() if _RUN_ID.fullmatch(given.lower()) else None
    if not run_id and ("@" in given or "/" in given):
        run_id = resolve_version(client, given if given.startswith("models:") else f"models:/{given}").run_id
    try:
        if run_id:
            return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    raise InputError(f"MLflow has no run {given}. Give a run's id of 32 characters, NAME/VERSION or NAME@champion.")


def _differing(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Pair]:
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}


def _scales(client: MlflowClient, run: Any) -> dict[str, float]:
    """A run's scales, as its bundle stores them. If it recorded none, those of another run of the same build."""
    makers = [run]
    if re.fullmatch(r"\w+", build := run.data.tags.get(version_tags.BUILD, "")):
        makers += client.search_runs([run.info.experiment_id], f"tags.`{version_tags.BUILD}` = '{build}'")
    for maker in makers:
        store = ArtifactStore(client, maker.info.artifact_uri)
        if _SCALES in (sizes := store.sizes("scales")):
            with tempfile.TemporaryDirectory() as scratch:
                for name in sizes.keys() & {_SCALES, _MOVED}:
                    store.download(name, sizes[name], Path(scratch))
                return _read_scales(Path(scratch))
    return {}


def _read_scales(folder: Path) -> dict[str, float]:
    scales = {name: float(values.mean()) for name, values in load_file(folder / _SCALES).items()}
    if (folder / _MOVED).exists():
        scales |= {name: pair["stored"] for name, pair in json.loads((folder / _MOVED).read_bytes()).items()}
    return dict(sorted(scales.items(), key=lambda item: [int(n) for n in re.findall(r"\.(\d+)\.", item[0])]))

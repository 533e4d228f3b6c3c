"""What MLflow's pages show of a version: its checks, its report, its figures and where it came from."""

import json
import logging

from mlflow.entities import LoggedModelOutput, Metric
from mlflow.exceptions import MlflowException

from kiln.core.bundle.manifest import Manifest
from kiln.core.table import as_text
from kiln.serving.export.card import check_cells
from kiln.tasks.registry.search import copy_id
from kiln.tasks.registry.versions import Release
from kiln.tasks.runtime.tracking import Tracker, run_link

log = logging.getLogger(__name__)

MOST_CHARACTERS = 5000  # of a description


def describe_version(tracker: Tracker, release: Release, manifest: Manifest, parent_run: str | None) -> None:
    """It never fails the run, since the alias has moved by now."""
    try:
        _describe(tracker, release, manifest, parent_run)
    except MlflowException as error:
        log.warning("MLflow did not take the whole description of version %d (%s).", release.version, error.error_code)


def _describe(tracker: Tracker, release: Release, manifest: Manifest, parent_run: str | None) -> None:
    client, judged = tracker.client, manifest.judged
    run, version = client.get_run(tracker.run_id), client.get_model_version(release.name, str(release.version))
    links = [f"[The report]({run_link(run, 'report.html')})", f"[the run]({run_link(run)})"]
    links += [f"[the run that made its source]({run_link(client.get_run(parent_run))})"] if parent_run else []
    lines = [
        f"The verdict on the backend `{judged.backend}` is **{judged.verdict}** ({as_text(judged.engine)}).",
        f"{', '.join(links)}. `kiln export models:/{release.name}/{release.version} -o DIR` writes what serves it.",
        "",
        "| Check | Value | Limit | Outcome |\n|---|---|---|---|",
        *(f"| {' | '.join(check_cells(check))} |" for check in judged.checks),
    ]
    while len(text := "\n".join(lines)) > MOST_CHARACTERS:
        lines.pop()
    client.update_model_version(release.name, version.version, text)
    if model_id := copy_id(client, version):
        tags = client.get_logged_model(model_id).tags
        versions = [*json.loads(tags.get("mlflow.modelVersions", "[]")), vars(release)]
        client.set_logged_model_tags(model_id, {"mlflow.modelVersions": json.dumps(versions)})
        client.log_outputs(tracker.run_id, [LoggedModelOutput(model_id, 0)])
        held_out = next((one.dataset for one in run.inputs.dataset_inputs if one.tags[0].value == "evaluation"), None)
        on = {"dataset_name": held_out.name, "dataset_digest": held_out.digest} if held_out else {}
        figures = [
            Metric(f"model/{key.removeprefix('quality/')}", value, run.info.start_time, 0, model_id, **on)
            for key, value in run.data.metrics.items()
            if key in ("quality/kl", "quality/perplexity_ratio", "quality/top1_agreement")
        ]
        client.log_batch(tracker.run_id, metrics=figures)

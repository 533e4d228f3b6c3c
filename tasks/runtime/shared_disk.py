"""Check that an experiment whose files are in a folder is used only by the hosts that see that folder.

A path does not tell, since two hosts may each have their own. So the experiment names a mark that lies in it.
"""

import os
from typing import Any
from urllib.parse import urlparse

from mlflow import MlflowClient

from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.tasks.runtime.artifact_store import local_folder
from kiln.tasks.servers.addresses import MLFLOW_VARIABLE
from kiln.tasks.servers.mlflow_server import SQLITE
from kiln.tasks.servers.prefect_app import LOOPBACK_NAMES

MARK_TAG = "kiln.disk_mark"


def check_writes_are_shared(client: MlflowClient, experiment_id: str) -> None:
    """Refuse a run that would move the champion to files that only this host has."""
    experiment, address = client.get_experiment(experiment_id), urlparse(client.tracking_uri)
    if not (folder := local_folder(experiment.artifact_location)):
        return
    is_server = address.scheme.startswith("http")
    is_servers_own = is_server and address.hostname not in LOOPBACK_NAMES and not os.access(folder.parent, os.F_OK)
    if is_servers_own or _is_elsewhere(client, experiment):
        advice = "Set MLFLOW_EXPERIMENT_NAME to a new name, on" if is_server else f"Set {MLFLOW_VARIABLE} to"
        raise InputError(
            f"The MLflow experiment '{experiment.name}' keeps its files in {folder} on another host, so others could "
            f"not read what this one writes. {advice} an MLflow server that serves artifacts, as that of `kiln up` "
            "does; or mount that folder here."
        )
    if MARK_TAG not in experiment.tags:
        mark = f".kiln-{fingerprint(experiment_id, experiment.creation_time)[:16]}"  # the same for runs that race
        folder.mkdir(parents=True, exist_ok=True)
        (folder / mark).touch()
        client.set_experiment_tag(experiment_id, MARK_TAG, mark)


def is_on_another_host(client: MlflowClient, experiment_id: str) -> bool:
    return _is_elsewhere(client, client.get_experiment(experiment_id))


def _is_elsewhere(client: MlflowClient, experiment: Any) -> bool:
    """Whether the store is on another host. One who opens an SQLite file is on its host."""
    folder, mark = local_folder(experiment.artifact_location), experiment.tags.get(MARK_TAG)
    return bool(folder and mark and not (client.tracking_uri.startswith(SQLITE) or os.access(folder / mark, os.F_OK)))

"""What is printed when a flow has ended."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from kiln.core.disk.home import open_home
from kiln.flows.outcome import Outcome
from kiln.flows.summary import Line, summary
from kiln.tasks.servers.addresses import find_addresses


def show_outcome(outcome: Outcome, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(asdict(outcome), indent=2, default=str))
        return
    print(f"\n{summary(outcome, _kiln(), _records(outcome))}")


def _records(outcome: Outcome) -> list[Line]:
    addresses = find_addresses(open_home())
    lines = []
    if addresses.prefect_api:
        lines.append(("Prefect", addresses.prefect_site))
    if addresses.mlflow and addresses.mlflow.startswith("http"):
        lines.append(
            ("MLflow", str(addresses.mlflow_page(str(outcome.mlflow_experiment_id), str(outcome.mlflow_run_id))))
        )
    else:
        lines.append(("MLflow", f"run {outcome.mlflow_run_id}"))
    if embedded := [
        name for name, url in (("Prefect", addresses.prefect_api), ("MLflow", addresses.mlflow)) if not url
    ]:
        lines.append(("UIs", f"{_kiln()} up    opens {' and '.join(embedded)}"))
    return lines


def _kiln() -> str:
    """The command as the user can type it: after `make run`, it is not on the path."""
    script = Path(sys.argv[0])
    found = shutil.which("kiln")
    if script.name != "kiln" or (found and Path(found).samefile(script)):
        return "kiln"
    return shlex.quote(os.path.relpath(script) if script.absolute().is_relative_to(Path.cwd()) else str(script))

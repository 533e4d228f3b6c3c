"""Follow the manual's examples in one process, as a reader would: `reader.py STEPS.json RESULTS.json`.

A step has a `language`, its `code`, and `settings`, which go over every recipe that the step loads.
"""

import asyncio
import io
import json
import shlex
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

from kiln.api.session import session
from kiln.cli.main import main
from kiln.core.planning import recipe_file
from kiln.core.recipe import DEMO
from kiln.serving.process.ports import claim_port, release_port

load_recipe = recipe_file.load_recipe
servers, port = ExitStack(), claim_port()
release_port(port)


def quicker(settings):
    def load(path=None, overrides=None, default=None):
        # The demo gets a folder, which has no revision, and the data of the later steps, which then reuse its answers.
        demo = {} if path or overrides else {"model": DEMO.model, "data.source": "requests.jsonl"}
        return load_recipe(path, demo | dict(overrides or {}) | settings, default)

    return mock.patch.object(recipe_file, "load_recipe", load)


def run_command(line):
    program, *arguments = shlex.split(line)
    if program == "curl":
        with servers:
            done = subprocess.run(line.replace(":8000", f":{port}"), shell=True, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        return done.returncode
    return start_server(arguments) if arguments[0] == "serve" else main(arguments)


def start_server(arguments):
    """It runs until the next step has asked it something."""
    command = [sys.executable, "-P", "-m", "kiln.cli.main", *arguments, "--port", str(port), "--json"]
    with Path("serve.log").open("w") as log:
        server = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True))
    servers.callback(server.send_signal, signal.SIGINT)
    print(ready := server.stdout.readline())
    return json.loads(ready).get("exit_status", 0)


def run_script(code):
    exec(compile(code, "<manual>", "exec"), {"__name__": "__main__"})
    return 0


def run_cell(code):
    async def cell():
        return run_script(code)

    return asyncio.run(cell())


def follow(step):
    run = {"sh": run_command, "python": run_script, "notebook": run_cell}[step["language"]]
    with quicker(step["settings"]), redirect_stdout(shown := io.StringIO()), redirect_stderr(shown):
        try:
            status = run(step["code"])
        except Exception:
            status = traceback.format_exc()
    return {"status": status, "shown": shown.getvalue()}


if __name__ == "__main__":
    steps, results = map(Path, sys.argv[1:])
    with session(), servers:  # one Prefect server for all steps
        results.write_text(json.dumps([follow(step) for step in json.loads(steps.read_text())]))

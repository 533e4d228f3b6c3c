"""One real Prefect server and one real MLflow store for all flow tests. The flows run in this process."""

import json
import os
import random
from pathlib import Path
from unittest import mock

import pytest

from kiln.api import quantize
from kiln.cli.main import main
from kiln.core.disk.files import fingerprint
from kiln.core.disk.home import open_home
from kiln.core.planning.recipe_file import load_recipe
from kiln.serving.environment import set_library_defaults
from kiln.tasks.servers.prefect_server import prefect_api
from support.gaudi import gaudi_host

# Enough for a tiny model. Its random logits lie close together, so FP8 changes the top one often.
QUICK = {
    "quantization.preset": "intel",
    "data.samples": 4,
    "data.max_tokens": 64,
    "benchmark.samples": 4,
    "benchmark.max_samples": 4,
    "benchmark.max_tokens": 64,
    "benchmark.long_samples": 1,
    "benchmark.long_tokens": 256,
    "benchmark.continuation_tokens": 16,
    "benchmark.profile": "quick",
    "benchmark.prompt_tokens": 8,
    "benchmark.output_tokens": 4,
    "benchmark.requests": 2,
    "benchmark.concurrency": 2,
    "gate.max_perplexity_ratio": 1.1,
    "gate.min_top1_agreement": 0.5,
    "gate.max_engine_error": 0,  # the stand-in for a card makes its answers up
    "gate.max_slowdown": 3,  # tests run on a busy machine
}


@pytest.fixture(scope="package")
def home(tmp_path_factory, unsynced_sqlite):
    with mock.patch.dict(os.environ, KILN_HOME=str(tmp_path_factory.mktemp("home"))):
        for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
            os.environ.pop(name, None)
        set_library_defaults()
        with prefect_api(open_home()) as wait:
            import prefect.main  # noqa: F401  (sets up logging; within a test, that would drop caplog's handler)
            from prefect.events.worker import EventsWorker
            from prefect.logging.handlers import APILogWorker
            from prefect.settings import PREFECT_API_URL, temporary_settings

            wait()
            with temporary_settings({PREFECT_API_URL: os.environ["PREFECT_API_URL"]}):
                yield open_home()
                APILogWorker.drain_all()
                EventsWorker.drain_all()


@pytest.fixture(scope="package")
def mlflow(home):
    from kiln.tasks.runtime.tracking import mlflow_client

    return mlflow_client(home)


@pytest.fixture(scope="package")
def recipe_for(tiny_source):
    """Keywords are the recipe's keys, with `__` for the dot."""

    def recipe_for(model=None, **keys):
        keys = {key.replace("__", "."): value for key, value in keys.items()}
        return load_recipe(None, QUICK | {"model": str(model or tiny_source())} | keys)

    return recipe_for


@pytest.fixture(scope="module")
def plain_stages(home):
    """Stages are plain calls, not Prefect tasks, whose events would keep its server busy. test_release has tasks."""
    from kiln.tasks.runtime.run import Run
    from kiln.tasks.runtime.tracked_run import TrackedRun

    with mock.patch.object(TrackedRun, "execute", Run.execute):
        yield


@pytest.fixture(scope="module")
def blank_plots():
    """Plots are set up but not drawn, which would take a fifth of a tiny release. test_release draws them."""

    def save_nothing(figure, file, **_):
        if isinstance(file, Path):
            file.touch()

    with mock.patch("matplotlib.figure.Figure.savefig", save_nothing):
        yield


@pytest.fixture(scope="package")
def prepare(home, recipe_for, tmp_path_factory):
    """Runs a release's stages up to the bundle, with no flow and no record. The same call gives the same folder."""
    bundles = tmp_path_factory.mktemp("bundles")

    def prepare(model=None, **keys):
        recipe = recipe_for(model, **keys)
        return quantize(recipe.model, output=recipe.output or bundles / fingerprint(recipe.flat()), recipe=recipe)

    return prepare


@pytest.fixture(scope="package")
def run_release(home, recipe_for):
    from kiln.flows.release import release

    return lambda *args, **keys: release(recipe_for(*args, **keys))


@pytest.fixture(scope="package")
def release_on_gaudi(run_release, tmp_path_factory):
    """With stand-ins for the cards and their server."""
    scratch = tmp_path_factory.mktemp("gaudi")

    def release_on_gaudi(cards=8, versions=None, **keys):
        with gaudi_host(scratch, count=cards, versions=versions, busy=[]):
            return run_release(measure__device="cpu", **keys)

    return release_on_gaudi


@pytest.fixture
def kiln(capsys, home):
    """Runs a command in this process, and gives its JSON."""

    def kiln(*arguments, status=0):
        capsys.readouterr()
        found = main([*map(str, arguments), "--json"])
        captured = capsys.readouterr()
        assert found == status, captured.err
        return json.loads(captured.out)

    return kiln


@pytest.fixture
def texts(tmp_path, request):
    """A file of texts that no other test has, so that nothing measured on it is cached."""
    generator, path = random.Random(request.node.name), tmp_path / "texts.jsonl"
    rows = ({"text": "".join(generator.choices("abcdefgh ij,.", k=80))} for _ in range(8))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path

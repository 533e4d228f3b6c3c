import os
import shutil
import signal
import sqlite3
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from kiln.core.host.startup import spare_full_collections
from kiln.serving.environment import set_library_defaults

set_library_defaults()
spare_full_collections()
STARTUP = str(Path(__file__).with_name("support") / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
os.environ["PREFECT_PROFILES_PATH"] = f"{STARTUP}/no-profiles.toml"  # or a logged-in profile would get the runs
settings.register_profile("quick", max_examples=50, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


# Each shares servers or engines, and so stays in one worker. The longest go first, lest one worker end far behind.
LONG_GROUPS = (
    *("flows", "cli/test_up.py", "cli/test_commands.py", "serving/cpu", "infra"),
    *("manual", "api", "acceptance", "tasks/test_registry.py", "serving"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.pluginmanager.hasplugin("xdist"):
        return

    def place(item):
        path = item.path.relative_to(Path(__file__).parent)
        long = [(rank, group) for rank, group in enumerate(LONG_GROUPS) if path.is_relative_to(group)]
        return long[0] if long else (len(LONG_GROUPS), str(path))

    items.sort(key=place)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(place(item)[1].replace("/", "-")))


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    """Family -> a checkpoint folder that tests share, and so must not change."""
    from support.tiny_models import save_tiny_model

    return cache(lambda family="llama": save_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def unsynced_sqlite():
    """This process's commits to MLflow's database do not wait for the disk."""
    from sqlalchemy import event
    from sqlalchemy.engine import Engine

    @event.listens_for(Engine, "connect")
    def do_not_sync(connection, _):
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture
def own_source(tiny_source, tmp_path):
    """Family -> a copy that the test may change."""
    return lambda family="llama": shutil.copytree(tiny_source(family), tmp_path / family)


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """`kiln.cli.main.main` sets the process's, and some tests call it in this one."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    """Tiny DeepSeek models, as published, that tests share, and so must not change."""
    from support.deepseek_models import SharedModels

    return SharedModels(tmp_path_factory.mktemp)


@pytest.fixture(params=["cuda", pytest.param("hpu", marks=pytest.mark.hpu)])
def real_card(request):
    from kiln.core.errors import InputError
    from kiln.core.host.accelerators import choose_device

    try:
        return choose_device(request.param)
    except InputError:
        pytest.skip(f"this host has no {request.param} device")

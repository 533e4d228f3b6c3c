import shutil
import signal
from functools import cache

import pytest
from hypothesis import settings

from kiln.serving.environment import set_library_defaults

set_library_defaults()
settings.register_profile("quick", max_examples=50, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    """Family -> a checkpoint folder that tests share, and so must not change."""
    from support.tiny_models import save_tiny_model

    return cache(lambda family="llama": save_tiny_model(tmp_path_factory.mktemp(family), family))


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

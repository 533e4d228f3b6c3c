import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kiln.kernels import registry
from kiln.kernels.linear import Weight, linear, pack

pytestmark = pytest.mark.usefixtures("variant")


@pytest.fixture
def product():
    weight, x = pack(Weight(torch.randn(600, 70).bfloat16())), torch.randn(9, 70)
    return lambda: linear(x, weight).numpy().tobytes()


def test_the_workers_are_threads_of_this_process():
    workers = set(registry.native().worker_ids())
    assert len(workers) >= 2 and threading.get_native_id() not in workers
    assert workers <= {thread.id for thread in psutil.Process().threads()}


def test_several_threads_may_call_at_once(product):
    with ThreadPoolExecutor(4) as pool:
        assert {future.result() for future in [pool.submit(product) for _ in range(400)]} == {product()}


def test_a_forked_child_starts_workers_of_its_own(product):
    expected, inherited = product(), set(registry.native().worker_ids())

    def check():
        assert product() == expected and not inherited & set(registry.native().worker_ids())
        os._exit(0)  # skips the exit hooks of libraries that other tests loaded, which fail in a child

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0

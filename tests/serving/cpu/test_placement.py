import pytest

from kiln.kernels import cores
from kiln.serving.cpu.placement import Placement, plan_placement


@pytest.mark.parametrize(
    ("cpus", "quota", "rank", "ranks", "expected"),
    [
        ([4, 6], 99, 0, 1, Placement(2, (4, 6), (6,))),
        ([4, 6], 99, 1, 2, Placement(1, (6,), (4, 6))),
        ([4, 6], 99, 3, 4, Placement(1)),
        (range(4), 99, 1, 2, Placement(2, (2, 3), (1, 3))),
        (range(8), 99, 0, 1, Placement(7, tuple(range(7)), (7,))),
        (range(8), 99, 1, 2, Placement(3, (3, 4, 5), (6, 7))),
        (range(64), 4.5, 0, 2, Placement(2)),
    ],
)
def test_ranks_share_out_the_cores(monkeypatch, cpus, quota, rank, ranks, expected):
    monkeypatch.delenv(cores.THREADS_VARIABLE, raising=False)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: list(cpus))
    monkeypatch.setattr(cores, "quota_in_cores", lambda root: quota)
    assert plan_placement(rank, ranks, may_bind=True) == expected
    assert plan_placement(rank, ranks, may_bind=False) == Placement(expected.threads)


def test_a_number_of_threads_from_the_user_is_kept(monkeypatch):
    monkeypatch.setattr(cores, "allowed_cpus", lambda: list(range(16)))
    monkeypatch.setenv(cores.THREADS_VARIABLE, "12")
    assert plan_placement(0, 1, may_bind=True) == Placement(12)

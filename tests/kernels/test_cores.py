import pytest

from kiln.kernels import cores


@pytest.fixture(autouse=True)
def sixteen_cpus(monkeypatch):
    monkeypatch.delenv(cores.THREADS_VARIABLE, raising=False)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: list(range(10, 26)))


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("4:memory:/\n2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_stay_within_the_quota(tmp_path, membership, files, threads):
    for name, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{n}": t for n, t in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.thread_budget(tmp_path) == threads


def test_the_user_may_name_the_number(monkeypatch):
    monkeypatch.setenv(cores.THREADS_VARIABLE, "40")
    assert cores.thread_budget() == 40
    monkeypatch.setenv(cores.THREADS_VARIABLE, "0")
    with pytest.raises(ValueError, match="positive whole number"):
        cores.thread_budget()

import json
import shutil
from types import SimpleNamespace

import psutil
import pytest

from kiln.api.session import check
from kiln.api.settings import load_recipe
from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.core.host.memory import host_memory
from kiln.core.planning.shortages import check_disk, check_memory
from kiln.core.recipe import changed
from support.tiny_models import LLAMA_405B

LLAMA_70B = LLAMA_405B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans Llama 70B on a host with that much memory."""
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(LLAMA_70B))

    def make(gigabytes=64, **keys):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=gigabytes * 10**9))
        return check(load_recipe(model=tmp_path / "model", until="plan", device="cpu", **keys))

    return make


def for_real(plan):
    return type(plan)(**vars(plan) | {"recipe": changed(plan.recipe, {"until": None})})


def test_auto_simulates_only_what_a_server_would_not_fit(plan):
    assert [plan(gigabytes).backend for gigabytes in (64, 512)] == ["simulated", "cpu"]
    assert plan().forecast["benchmark"].memory_bytes < 20e9 < 140e9 < plan(512).forecast["benchmark"].memory_bytes


@pytest.mark.parametrize(
    ("gigabytes", "keys", "cure"),
    [(64, {"backend": "cpu"}, "--backend simulated"), (12, {}, "--preset intel"), (3, {}, "--max-tokens")],
)
def test_a_stage_that_cannot_fit_is_refused_with_a_cure(plan, gigabytes, keys, cure):
    with pytest.raises(InputError, match=f"needs up to .* GB of memory, and this host has {gigabytes}.0 GB.*{cure}"):
        check_memory(for_real(plan(gigabytes, **keys)))


def test_the_forecast_follows_the_text_that_there_is(plan, tmp_path):
    def measuring(words, **keys):
        (data := tmp_path / f"{words}.jsonl").write_text(f"{json.dumps({'text': 'word ' * words})}\n" * 100)
        return plan(data=data, **keys).forecast["measure"]

    short, long, longer = (
        measuring(100, samples=100),
        measuring(9000, samples=100),
        measuring(9000, samples=100, **{"data.max_tokens": 8192}),
    )
    assert 5 * short.seconds < long.seconds < longer.seconds / 5
    assert long.memory_bytes < longer.memory_bytes - 1e9
    assert measuring(9000).seconds < long.seconds / 2  # it will settle


def test_a_bundle_in_a_folder_of_the_users_is_a_copy_more(plan, tmp_path):
    linked, copied = (
        sum(one.disk_bytes for one in plan(**keys).forecast.values()) for keys in ({}, {"output": tmp_path / "out"})
    )
    assert 70e9 < linked < 85e9 and copied > linked + 65e9


def test_a_disk_that_is_too_small_is_refused_unless_it_holds_earlier_work(plan, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20e9))
    planned, home = for_real(plan()), Home(tmp_path / "home")
    with pytest.raises(InputError, match=r"20\.0 GB are free there\. Make room"):
        check_disk(planned, home)
    (home.cache / "tune").mkdir(parents=True)
    with (home.cache / "tune" / "layer.safetensors").open("wb") as sparse:
        sparse.truncate(70 * 10**9)
    check_disk(planned, home)
    assert "only if this run reuses earlier work" in caplog.text


def test_a_containers_limit_counts(tmp_path):
    (limit := tmp_path / "sys/fs/cgroup/memory.max").parent.mkdir(parents=True)
    for text, expected in (("max\n", psutil.virtual_memory().total), ("1000\n", 1000)):
        limit.write_text(text)
        assert host_memory(tmp_path) == expected

"""The code path of `hpu` and `cuda`: BF16, a device that is not the CPU, and a process of its own."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import support
from kiln.core.host.isolation import run_for_device
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.sensitivity.ranking import load_sensitivity
from kiln.core.quantization.tuning import tune

ON_STAND_IN = """
import dataclasses, pickle, sys, torch
from kiln.core.quantization.sensitivity import estimate as sensitivity
from kiln.core.quantization.tuning import settings
from kiln.core.quantization.tuning import stream, tune
from support.stand_in_card import CARD, OnCard

torch.set_num_threads(1)
torch.autograd.set_multithreading_enabled(False)
settings.BUDGETS["standard"] = dataclasses.replace(settings.BUDGETS["standard"], least_tokens=2048)
stream.open_device = sensitivity.open_device = lambda name: CARD
for inputs, channels, folder in pickle.load(sys.stdin.buffer):
    with OnCard():
        tune.tune_weights(*inputs, settings.TuneSettings(), folder, channels=channels)
        sensitivity.measure_sensitivity(*inputs, "cpu", folder).save(folder)
"""


def inputs_of(case):
    return case.checkpoint, case.scheme, case.scales, case.samples


def assert_as_good_as_on_the_cpu(case, folder, sensitivity, unseen):
    assert case.kl(unseen, folder) < 0.95 * case.kl(unseen)
    expected = measure_sensitivity(*inputs_of(case), "cpu", folder)
    assert sensitivity.total_kl == pytest.approx(expected.total_kl, rel=0.25)


@pytest.mark.extended
def test_on_a_stand_in_card(make_case, tiny_source, words, tmp_path):
    cases = {
        tmp_path / "dense": make_case(tiny_source("llama"), kv_cache="fp8"),
        tmp_path / "sparse": make_case(tiny_source("qwen2_moe"), scale_method="maxabs_pcs_pow2"),
    }
    jobs = pickle.dumps([(inputs_of(case), case.channels, folder) for folder, case in cases.items()])
    tests = Path(next(iter(support.__path__))).parent
    child = subprocess.run([sys.executable, "-c", ON_STAND_IN], input=jobs, cwd=tests, capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
    for folder, case in cases.items():
        assert_as_good_as_on_the_cpu(case, folder, load_sensitivity(folder), words(seed=1))


def test_work_for_a_card_is_done_in_another_process(make_case, tiny_source, tmp_path, monkeypatch):
    case, visited = make_case(tiny_source()), []
    monkeypatch.setattr(tune, "run_for_device", lambda _, *arguments: run_for_device("cuda", *arguments))
    monkeypatch.setattr(tune, "Stream", None)  # the child has its own
    report = case.tune(tmp_path, lambda done, *_: visited.append(done))
    assert visited == sorted(visited) and {0, 1} < set(visited) and report.error_ratio < 0.9


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {"kv_cache": "fp8"}), ("gemma2", {}), ("qwen2_moe", {}), ("granitemoe", {}), ("deepseek_v3", {})],
)
def test_on_a_real_card(real_card, make_case, tiny_source, words, tmp_path, family, keys):
    case = make_case(tiny_source(family), **keys)
    case.tune(tmp_path, device=real_card)
    sensitivity = measure_sensitivity(*inputs_of(case), real_card, tmp_path)
    assert_as_good_as_on_the_cpu(case, tmp_path, sensitivity, words(seed=1))

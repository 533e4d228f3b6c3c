"""The code path of `hpu` and `cuda`: BF16, a device that is not the CPU, and a process of its own."""

import pytest

from kiln.core.accelerators import choose_device
from kiln.core.calibration import measure
from kiln.core.calibration.statistics import load_statistics
from kiln.core.checkpoint.checkpoint import Checkpoint
from kiln.core.isolation import run_isolated
from support.bundles import measure_samples, random_samples
from support.card_measuring import measure_on_stand_in

FAMILIES = ("llama", "gemma2", "qwen2_moe", "granitemoe")


def assert_close_to_cpu(statistics, source):
    expected = measure_samples(Checkpoint(source))
    assert statistics.maxima.keys() == expected.maxima.keys()
    for key, values in expected.maxima.items():
        assert float(statistics.maxima[key].max()) == pytest.approx(float(values.max()), rel=0.1), key


def test_a_stand_in_card_measures_what_the_cpu_does(tiny_source, tmp_path):
    sources = {family: tiny_source(family) for family in FAMILIES}
    run_isolated(measure_on_stand_in, sources, tmp_path)
    for family, source in sources.items():
        assert_close_to_cpu(load_statistics(tmp_path / family)[0], source)


@pytest.mark.parametrize("device", ["cuda", pytest.param("hpu", marks=pytest.mark.hpu)])
def test_a_real_card_measures_what_the_cpu_does(tiny_source, tmp_path, device):
    if choose_device("auto") != device:
        pytest.skip(f"this host has no {device} device")
    source, output = tiny_source("qwen2_moe"), tmp_path / "statistics"
    measure.measure_to_file(source, random_samples(), measure.MeasureSettings(device), tmp_path / "journal", output)
    assert_close_to_cpu(load_statistics(output)[0], source)

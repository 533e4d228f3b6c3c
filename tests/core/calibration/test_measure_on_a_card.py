"""The code path of `hpu` and `cuda`: BF16, a device that is not the CPU, and a process of its own."""

import pytest

from kiln.core.calibration import measure
from kiln.core.calibration.statistics import load_statistics
from kiln.core.host.isolation import run_isolated
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import measure_samples, random_samples
from support.card_measuring import measure_on_stand_in
from support.tiny_models import WITH_NODES

STAND_IN_FAMILIES = ("llama", "gemma2", "qwen2_moe", "granitemoe")


def assert_close_to_cpu(statistics, source):
    expected = measure_samples(Checkpoint(source))
    assert statistics.maxima.keys() == expected.maxima.keys()
    for key, values in expected.maxima.items():
        assert float(statistics.maxima[key].max()) == pytest.approx(float(values.max()), rel=0.1), key


def test_a_stand_in_card_measures_what_the_cpu_does(tiny_source, tmp_path):
    sources = {family: tiny_source(family) for family in STAND_IN_FAMILIES}
    run_isolated(measure_on_stand_in, sources, tmp_path)
    for family, source in sources.items():
        assert_close_to_cpu(load_statistics(tmp_path / family), source)


@pytest.mark.parametrize("family", WITH_NODES)
def test_a_real_card_measures_what_the_cpu_does(real_card, tiny_source, tmp_path, family):
    source, output, settings = tiny_source(family), tmp_path / "statistics", measure.MeasureSettings(real_card)
    measure.measure_to_file(source, random_samples(), settings, tmp_path / "journal", output)
    assert_close_to_cpu(load_statistics(output), source)


def test_a_real_card_resumes_to_the_same_file(real_card, tiny_source, tmp_path):
    def interrupt(step, *_):
        if step == 1:
            raise KeyboardInterrupt

    arguments = tiny_source("mixtral"), random_samples(), measure.MeasureSettings(real_card, 1, 2), tmp_path / "journal"
    measure.measure_to_file(*arguments, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        measure.measure_to_file(*arguments, tmp_path / "resumed", interrupt)
    measure.measure_to_file(*arguments, tmp_path / "resumed")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()

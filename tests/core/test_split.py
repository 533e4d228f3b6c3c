"""Parts give what one process gives. Here they run in this process; tests/flows/test_ray.py sends them to Ray."""

import pytest
import torch

from kiln.core.bundle.compressed import split
from kiln.core.bundle.compressed.weights import write_checkpoint
from kiln.core.calibration.convergence import StopRule
from kiln.core.calibration.measure import measure_to_file
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.calibration.split import measure_in_parts
from kiln.core.calibration.statistics import load_statistics
from kiln.core.checkpoint import shard_writer
from kiln.core.disk.files import folder_sha256
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import KilnError
from kiln.core.inc.selection import resolve_scheme
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.ranges import measured_ranges
from kiln.core.quantization.scales import compute_scales
from kiln.core.recipe import Quantization
from support.bundles import measure_samples, random_samples
from support.threads import one_thread
from support.tiny_models import save_tiny_model
from support.workers import Workers

SAMPLES = random_samples((40, 17, 64, 2, 33, 21, 50, 9, 12, 30, 44))


@one_thread()
def measure_both_ways(source, settings, folder, spread, workers=3):
    measure_to_file(source, SAMPLES, settings, folder / "own-journal", folder / "whole")
    measure_in_parts(Checkpoint(source), SAMPLES, settings, folder / "journal", folder / "parts", spread, workers)
    assert (folder / "parts").read_bytes() == (folder / "whole").read_bytes()
    return load_statistics(folder / "parts")


@pytest.mark.parametrize(("family", "round_samples", "parts"), [("llama", 128, 3), ("qwen2_moe", 7, 4)])
def test_measured_parts_join_into_the_same_file(tiny_source, tmp_path, family, round_samples, parts):
    workers = Workers()
    measure_both_ways(tiny_source(family), MeasureSettings("cpu", 2, round_samples), tmp_path, workers)
    assert len(workers.done) == parts
    assert not (tmp_path / "journal").exists()


def test_bounds_for_more_than_eight_cards_come_from_the_joined_ranges(tmp_path):
    source = save_tiny_model(tmp_path / "wide", num_attention_heads=16)
    statistics = measure_both_ways(source, MeasureSettings("cpu", 2), tmp_path, Workers())
    assert any(key.endswith("/partial.16") for key in statistics.maxima)


def test_parts_on_a_real_card_join_into_the_same_file(real_card, tmp_path):
    source, workers = save_tiny_model(tmp_path / "wide", "mixtral", num_attention_heads=16), Workers()
    measure_both_ways(source, MeasureSettings(real_card, 2), tmp_path, workers, workers=2)
    assert len(workers.done) == 4  # two of samples, two of bounds


def test_parts_stop_after_the_same_round(tiny_source, tmp_path):
    workers = Workers()
    statistics = measure_both_ways(
        tiny_source(), MeasureSettings("cpu", 1, 3, StopRule("gaudi2", 1)), tmp_path, workers
    )
    assert statistics.samples == len(workers.done) == 6


def test_a_run_that_failed_keeps_its_whole_parts(tiny_source, tmp_path):
    settings, workers = MeasureSettings("cpu", 2), Workers()
    with pytest.raises(KilnError, match="lost"):
        measure_both_ways(tiny_source(), settings, tmp_path, Workers(fail_after=2))
    damaged = next((tmp_path / "journal").glob("samples-1-4.*"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    measure_both_ways(tiny_source(), settings, tmp_path, workers)
    assert workers.done == ["samples-1-4", "samples-9-11"]


@pytest.fixture
def write(tiny_source, tmp_path, monkeypatch):
    """Writes a MoE's FP8 weights in small shards, in parts if there are workers, and gives the files' hashes."""
    for module in (shard_writer, split):
        monkeypatch.setattr(module, "SHARD_BYTES", 30_000)
    checkpoint = Checkpoint(tiny_source("granitemoe"))
    scheme = resolve_scheme(Quantization(preset="intel"), "gaudi2", checkpoint.architecture)
    scales = compute_scales(checkpoint, scheme, measured_ranges(checkpoint.architecture, measure_samples(checkpoint)))

    def write(name, workers=None, tuned=None):
        overrides = split.RoundedElsewhere(checkpoint, scheme, scales, tuned, workers) if workers else tuned or {}
        (tmp_path / name).mkdir(exist_ok=True)
        ledger = Ledger(tmp_path / name, "key")
        write_checkpoint(checkpoint, scheme, scales, overrides, ledger)
        ledger.close()
        return folder_sha256(tmp_path / name)

    return write


def test_rounded_parts_give_the_same_shards_and_resume(write):
    at_once, resumed, expected = Workers(), Workers(), write("whole")
    assert write("parts", at_once) == expected
    assert len(set(at_once.done)) == len(at_once.done) > 4  # each once, and a layer's experts in several
    with pytest.raises(KilnError, match="lost"):
        write("resumed", Workers(fail_after=5))
    assert write("resumed", resumed) == expected
    assert at_once.done[0] not in resumed.done


def test_what_tuning_gave_is_kept_and_not_sent(write):
    attention, workers = "model.layers.0.self_attn", Workers()
    tuned = {
        f"{attention}.{name}_proj.weight": torch.ones(rows, 64) for name, rows in {"q": 64, "k": 32, "v": 32}.items()
    }
    tuned = {name: weight.to(torch.float8_e4m3fn) for name, weight in tuned.items()}
    tuned[f"{attention}.o_proj.weight_scale"] = torch.tensor([0.003])
    assert write("parts", workers, tuned) == write("whole", None, tuned) != write("untuned")
    assert workers.done[0] == f"{attention}.o_proj"

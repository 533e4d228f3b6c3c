from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.inc.selection import resolve_scheme
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.ranges import measured_ranges
from kiln.core.quantization.scales import Scales, compute_scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.overrides import Overrides
from kiln.core.quantization.tuning.settings import BUDGETS, TuneSettings
from kiln.core.quantization.tuning.tune import tune_weights
from kiln.core.recipe import Quantization
from support.bundles import measure_samples
from support.simulation import StoredModel, last_hidden, token_divergences


@dataclass
class Case:
    """A measured model, with what the tests do to it."""

    checkpoint: Checkpoint
    scheme: Scheme
    scales: Scales
    samples: list
    channels: dict

    def tune(self, folder, progress=lambda *_: None, **settings):
        arguments = (self.checkpoint, self.scheme, self.scales, self.samples, TuneSettings(**settings), folder)
        return tune_weights(*arguments, progress, channels=self.channels)

    def kl(self, texts, folder=None):
        """Rounded to nearest, or as tuned in `folder`."""
        model = LayerwiseModel(self.checkpoint, torch.device("cpu"))
        fp8 = StoredModel(
            self.checkpoint, self.scheme, {**self.scales.tensors, **(Overrides(folder) if folder else {})}
        )
        return float(token_divergences(model, last_hidden(model, texts), [last_hidden(model, texts, fp8)]).mean())


@pytest.fixture(autouse=True)
def small_and_on_one_thread(monkeypatch):
    """These tensors are too small to share out, and threads that wait for a busy core slow them tenfold."""
    monkeypatch.setitem(BUDGETS, "standard", replace(BUDGETS["standard"], least_tokens=4096, block=32))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def words():
    """Byte tokens of text from a small vocabulary: narrow data, unlike the packaged texts."""

    @cache
    def make(count=8, length=128, seed=0):
        vocabulary = torch.randint(66, 92, (40, 4), generator=torch.Generator().manual_seed(99))
        chosen = torch.randint(40, (count, length // 4), generator=torch.Generator().manual_seed(seed))
        return [[0, *text[1:]] for text in vocabulary[chosen].flatten(1).tolist()]

    return make


@pytest.fixture
def make_case(words):
    def make(source, target="gaudi2", samples=None, **keys):
        checkpoint, samples = Checkpoint(source), samples or words()
        config = Quantization(**({"preset": "intel", "kv_cache": "bf16", "block_names": ()} | keys))
        scheme = resolve_scheme(config, target, checkpoint.architecture)
        ranges = measured_ranges(checkpoint.architecture, measure_samples(checkpoint, samples))
        return Case(checkpoint, scheme, compute_scales(checkpoint, scheme, ranges), samples, ranges.channels)

    return make

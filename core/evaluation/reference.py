"""Check the engine itself: set the served original beside Kiln's own layer-by-layer pass.

An engine that computes a model wrongly does so for the original and the candidate alike, so comparing those two
cannot show it. Any engine differs from float32 by BF16's rounding, and by how much depends on the model. So the pass
is made twice, exactly and with that rounding, and the engine's error is counted in multiples of the second's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import HEAD_TOKENS, LayerwiseModel
from kiln.core.evaluation.generation import Grade, Reply
from kiln.core.evaluation.suite import Answers, Suite
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.tuning.texts import in_batches

SAMPLES, SAMPLE_TOKENS = 4, 256
LEAST_NOISE = 1e-3  # nats. Below this a ratio means nothing
# Rounding tips a router's near tie in about one token of a hundred, whose error is then a hundred times the usual.
REROUTED_SHARE = 0.05


@dataclass(frozen=True)
class Probe:
    """A text, and the logprobs that the engine gave for its last tokens."""

    part: str  # prompts, decoding, or reference
    tokens: list[int]
    served: list[float]


@dataclass(frozen=True)
class EngineError:
    """Mean absolute differences from float32, in nats."""

    served: float
    rounding: float

    @property
    def ratio(self) -> float:
        return self.served / max(self.rounding, LEAST_NOISE)


def choose_probes(suite: Suite, answers: Answers) -> list[Probe]:
    """What counts first in the first samples, and the first continuations. None where the engine gave no logprobs."""
    probes, at = [], 0
    for index, tokens in enumerate(suite.samples[:SAMPLES] if answers.scores else ()):
        assert answers.scores
        start = suite.starts[index] if suite.starts else 1
        opening = tokens[: start - 1 + SAMPLE_TOKENS]
        probes.append(Probe("prompts", opening, answers.scores.logprobs[at : at + len(opening) - start]))
        at += len(tokens) - start
    for prompt, one in zip(
        suite.prompts[: min(SAMPLES, len(suite.prompts) - len(suite.long_samples))], answers.continuations, strict=False
    ):
        steps = list(zip(one.tokens, one.likeliest, strict=False))
        if steps and all(token in likeliest for token, likeliest in steps):
            tokens = [*prompt, *(int(token) for token, _ in steps)]
            probes.append(Probe("decoding", tokens, [likeliest[token] for token, likeliest in steps]))
    return probes


def reference_probes(graded: Sequence[tuple[Reply, Grade]]) -> list[Probe]:
    """The shortest texts that a reference scored. They show whether it serves this model, and serves it rightly."""
    shortest = sorted(graded, key=lambda pair: len(pair[0].prompt))[:SAMPLES]
    return [Probe("reference", [*reply.prompt, *reply.tokens], grade.chosen) for reply, grade in shortest]


@torch.no_grad()
def measure_engine(
    folder: Path, probes: Sequence[Probe], served_limit: int, progress: Progress = no_progress
) -> dict[str, EngineError]:
    """The engine's error by part. It runs on the CPU, with one layer in memory."""
    architecture = (checkpoint := Checkpoint(folder).served_at(served_limit)).architecture
    model = LayerwiseModel(checkpoint, torch.device("cpu"))
    embedded = [model.embed(batch) for batch in in_batches([probe.tokens for probe in probes], architecture)]
    batches, exact = [batch for batch, _ in embedded], [hidden for _, hidden in embedded]
    rounded, layers = [*map(_in_bf16, exact)], len(architecture.layers)
    for index in range(layers):
        progress(index, layers, "layers of the engine's check")
        run = partial(model.run_layer, layer := model.load_layer(index), index)
        exact = [*map(run, batches, exact)]
        for part in layer.modules():
            part.register_forward_pre_hook(lambda _, inputs: _in_bf16(inputs))
            part.register_forward_hook(lambda _, inputs, output: _in_bf16(output))
        rounded = [*map(run, batches, rounded)]

    lengths, errors = [len(probe.tokens) for probe in probes], dict[str, list[Any]]()
    for probe, *states in zip(probes, *(torch.cat(one, 1)[0].split(lengths) for one in (exact, rounded)), strict=True):
        count = len(probe.served)
        targets = torch.tensor(probe.tokens[-count:])
        true = _logprobs(model, nn.Identity(), states[0][-count - 1 : -1], targets)
        noisy = _logprobs(model, _in_bf16, states[1][-count - 1 : -1], targets)
        errors.setdefault(probe.part, []).append(np.abs(np.array([probe.served, noisy]) - true))
    spared = REROUTED_SHARE if architecture.experts else 0
    return {part: EngineError(*_trimmed_means(np.hstack(found), spared)) for part, found in errors.items()}


def _trimmed_means(errors: Any, share: float) -> list[float]:
    """Each row's mean, without that share of its largest values. A NaN is never left out."""
    kept = errors.shape[1] - int(share * errors.shape[1])
    return np.where(np.isnan(errors).any(1), np.nan, np.sort(errors)[:, :kept].mean(1)).tolist()


def _logprobs(model: LayerwiseModel, rounding: Any, states: Tensor, targets: Tensor) -> list[float]:
    chunks = zip(states.split(HEAD_TOKENS), targets.split(HEAD_TOKENS), strict=True)
    found = [rounding(model.logits(some)).log_softmax(-1).gather(1, wanted[:, None]) for some, wanted in chunks]
    return torch.cat(found)[:, 0].tolist()


def _in_bf16(value: Any) -> Any:
    """Round the floats in what a module takes or gives."""
    if isinstance(value, tuple):
        return tuple(map(_in_bf16, value))
    return value.bfloat16().float() if isinstance(value, Tensor) and value.dtype == torch.float32 else value

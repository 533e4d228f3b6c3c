"""Set two models' last states side by side, over the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kiln.core.calibration.layerwise import HEAD_TOKENS
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.evaluation.quality import LOWEST_LOGPROB, ExactScores, Scores
from kiln.core.host.allocator import return_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.progress import Progress, no_progress
from kiln.core.simulation.states import Subject, Text

Side = tuple[Subject, Path]  # and the folder of its states


@dataclass(frozen=True)
class Scored:
    """One text's counted positions. Each pair is of the original and the candidate."""

    logprobs: tuple[list[float], list[float]]
    top_tokens: tuple[list[int], list[int]]
    kl: list[float]


def score_states(
    original: Side, candidate: Side, texts: Sequence[Text], progress: Progress = no_progress
) -> list[Scored]:
    scored = run_for_device(original[0].device, _score, ((original, candidate), texts), progress)
    return_freed_memory()
    return scored


@torch.no_grad()
def _score(sides: tuple[Side, Side], texts: Sequence[Text], progress: Progress) -> list[Scored]:
    models = [subject.open() for subject, _ in sides]
    models[1].borrow_head(models[0])
    states = [TensorFiles(folder, [path.name for path in folder.glob("*.safetensors")]) for _, folder in sides]
    found, done, total = [], 0, sum(len(text.tokens) - text.start for text in texts)
    for number, text in enumerate(texts):
        found.append(scored := Scored(([], []), ([], []), []))
        for at in range(0, len(text.tokens) - text.start, HEAD_TOKENS):
            progress(done, total, "tokens scored")
            targets = torch.tensor(text.tokens[text.start + at :][:HEAD_TOKENS]).to(models[0].device)[:, None]
            tables = []
            for side, (model, stored) in enumerate(zip(models, states, strict=True)):
                hidden = stored.read_rows(str(number), at, at + HEAD_TOKENS).to(model.device, model.dtype)
                tables.append(table := model.logits(hidden).log_softmax(-1))
                # A broken model's NaN counts as the worst score there is.
                scored.logprobs[side].extend(
                    table.gather(1, targets)[:, 0].nan_to_num(LOWEST_LOGPROB, 0, LOWEST_LOGPROB).tolist()
                )
                scored.top_tokens[side].extend(table.argmax(-1).tolist())
            kl = tables[1].neg_().add_(tables[0]).mul_(tables[0].exp_()).sum(-1)
            scored.kl.extend(kl.nan_to_num(-LOWEST_LOGPROB, -LOWEST_LOGPROB).clamp_min(0).tolist())
            done += len(targets)
    return found


def as_scores(texts: Sequence[Text], scored: Sequence[Scored]) -> tuple[Scores, ExactScores]:
    """The original's and the candidate's, as the gate takes them from servers."""
    lengths, starts = [len(one.kl) for one in scored], tuple(text.start for text in texts)
    logprobs = [[value for one in scored for value in one.logprobs[side]] for side in (0, 1)]
    tops: list[list[int | str]] = [[token for one in scored for token in one.top_tokens[side]] for side in (0, 1)]
    kl = [value for one in scored for value in one.kl]
    original = Scores(logprobs[0], tops[0], lengths=lengths, starts=starts)
    return original, ExactScores(logprobs[1], tops[1], lengths=lengths, starts=starts, kl=kl)

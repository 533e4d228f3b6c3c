"""Take texts through a model, one layer in memory at a time, and keep the last layer's output where tokens count."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.calibration.batching import by_opening, pack, shared_starts
from kiln.core.calibration.journal import Journal
from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.calibration.rounds import batch_tokens
from kiln.core.calibration.statistics import Statistics
from kiln.core.calibration.threads import map_in_threads
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.host.accelerators import DeviceName, open_device
from kiln.core.host.allocator import return_freed_memory, reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.progress import Progress, no_progress, within
from kiln.core.simulation.arithmetic import Arithmetic


@dataclass(frozen=True)
class Text:
    tokens: tuple[int, ...]
    start: int  # its first token that counts


@dataclass(frozen=True)
class Subject:
    """A model, and how it computes."""

    folder: Path
    is_bundle: bool
    decodes: bool = False  # through its FP8 cache
    context: int | None = None
    device: DeviceName = "cpu"
    bf16: bool = False

    def open(self) -> LayerwiseModel:
        return LayerwiseModel(Checkpoint(self.folder).served_at(self.context), open_device(self.device), bf16=self.bf16)


def write_states(
    subject: Subject, texts: Sequence[Text], journal: Path, output: Path, progress: Progress = no_progress
) -> None:
    """Fill `output` with the states that predict each text's counted tokens, under its number. Resumes by layer."""
    run_for_device(subject.device, _write, (subject, texts, journal, output), progress)
    shutil.rmtree(journal, ignore_errors=True)
    return_freed_memory()


@torch.no_grad()
def _write(subject: Subject, texts: Sequence[Text], folder: Path, output: Path, progress: Progress) -> None:
    reuse_freed_memory()
    architecture = (model := subject.open()).checkpoint.architecture
    rounds = Arithmetic(subject.folder, architecture.model_type, decodes=subject.decodes) if subject.is_bundle else None
    samples = [list(text.tokens) for text in texts]
    numbers = {id(sample): number for number, sample in enumerate(samples)}
    groups = list(pack(by_opening(samples), batch_tokens(architecture, subject.device)))

    def run_layer(index: int) -> None:
        (report := within(progress, index, len(architecture.layers), "layers"))(0)
        module = model.load_layer(index)
        cache = rounds.apply(architecture.layers[index], module) if rounds else None

        def run_batch(position: int) -> None:
            if index:
                hidden = journal.read(index - 1, position).to(model.device)
            else:
                batches[position], hidden = model.embed(groups[position], shared_starts(groups[position]))
            hidden = model.run_layer(module, index, batches[position], hidden, cache=cache)
            if index < len(architecture.layers) - 1:
                journal.write(index, position, hidden)
                return
            own = [numbers[id(sample)] for sample in groups[position]]
            counted = _counted(hidden[0].cpu(), batches[position], [texts[number].start for number in own])
            save_tensors(
                dict(zip(map(str, own), counted, strict=True)), output / f"{position}.safetensors", {"format": "pt"}
            )

        for done, _ in enumerate(map_in_threads(run_batch, len(groups), model.device), 1):
            report(min(done / len(groups), 0.99))

    with closing(Journal(folder)) as journal:
        _, first = journal.start_again() if architecture.shares_cache else journal.resume()
        batches = {at: model.embed(one, shared_starts(one))[0] for at, one in enumerate(groups) if first}
        for index in range(first, len(architecture.layers)):
            run_layer(index)
            if index < len(architecture.layers) - 1:
                journal.commit(index, Statistics())


def _counted(hidden: Tensor, batch: PackedBatch, starts: list[int]) -> Iterator[Tensor]:
    at = lead = 0
    for length, shared, start in zip(batch.lengths, batch.shared, starts, strict=True):
        lead = lead if shared else at
        yield torch.cat([hidden[lead : lead + shared], hidden[at : at + length]])[start - 1 : -1].clone()
        at += length

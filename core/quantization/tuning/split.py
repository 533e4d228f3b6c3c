"""Tune layers apart. The workers first share out the texts to take them through a few layers, and then the layers."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load, save

from kiln.core.host.isolation import run_for_device
from kiln.core.parts import Part, Spread
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.tuning.report import MatrixReport
from kiln.core.quantization.tuning.store import Store
from kiln.core.quantization.tuning.stream import Hidden, Stream, Tuning

REPORTS = "reports"  # as JSON, among a layer's tensors


def tune_in_parts(tuning: Tuning, store: Store, spread: Spread, workers: int, progress: Progress) -> None:
    layers, (start, hidden) = tuning.checkpoint.architecture.layers, store.resume()
    for first in range(start, store.missing[-1] + 1, workers):
        window = range(first, min(first + workers, store.missing[-1] + 1))
        progress(first, len(layers), "layers")
        inputs = _layer_inputs(tuning, hidden, window, spread, workers)
        wanted = [index for index in window if index in store.missing]
        parts = []
        for index in wanted:
            own, outputs = tuning.for_modules(f"{layers[index].name}."), save(store.outputs(index))
            parts.append(_part(f"layer-{index}", _tune_layer, own, inputs[index], index, outputs))
        for index, content in zip(wanted, spread(parts), strict=True):
            tensors = load(content)
            reports = json.loads(tensors.pop(REPORTS).numpy().tobytes())
            store.keep_layer(index, tensors, [MatrixReport(**report) for report in reports])
            progress(index + 1, len(layers), "layers")
        if hidden := inputs[window.stop]:
            store.keep_hidden(window.stop, hidden)


def _layer_inputs(tuning: Tuning, hidden: Hidden, window: range, spread: Spread, workers: int) -> dict[int, Hidden]:
    """The input of each layer in the window, and of the next."""
    inputs = {index + 1: Hidden() for index in window} | {window.start: hidden}
    passed, parts = range(window.start, min(window.stop, len(tuning.checkpoint.architecture.layers) - 1)), []
    for worker in range(min(workers, len(tuning.batches)) if passed else 0):
        names = list(tuning.batches)[worker::workers]
        own = {name: hidden[name] for name in names if hidden}
        name = f"texts-{worker + 1}-of-{workers}-from-layer-{window.start}"
        parts.append(_part(name, _pass_through, tuning.for_modules("none."), own, names, passed))
    for content in spread(parts):
        for key, values in load(content).items():
            index, name = key.split("/")
            inputs[int(index)][name] = values
    return inputs


def _part(name: str, work: Callable[..., bytes], tuning: Tuning, hidden: Hidden, *arguments: object) -> Part:
    return Part(name, partial(_on_device, work, (tuning, save(hidden), *arguments), tuning.settings.device))


def _on_device(work: Callable[..., bytes], arguments: tuple[object, ...], device: str, scratch: Path) -> bytes:
    return run_for_device(device, work, arguments, no_progress)


@torch.no_grad()
def _pass_through(tuning: Tuning, hidden: bytes, names: list[str], layers: range, progress: Progress) -> bytes:
    stream, found = Stream(tuning, load(hidden), names), Hidden()
    for index in layers:
        stream.skip(index)
        found |= {f"{index + 1}/{name}": values for name, values in stream.hidden.items()}
    return save(found)


@torch.no_grad()
def _tune_layer(tuning: Tuning, hidden: bytes, index: int, outputs: bytes, progress: Progress) -> bytes:
    steps = list(Stream(tuning, load(hidden)).advance(index, load(outputs), lambda _: None).steps(0, lambda _: None))
    reports = json.dumps([asdict(report) for step in steps for report in step.reports]).encode()
    tensors = {name: tensor for step in steps for name, tensor in step.overrides.items()}
    return save(tensors | {REPORTS: torch.frombuffer(bytearray(reports), dtype=torch.uint8)})

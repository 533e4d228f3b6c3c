"""How well text fits a bundle's scales: run it through the bundle's own weights, and count at every rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.bundle.manifest import read_manifest
from kiln.core.calibration.attention import AttentionTensors
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.calibration.observers import EXPANDING, expanding_weight, latent_queries
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.host.accelerators import DeviceName, open_device
from kiln.core.host.allocator import reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Experts, Layer
from kiln.core.numerics.devices import DEVICES
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.scales import LARGEST_HEADROOM
from kiln.core.quantization.tuning.texts import in_batches

ROUNDS_TO_ZERO = 2.0**-10  # half of E4M3's smallest step
ROUND_SAMPLES = 64  # their activations stay in memory between layers
TOKEN_WEIGHT = 100_000  # the same for all, or the few tokens with huge activations would decide alone


@dataclass
class Tally:
    """Counts of the values that meet one module's scale. An expert layer's down projections count as one."""

    layer: int
    values: int = 0
    clipped: int = 0
    underflowed: int = 0
    headroom: float = LARGEST_HEADROOM  # the largest value that fits, over the largest seen

    @property
    def clip_share(self) -> float:
        return self.clipped / max(self.values, 1)

    @property
    def underflow_share(self) -> float:
        return self.underflowed / max(self.values, 1)

    def count(self, values: Tensor, scale: float, limit: float) -> None:
        sizes = values.abs()
        largest = float(sizes.max())
        self.values += sizes.numel()
        self.clipped += int(torch.count_nonzero(sizes > scale * limit)) if largest > scale * limit else 0
        zeros = sizes.numel() - int(torch.count_nonzero(sizes))
        self.underflowed += int(torch.count_nonzero(sizes <= scale * ROUNDS_TO_ZERO)) - zeros
        self.headroom = min(self.headroom, scale * limit / largest) if largest else self.headroom


@dataclass
class Fit:
    """How one set of samples fits a bundle's scales."""

    samples: int
    tokens: int
    modules: dict[str, Tally] = field(default_factory=dict)
    expert_tokens: dict[int, list[int]] = field(default_factory=dict)  # by layer
    # By layer, for the input of its last linear. Each token shares out TOKEN_WEIGHT by the sizes of its values.
    channel_loads: dict[int, list[int]] = field(default_factory=dict)


def measure_fit(
    bundle: Path, samples: Sequence[list[int]], device: DeviceName = "cpu", progress: Progress = no_progress
) -> Fit:
    return run_for_device(device, _measure, (bundle, samples, device), progress)


@torch.no_grad()
def _measure(bundle: Path, samples: Sequence[list[int]], device: DeviceName, progress: Progress) -> Fit:
    """The bundle is read as a model: after smoothing, only its own weights give values in its scales' units."""
    reuse_freed_memory()
    manifest = read_manifest(bundle)
    context = (manifest.verification and manifest.verification.max_model_len) or manifest.launch.max_model_len
    model, fit = (
        LayerwiseModel(Checkpoint(bundle).served_at(context), open_device(device)),
        Fit(len(samples), sum(map(len, samples))),
    )
    counter = _Counter(fit, TensorFiles(bundle), DEVICES[manifest.target].fp8_max)
    architecture = model.checkpoint.architecture
    layers, starts = architecture.layers, range(0, len(samples), ROUND_SAMPLES)
    for number, start in enumerate(starts):
        states = [model.embed(batch) for batch in in_batches(samples[start : start + ROUND_SAMPLES], architecture)]
        for index, layer in enumerate(layers):
            progress(number * len(layers) + index, len(starts) * len(layers), "layers")
            module = model.load_layer(index)
            see_attention = partial(counter.see_attention, index, layer, module)
            counter.watch(index, layer, module)
            states = [(batch, model.run_layer(module, index, batch, hidden, see_attention)) for batch, hidden in states]
            del module, see_attention  # before the next layer is loaded
    return fit


@dataclass(frozen=True)
class _Counter:
    fit: Fit
    stored: TensorFiles
    limit: float

    def watch(self, index: int, layer: Layer, module: nn.Module) -> None:
        for linear in layer.linears:
            see = partial(self._see, index, linear.name, f"{linear.members[0]}.input_scale")
            module.get_submodule(linear.module).register_forward_pre_hook(lambda _, inputs, see=see: see(inputs[0]))
        for last in layer.linears[-1:]:
            module.get_submodule(last.module).register_forward_pre_hook(partial(self._see_channels, index))
        if layer.latent:
            expanding = module.get_submodule(layer.linear(EXPANDING).module)
            expanding.register_forward_pre_hook(lambda _, inputs: self._see_cached(index, layer, "k", inputs[0]))
        if experts := layer.experts:
            routed: Any = module.get_submodule(experts.module)
            routed.register_forward_pre_hook(partial(self._see_routed, index, experts))
            down = f"{experts.name}.down"
            routed.observe = lambda at, inner: self._see(index, down, f"{experts.members(at)[-1]}.input_scale", inner)

    def see_attention(self, index: int, layer: Layer, module: nn.Module, attention: AttentionTensors) -> None:
        if layer.latent:  # the rest of a cache entry is counted where it is expanded
            self._see_cached(index, layer, "k", attention.k[0, :, layer.latent.plain :])
            for queries in latent_queries(attention, layer.latent, expanding_weight(layer, module)):
                self._see_cached(index, layer, "q", queries)
        for part in "" if layer.latent else "qkv":
            self._see_cached(index, layer, part, getattr(attention, part))

    def _see_cached(self, index: int, layer: Layer, part: str, values: Tensor) -> None:
        self._see(index, f"{layer.attention}.{part}", f"{layer.attention}.{part}_scale", values)

    def _see_channels(self, index: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        shares = nn.functional.normalize(inputs[0].flatten(0, -2).float(), p=1).abs_().sum(0)
        loads = (shares.cpu().double() * TOKEN_WEIGHT).round().long()
        self.fit.channel_loads[index] = (loads + torch.tensor(self.fit.channel_loads.get(index, 0))).tolist()

    def _see_routed(self, index: int, experts: Experts, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._see(index, f"{experts.name}.gate_up", f"{experts.members(0)[0]}.input_scale", inputs[0])
        counts = inputs[1].flatten().cpu().bincount(minlength=experts.count)
        self.fit.expert_tokens[index] = (counts + torch.tensor(self.fit.expert_tokens.get(index, 0))).tolist()

    def _see(self, index: int, module: str, scale: str, values: Tensor) -> None:
        """Count values against a stored scale. A module without one is in BF16, or scales each token as it comes."""
        if scale in self.stored.info:
            tally = self.fit.modules.setdefault(module, Tally(index))
            tally.count(values, float(self.stored.read(scale).max()), self.limit)

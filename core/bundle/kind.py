"""The contract of a bundle kind: all that differs between the forms in which Kiln prepares a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import Tensor

from kiln.core.bundle.estimate import Demand, Estimate
from kiln.core.bundle.manifest import Manifest
from kiln.core.choices import Target
from kiln.core.inc.nodes import Nodes
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.progress import Progress
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Quantization, Recipe, Serving


@dataclass(frozen=True)
class Contents:
    """What a bundle is made from."""

    checkpoint: Checkpoint
    scheme: Scheme
    scales: Scales = field(default_factory=Scales)
    ranks: Sequence[Nodes] = ()  # each rank's ranges, for INC's files; empty if nothing was measured
    overrides: Mapping[str, Tensor] = field(default_factory=dict)  # by their names in the bundle
    ready_files: Sequence[Path] = ()  # that hold nothing but overrides, and may be linked in as shards


class BundleKind(ABC):
    name: str  # the manifest's `kind`
    loader: Literal["stock", "fork"]  # which vllm-gaudi serves it
    has_own_scales: bool  # as tensors that can be listed and checked; if not, they are packed in with the weights

    @abstractmethod
    def takes(self, architecture: Architecture, config: Quantization) -> bool:
        """Whether this is the form for that model and recipe."""

    def fit_recipe(self, recipe: Recipe, architecture: Architecture, is_emulated: bool) -> Recipe:
        """Refuse what this kind cannot do, and set the keys that it fixes.

        `is_emulated` says that vllm-gaudi is to judge it without a card.
        """
        return recipe

    def check_index(self, folder: Path, architecture: Architecture) -> None:
        """Check what can be checked of a checkpoint whose weights have not arrived."""
        return

    @abstractmethod
    def scheme(self, config: Quantization, target: Target, architecture: Architecture) -> Scheme: ...

    @abstractmethod
    def check_loads(self, scheme: Scheme, architecture: Architecture, serving: Serving) -> None:
        """Refuse a bundle that its loader would not take."""

    @abstractmethod
    def needs_ranges(self, scheme: Scheme) -> bool:
        """Whether anything has to be measured."""

    @abstractmethod
    def estimate(
        self, recipe: Recipe, architecture: Architecture, scheme: Scheme, demand: Demand, fp8_source: bool
    ) -> Estimate: ...

    def dequantized_bytes(self, estimate: Estimate) -> int:
        """The size of the BF16 copy in which the CPU backend serves an FP8 source."""
        return 2 * estimate.parameters

    @abstractmethod
    def write(
        self, folder: Path, place: Path | None, contents: Contents, manifest: Manifest, progress: Progress
    ) -> Manifest:
        """Fill `folder`, resuming what a killed attempt left there, and return the manifest with the files' hashes.

        `place` is the one absolute path that the files may name.
        """

    @abstractmethod
    def lies_at(self, folder: Path, place: Path | None, manifest: Manifest) -> bool:
        """Whether the bundle was written for that place."""

    @abstractmethod
    def find_problems(self, folder: Path, manifest: Manifest, progress: Progress) -> list[str]:
        """Check the contents of files whose hashes hold."""


def keys_that_round_anew(config: Quantization) -> list[str]:
    """The keys that are set although a source's own FP8 weights cannot honour them."""
    lists = ("allow_names", "allow_types", "block_names", "block_types")
    keys = ("scale_method", *lists, "sensitivity", "keep_share", "max_kl")
    return [key for key in keys if getattr(config, key) != getattr(Quantization(), key)]

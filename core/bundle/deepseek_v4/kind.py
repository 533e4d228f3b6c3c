"""The bundle kind of DeepSeek V4 and V4.1: their published weights, cut into the rank files of the 1Cat fork."""

from itertools import product
from pathlib import Path
from typing import cast

from kiln.core.bundle.deepseek_v4.engram_files import tables_lie_at
from kiln.core.bundle.deepseek_v4.verify import find_rank_problems
from kiln.core.bundle.deepseek_v4.writing import write_rank_files
from kiln.core.bundle.estimate import LIBRARY_BYTES, Demand, Estimate, Footprint, size_up
from kiln.core.bundle.kind import BundleKind, Contents, keys_that_round_anew
from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.deepseek.catalog import check_index
from kiln.core.checkpoint.deepseek.config import is_v4_config
from kiln.core.checkpoint.deepseek.sizes import lasting_values, weight_sizes
from kiln.core.checkpoint.files import WEIGHTS_INDEX, read_weight_map
from kiln.core.choices import Target
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.deepseek_v4 import V4Checkpoint
from kiln.core.presets import PRESETS
from kiln.core.progress import Progress
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Quantization, Recipe, Serving, changed

STREAMING_BYTES = 1 << 29  # to write rank files a few rows at a time


class RankFiles(BundleKind):
    name, loader, has_own_scales = "rank-files", "fork", False

    def takes(self, architecture: Architecture, config: Quantization) -> bool:
        return is_v4_config(architecture.raw_config)

    def fit_recipe(self, recipe: Recipe, architecture: Architecture, is_emulated: bool) -> Recipe:
        label = architecture.config.label
        if recipe.until == "measure" or recipe.measure.recordings:
            raise InputError(
                f"{label} has dynamic scales, so there is nothing to calibrate. Use `kiln run` with no recordings."
            )
        if (preset := PRESETS[recipe.quantization.preset]).searches or preset.weight_format != "fp8":
            raise InputError(f"{label} comes quantized, and Kiln keeps its weights so. Leave out --preset.")
        if recipe.serving.dp > 1:
            raise InputError(f"{label} is served without data parallelism. Use --tp or --pp.")
        if recipe.serving.buckets:
            raise InputError(f"The fork that serves {label} on Gaudi takes no bucket file. Unset serving.buckets.")
        if is_emulated:
            raise InputError(
                f"The fork that serves {label} has kernels that only a card runs. Gate it with --backend cpu or hpu."
            )
        return changed(recipe, {"quantization.preset": "dynamic"})

    def check_index(self, folder: Path, architecture: Architecture) -> None:
        if (folder / WEIGHTS_INDEX).is_file():
            check_index(read_weight_map(folder), architecture.config, folder)

    def scheme(self, config: Quantization, target: Target, architecture: Architecture) -> Scheme:
        """A scheme that stands for what these models do anyway: weights keep their scales, and tokens get theirs."""
        others = {"inc_options": bool(config.inc_options), "kv_cache": config.kv_cache == "bf16"}
        if keys := keys_that_round_anew(config) + [key for key, is_set in others.items() if is_set]:
            raise InputError(
                f"{architecture.config.label} comes quantized, and Kiln keeps its weights and caches so. "
                f"Unset quantization.{keys[0]}."
            )
        return Scheme(target, "maxabs_pcs_pow2", "fp8")

    def check_loads(self, scheme: Scheme, architecture: Architecture, serving: Serving) -> None:
        """The architecture has checked the parallel sizes, and nothing else can differ."""

    def needs_ranges(self, scheme: Scheme) -> bool:
        return False

    def estimate(
        self, recipe: Recipe, architecture: Architecture, scheme: Scheme, demand: Demand, fp8_source: bool
    ) -> Estimate:
        """Estimate with weights of unchanged size, a whole cache on every rank, and Engram tables on the host."""
        config, serving = architecture.config, recipe.serving
        sizes = weight_sizes(config)
        needs = Footprint(sizes.card_bytes, lasting_values(config))
        every = [*product(architecture.parallel_sizes(), range(1, len(config.stage_starts) + 2))]
        source = sizes.card_bytes + sizes.host_bytes
        bundle = source + (sizes.sidecar_bytes if scheme.target == "gaudi2" else 0)
        return Estimate(
            parameters=sizes.parameters,
            source_bytes=source,
            bundle_bytes=bundle,
            scratch_bytes=0,
            memory_bytes=LIBRARY_BYTES + STREAMING_BYTES,
            **size_up(needs, needs, scheme.device, demand, (serving.tp, serving.pp), every),
        )

    def dequantized_bytes(self, estimate: Estimate) -> int:
        return 0  # the CPU backend reads the published files

    def write(
        self, folder: Path, place: Path | None, contents: Contents, manifest: Manifest, progress: Progress
    ) -> Manifest:
        return write_rank_files(folder, place, cast(V4Checkpoint, contents.checkpoint), manifest, progress)

    def lies_at(self, folder: Path, place: Path | None, manifest: Manifest) -> bool:
        return tables_lie_at(folder, place)

    def find_problems(self, folder: Path, manifest: Manifest, progress: Progress) -> list[str]:
        return find_rank_problems(folder, manifest, progress)

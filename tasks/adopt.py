"""Stage `bundle` for a checkpoint that another tool quantized: check it against the target, and copy it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.bundle.adopted import check_same_shape, files_to_adopt, largest_fp8_value, write_adopted
from kiln.core.bundle.manifest import NO_DATA, LaunchSettings, Manifest
from kiln.core.bundle.origins import Origin, remember_origin
from kiln.core.bundle.writing import holds_build
from kiln.core.checkpoint.adapter_config import with_base
from kiln.core.checkpoint.int4_source import has_four_bits, is_plain
from kiln.core.checkpoint.source_card import read_card
from kiln.core.disk.cache import KILN_VERSION
from kiln.core.disk.files import files_sha256, fingerprint
from kiln.core.errors import InputError
from kiln.core.models.pinned import Model
from kiln.core.numerics.devices import DEVICES
from kiln.core.planning.plan import Plan
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.recipe import Recipe, changed
from kiln.serving.backends import BACKENDS, choose_backend
from kiln.serving.deployment import config_in, declares_fp8_cache, family_in
from kiln.serving.gaudi.fork_launchers import LAUNCHERS
from kiln.serving.gaudi.limits import check_format
from kiln.tasks.checkpoint import source_record
from kiln.tasks.locating import locate
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)

UNNAMED = "(not named)"


@dataclass(frozen=True)
class ForeignCheckpoint:
    """It has no manifest, so the recipe says what it was made from, and for which cards."""

    folder: Path

    def recipe_from(self, path: Path | None, overrides: Mapping[str, Any]) -> Recipe:
        recipe = load_recipe(path, overrides, Recipe(model=UNNAMED))
        if recipe.model == UNNAMED:
            raise InputError(f"{self.folder} was not made by Kiln, so it does not name its original. Give --model.")
        return recipe

    def resolve(self, recipe: Recipe) -> Recipe:
        """Refuse what could not be served, and drop the keys that only make a bundle."""
        folder, original = (
            self.folder,
            with_base(locate(recipe.model, recipe.revision), recipe.base, recipe.base_revision, locate),
        )
        check_format(config_in(folder))
        if family_in(folder) in LAUNCHERS:
            raise InputError("This model is served from files that Kiln cuts for it. Use `kiln run --model`.")
        quantization = config_in(folder)["quantization_config"]
        if not (BACKENDS[choose_backend(recipe.serving.backend)].gaudi_plugin or is_plain(quantization)):
            raise InputError(
                "The backend cpu serves FP8, or symmetric 4-bit weights without g_idx, in the compressed-tensors "
                f"format, and {folder} is not that. Judge it with --backend hpu or emulated."
            )
        check_same_shape(folder, original.read_config())
        if original.config_path().parent.resolve() == folder:
            raise InputError("A checkpoint cannot be judged against itself. Name its original with --model.")
        source, column = recipe.held_out
        values = {"benchmark.source": source, "benchmark.column": column, "serving.rank_files": False}
        if has_four_bits(quantization) or quantization.get("bits") == 4:
            values["gate.defaults"] = recipe.gate.defaults or "int4"
        return changed(recipe, values | {"until": "gate" if recipe.until == "gate" else None})


@stage("bundle")
def adopt_checkpoint(run: Run, plan: Plan, given: ForeignCheckpoint, model: Model) -> Path:
    """The bundle that stands for it under KILN_HOME. The user's folder is only read."""
    origin, device = plan.model.source, DEVICES[target := plan.quant.scheme.target]
    if beyond_range := (largest := largest_fp8_value(given.folder, run.progress)) > device.fp8_max:
        log.info(
            "Its weights reach %g, and %s holds %g, so they are halved as they load.",
            largest,
            device.label,
            device.fp8_max,
        )
    launch = LaunchSettings(
        kv_cache="fp8" if declares_fp8_cache(given.folder) else "bf16",
        beyond_range=beyond_range,
        **plan.recipe.serving.model_dump(include=set(LaunchSettings.model_fields)),
    )
    source = source_record(origin, model)
    digests = files_sha256({name: given.folder / name for name in files_to_adopt(given.folder)})
    key = fingerprint("adopted", digests, source.model_dump(), launch.model_dump(), target)
    folder = run.home.bundles / f"{plan.name}-{key[:12]}"
    run.resources.enter_context(run.entry("in-use", fingerprint(str(folder))).locked())
    remember_origin(run.home, key, Origin(origin.model, None, origin.base.model if origin.base else None))
    run.tracker.tags({"kiln.bundle": str(folder)})
    run.cached = holds_build(folder, key)
    if not run.cached:
        manifest = Manifest(
            kind="adopted",
            kiln_version=KILN_VERSION,
            build_key=key,
            source=source.model_copy(update={"card": read_card(origin)}),
            recipe={},
            data=NO_DATA,
            target=target,
            scale_method=None,
            launch=launch,
        )
        write_adopted(given.folder, digests, folder, manifest)
    return folder

"""Stage `bundle`: take up a bundle that another run, perhaps on another host, has prepared."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.core.bundle.adopted import is_quantized_checkpoint
from kiln.core.bundle.manifest import NO_DATA, Manifest, TextRecord, is_bundle, read_manifest
from kiln.core.bundle.origins import Origin, draw_again, find_origin, kind_of_text
from kiln.core.bundle.output_folder import link_bundle
from kiln.core.checkpoint.source import model_label
from kiln.core.data.sources import Source, resolve_source
from kiln.core.disk.files import fingerprint
from kiln.core.disk.home import open_home
from kiln.core.errors import InputError
from kiln.core.evaluation.gaps import Gap
from kiln.core.models.pinned import Model
from kiln.core.planning.inputs import Inputs, find_inputs
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.recipe import DEMO, DEMO_SUBJECT, Data, Recipe, changed, default_name, is_packaged
from kiln.serving.plan import ServePlan
from kiln.tasks.adopt import ForeignCheckpoint
from kiln.tasks.dataset import describe_texts
from kiln.tasks.locating import locate
from kiln.tasks.registry.stored_bundle import fetch_version
from kiln.tasks.registry.versions import resolve_version
from kiln.tasks.runtime.run import Run, stage
from kiln.tasks.runtime.tracking import mlflow_client

UNKNOWN = "(not known on this host)"


@dataclass(frozen=True)
class GivenBundle:
    folder: Path
    manifest: Manifest
    origin: Origin
    version: Any | None  # MLflow's, if it came from the registry

    def recipe_from(self, path: Path | None, overrides: Mapping[str, Any]) -> Recipe:
        """Load the recipe to judge it by. The demo's limits apply only to the demo's bundle under its name."""
        is_demo = (self.origin.model, self.manifest.recipe.get("data")) == (DEMO.model, DEMO.data.model_dump())
        has_its_name = not self.version or self.version.name == default_name(DEMO.model, self.manifest.target)
        if is_demo and has_its_name and not path and not overrides.keys() & set(DEMO_SUBJECT):
            return load_recipe(None, overrides)
        recipe = load_recipe(path, overrides, Recipe(model=self.origin.model or UNKNOWN))
        if recipe.model == UNKNOWN:
            raise InputError("The gate needs the bundle's original, and this host did not prepare it. Give --model.")
        return recipe

    def resolve(self, recipe: Recipe) -> Recipe:
        """Complete the recipe with the manifest's word on all that made the bundle."""
        manifest = self.manifest
        values: dict[str, Any] = {
            f"{section}.{key}": value
            for section in ("data", "quantization")
            for key, value in manifest.recipe.get(section, {}).items()
        }
        if recipe.quantization.kv_cache == "fp8":  # insists on it, whatever the plugin
            values["quantization.kv_cache"] = "fp8"
        layout = (
            manifest.launch.model_dump(exclude={"kv_cache", "beyond_range"}, exclude_none=True) | recipe.serving.parsers
        )
        values |= {f"serving.{key}": value for key, value in layout.items()}
        name = recipe.name or (self.version and self.version.name)
        values["name"] = name or default_name(model_label(self.origin.model or recipe.model), manifest.target)
        values |= {"target": manifest.target, "until": "gate" if recipe.until == "gate" else None}
        values |= {"data.source": self.origin.data or UNKNOWN, "data.log_example": recipe.data.log_example}
        values["benchmark.source"], values["benchmark.column"] = self._held_out(recipe, changed(recipe, values))
        if recipe.model == manifest.source.model:
            values["revision"] = manifest.source.revision
        if base := manifest.source.base:
            values["base"] = recipe.base or (self.origin.base if recipe.model == self.origin.model else None)
            values["base_revision"] = base.revision if values["base"] in (None, base.model) else recipe.base_revision
        return changed(recipe, values)

    def _held_out(self, given: Recipe, made_with: Recipe) -> tuple[str, str | None]:
        """Choose the held-out text: the recipe's, or the user's data from the recipe or from the bundle's origin."""
        if given.benchmark.source and not given.schedule.traffic:  # a schedule names its data for any host
            resolve_source(given.benchmark.source)
        for recipe in () if given.benchmark.source else (given, made_with):
            if kind_of_text(open_home(), recipe.data.source) == "own" and _find_source(recipe.data.source):
                return recipe.held_out
        return given.held_out


def find_prepared(bundle: str) -> GivenBundle | ForeignCheckpoint:
    home = open_home()
    version = resolve_version(mlflow_client(home), bundle) if bundle.startswith("models:") else None
    folder = (fetch_version(home, version) if version else Path(bundle)).expanduser().resolve()
    if not is_bundle(folder) and is_quantized_checkpoint(folder):
        return ForeignCheckpoint(folder)
    manifest = read_manifest(folder)
    origin = find_origin(home, manifest)
    tags = version.tags if version else {}
    known = Origin(origin.model or tags.get("kiln.model"), origin.data, origin.base or tags.get("kiln.base"))
    return GivenBundle(folder, manifest, known, version)


def inputs_to_judge(recipe: Recipe) -> Inputs:
    """Find the inputs of a plan that only judges. Its host need not have what the bundle was made from.

    If it lacks the recipe's held-out text too, the packaged texts stand in, and `missing_held_out` says so.
    """
    source, column = recipe.held_out
    unneeded = ("benchmark.source", "measure.recordings", "hand_over", "output")
    device = "cpu" if recipe.measure.device == "cpu" else "auto"  # this host may lack the one that measured
    values = dict.fromkeys(unneeded) | {"data.source": Data().source, "measure.device": device, "workers": 1}
    inputs = find_inputs(changed(recipe, values), locate)
    held_out = inputs.held_out and replace(inputs.held_out, source=_find_source(source) or inputs.held_out.source)
    recipe = changed(inputs.recipe, {"benchmark.source": source, "benchmark.column": column})
    return replace(inputs, recipe=recipe, data=None, held_out=held_out, search=None)


@stage("bundle")
def take_bundle(run: Run, prepared: GivenBundle, model: Model, given: Recipe) -> tuple[Path, TextRecord | None]:
    """Check that it was made from this model. Returns its folder, and what is known of its calibration text.

    The gate writes its verdict into the manifest, so a version in the registry is judged as a copy.
    """
    folder, manifest = prepared.folder, prepared.manifest
    theirs = manifest.source.model_copy(update={"files": model.digests}).tokenizer
    retokenized = min((name for name, _ in theirs.items() ^ manifest.source.tokenizer.items()), default=None)
    if other := manifest.source.first_difference(model.digests) or retokenized:
        raise InputError(
            f"The bundle was not made from {given.model}: {other} differs. Name its original with --model."
        )
    if prepared.version:
        folder = run.home.bundles / f"{prepared.version.name}-{manifest.build_key[:12]}-judged"
    run.resources.enter_context(run.entry("in-use", fingerprint(str(folder))).locked())
    if prepared.version:
        link_bundle(prepared.folder, folder)
    run.tracker.tags({"kiln.bundle": str(folder)})
    if manifest.texts or not _is_calibrated_on_text(manifest):
        return folder, manifest.texts
    source = prepared.origin.data  # a manifest of version 1 names it, and not its rows
    samples = draw_again(manifest, [source, given.data.source], model.checkpoint.load_tokenizer())
    return folder, describe_texts(run.home, str(source), samples, 0) if samples else None


def missing_held_out(plan: ServePlan) -> list[Gap]:
    if plan.held_out.source.name == plan.recipe.held_out[0]:
        return []
    reason = "the held-out data is not on this host, so it was judged on the packaged texts"
    return [Gap("held-out rows of its own data", f"{reason}; give --eval-data")]


def missing_texts(prepared: GivenBundle, texts: TextRecord | None, given: Recipe, plan: ServePlan) -> list[Gap]:
    """List what the gate lacks. `given` is the recipe as it came, and `plan` holds what was found on this host."""
    if not _is_calibrated_on_text(prepared.manifest):
        return []
    is_own = texts.kind != "packaged" if texts else not is_packaged(prepared.origin.data or "")
    if is_own and not (plan.held_out.is_own or given.benchmark.source):
        reason = "it was calibrated on your data, which is not on this host, so it was judged on the packaged texts"
        return [Gap("held-out rows of its own data", f"{reason}; give --eval-data")]
    if not texts and plan.held_out.is_own:
        reason = "its calibration data is gone or has changed, so the rows that it was judged on may not be held out"
        return [Gap("no overlap with calibration", f"{reason}; restore that data, or prepare it again")]
    return []


def _is_calibrated_on_text(manifest: Manifest) -> bool:
    return bool(manifest.texts or (manifest.data != NO_DATA and manifest.data.samples))


def _find_source(source: str) -> Source | None:
    try:
        return resolve_source(source)
    except InputError:
        return None

"""Stage `bundle`: take up a bundle that another run, perhaps on another host, has prepared."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.core.bundle.manifest import NO_DATA, Manifest, TextRecord, read_manifest
from kiln.core.bundle.origins import Origin, draw_again, find_origin, kind_of_text
from kiln.core.bundle.output_folder import link_bundle
from kiln.core.checkpoint.source import model_label
from kiln.core.data.sources import resolve_source
from kiln.core.disk.files import fingerprint
from kiln.core.disk.home import open_home
from kiln.core.errors import InputError
from kiln.core.evaluation.findings import Gap
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.recipe import DEMO, DEMO_SUBJECT, Data, Recipe, changed, default_name, is_packaged
from kiln.tasks.checkpoint import Model
from kiln.tasks.dataset import describe_texts
from kiln.tasks.plan import Plan, plan_run
from kiln.tasks.registry.stored_bundle import fetch_version
from kiln.tasks.registry.versions import resolve_version
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage
from kiln.tasks.runtime.tracking import mlflow_client

UNKNOWN = "(not known on this host)"


@dataclass(frozen=True)
class Prepared:
    folder: Path
    manifest: Manifest
    origin: Origin
    version: Any | None  # MLflow's, if it came from the registry

    def recipe_from(self, path: Path | None, overrides: Mapping[str, Any]) -> Recipe:
        """The demo's limits apply only to the demo's own bundle, under the demo's own name."""
        is_demo = (self.origin.model, self.manifest.recipe.get("data")) == (DEMO.model, DEMO.data.model_dump())
        has_its_name = not self.version or self.version.name == default_name(DEMO.model, self.manifest.target)
        if is_demo and has_its_name and not path and not overrides.keys() & set(DEMO_SUBJECT):
            return load_recipe(None, overrides)
        recipe = load_recipe(path, overrides, Recipe(model=self.origin.model or UNKNOWN))
        if recipe.model == UNKNOWN:
            raise InputError("The gate needs the bundle's original, and this host did not prepare it. Give --model.")
        return recipe

    def settle(self, recipe: Recipe) -> Recipe:
        """With the manifest's word on all that made the bundle."""
        manifest = self.manifest
        values: dict[str, Any] = {
            f"{section}.{key}": value
            for section in ("data", "quantization")
            for key, value in manifest.recipe.get(section, {}).items()
        }
        if recipe.quantization.kv_cache == "fp8":  # insists on it, whatever the plugin
            values["quantization.kv_cache"] = "fp8"
        layout = manifest.launch.model_dump(exclude={"kv_cache"}, exclude_none=True)
        values |= {f"serving.{key}": value for key, value in layout.items()}
        name = recipe.name or (self.version and self.version.name)
        values["name"] = name or default_name(model_label(self.origin.model or recipe.model), manifest.target)
        values |= {"target": manifest.target, "until": "gate" if recipe.until == "gate" else None}
        values |= {"data.source": self.origin.data or UNKNOWN, "data.log_example": recipe.data.log_example}
        values["benchmark.source"], values["benchmark.column"] = self._held_out(recipe, changed(recipe, values))
        if recipe.model == manifest.source.model:
            values["revision"] = manifest.source.revision
        return changed(recipe, values)

    def _held_out(self, given: Recipe, made_with: Recipe) -> tuple[str, str | None]:
        """Unless the recipe names it, the user's data: as the recipe has it, or else where the bundle found it."""
        if given.benchmark.source and not given.schedule.traffic:  # a schedule names its data for any host
            resolve_source(given.benchmark.source)
        for recipe in () if given.benchmark.source else (given, made_with):
            if kind_of_text(open_home(), recipe.data.source) == "own" and _is_here(recipe.data.source):
                return recipe.held_out
        return given.held_out


def find_prepared(bundle: str) -> Prepared:
    home = open_home()
    version = resolve_version(mlflow_client(home), bundle) if bundle.startswith("models:") else None
    folder = (fetch_version(home, version) if version else Path(bundle)).expanduser().resolve()
    manifest = read_manifest(folder)
    origin = find_origin(home, manifest)
    return Prepared(
        folder, manifest, Origin(origin.model or (version and version.tags.get("kiln.model")), origin.data), version
    )


def without_preparation(recipe: Recipe) -> Recipe:
    """For a plan that only judges, on a host that need not have what the bundle was made from."""
    values = {
        "data.source": Data().source,
        "benchmark.source": None,
        "measure.recordings": None,
        "measure.device": "cpu",
    }
    return changed(recipe, values | {"hand_over": None, "output": None, "workers": 1})


def plan_to_judge(recipe: Recipe) -> Plan:
    """With the packaged texts, if this host lacks the recipe's held-out text. `missing_texts` then says so."""
    plan, (source, column) = plan_run(without_preparation(recipe)), recipe.held_out
    recipe = changed(plan.recipe, {"benchmark.source": source, "benchmark.column": column})
    return replace(
        plan, recipe=recipe, data=None, evaluation=resolve_source(source) if _is_here(source) else plan.evaluation
    )


@stage("bundle")
def take_bundle(prepared: Prepared, model: Model, given: Recipe) -> tuple[Path, TextRecord | None]:
    """With what is known of its calibration text.

    The gate writes its verdict into the manifest, so a version in the registry is judged as a copy.
    """
    run, folder, manifest = current_run(), prepared.folder, prepared.manifest
    theirs = manifest.source.model_copy(update={"files": model.digests}).tokenizer
    retokenized = min((name for name, _ in theirs.items() ^ manifest.source.tokenizer.items()), default=None)
    if other := manifest.source.first_difference(model.digests) or retokenized:
        raise InputError(
            f"The bundle was not made from {model.checkpoint.folder}: {other} differs. Name its original with --model."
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


def missing_texts(prepared: Prepared, texts: TextRecord | None, given: Recipe, plan: Plan) -> list[Gap]:
    """`given` is the recipe as it came, and `plan` holds what was found on this host."""
    if plan.evaluation and plan.evaluation.name != plan.recipe.held_out[0]:
        reason = "the held-out data is not on this host, so it was judged on the packaged texts"
        return [Gap("held-out rows of its own data", f"{reason}; give --eval-data")]
    if not _is_calibrated_on_text(prepared.manifest):
        return []
    is_own = texts.kind != "packaged" if texts else not is_packaged(prepared.origin.data or "")
    if is_own and not (plan.judges_own_text or given.benchmark.source):
        reason = "it was calibrated on your data, which is not on this host, so it was judged on the packaged texts"
        return [Gap("held-out rows of its own data", f"{reason}; give --eval-data")]
    if not texts and plan.judges_own_text:
        reason = "its calibration data is gone or has changed, so the rows that it was judged on may not be held out"
        return [Gap("no overlap with calibration", f"{reason}; restore that data, or prepare it again")]
    return []


def _is_calibrated_on_text(manifest: Manifest) -> bool:
    return bool(manifest.texts or (manifest.data != NO_DATA and manifest.data.samples))


def _is_here(source: str) -> bool:
    try:
        return bool(resolve_source(source))
    except InputError:
        return False

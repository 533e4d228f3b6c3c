"""Stages `prepare` and `verify`: write the bundle, then check it from its files alone."""

import logging
import shutil
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.bundle.compressed.bundle import holds_build, write_bundle
from kiln.core.bundle.compressed.loader_guards import stock_vllm_obstacles
from kiln.core.bundle.compressed.split import RoundedElsewhere
from kiln.core.bundle.compressed.weights import Overrides
from kiln.core.bundle.conversion import REPORT_FILE
from kiln.core.bundle.manifest import CARD, MANIFEST, LaunchSettings, Manifest, SourceRecord, read_manifest
from kiln.core.bundle.origins import Origin, absolute_source, remember_origin
from kiln.core.bundle.output_folder import candidate_folder, holds_release, install
from kiln.core.bundle.verify import verify_bundle
from kiln.core.checkpoint.source import read_json_object
from kiln.core.disk.cache import KILN_VERSION, input_key
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.core.recipe import Recipe, is_packaged
from kiln.tasks.checkpoint import Model
from kiln.tasks.cluster.parts import leave_ray, over_ray
from kiln.tasks.dataset import Datasets
from kiln.tasks.plan import Plan
from kiln.tasks.registry.champion import find_champion
from kiln.tasks.reporting.bundle_scales import log_bundle_scales
from kiln.tasks.reporting.ranges import Ranges
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage
from kiln.tasks.scales import ChosenScales

log = logging.getLogger(__name__)

# The manifest leaves out where the bundle goes and how it is judged: neither changes its files.
_DECIDING_KEYS = {"format_version", "data", "measure", "quantization"}
_LAUNCH_KEYS = {"tp", "pp", "dp", "expert_parallel", "rank_files", "max_model_len", "max_num_seqs"}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    spares_release: bool = True  # False where this very folder was given to be judged, and takes this verdict


@stage("prepare")
def prepare_bundle(plan: Plan, model: Model, datasets: Datasets, ranges: Ranges, chosen: ChosenScales) -> Path:
    run, recipe = current_run(), plan.recipe
    hub_id = plan.source.model if plan.source.commit else None
    source = SourceRecord(model=hub_id, revision=plan.source.commit, files=model.digests)
    layout = recipe.serving.model_dump(include=_LAUNCH_KEYS)
    launch = LaunchSettings(kv_cache=plan.scheme.kv_cache, **layout)
    texts = datasets.texts and datasets.texts.model_dump()
    key = input_key(chosen.key, source.model_dump(), launch.model_dump(), recipe.quantization.model_dump(), texts)
    folder = plan.output or run.home.bundles / f"{plan.name}-{key[:12]}"
    # Until the run ends, lest another replace the bundle between its benchmark and its promotion.
    run.resources.enter_context(run.entry("in-use", fingerprint(str(folder))).locked())
    if not plan.output:
        _drop_if_unreadable(folder)
    if plan.output:
        _install_if_champion(plan.name, plan.output)
    run.cached = holds_build(folder, key, plan.output)
    if plan.output and not run.cached and holds_release(folder):
        folder = candidate_folder(folder)
        log.info("%s holds a release, which stays until this one has passed. This one goes to %s.", plan.output, folder)
        run.cached = holds_build(folder, key, plan.output)
    remember_origin(run.home, key, Origin(plan.source.model, absolute_source(plan.data.name) if plan.data else None))
    for obstacle in stock_vllm_obstacles(plan.scheme, plan.architecture):
        log.warning("%s", obstacle)
    if not run.cached:
        manifest = Manifest(
            kiln_version=KILN_VERSION,
            build_key=key,
            source=source,
            recipe=_shareable(recipe),
            data=ranges.data,
            target=plan.scheme.target,
            scale_method=plan.scheme.scale_method,
            launch=launch,
            texts=datasets.texts,
        )
        ranks = ranges.ranks(launch.tp)
        with _rounded_weights(plan, model, chosen) as overrides:
            write_bundle(
                folder,
                model.checkpoint,
                plan.scheme,
                chosen.scales,
                ranks,
                manifest,
                run.progress,
                overrides,
                plan.output,
            )
    folder.touch()  # pruning goes by the last use
    leave_ray()
    if (folder / "inc").is_dir():
        run.tracker.artifact(folder / "inc", "measurements/inc")
    if (folder / REPORT_FILE).is_file():
        _report_conversion(folder / REPORT_FILE)
    run.tracker.tags({"kiln.bundle": str(folder)})
    return folder


def _install_if_champion(name: str, output: Path) -> None:
    """The candidate beside the output may since have been approved, or have passed `kiln promote`."""
    beside = candidate_folder(output)
    champion = find_champion(name) if holds_release(output) and holds_release(beside) else None
    if champion and champion.is_bundle(read_manifest(beside)) and not champion.is_bundle(read_manifest(output)):
        log.info("The bundle in %s has become the champion, and moves to %s.", beside, output)
        install(beside, output)


def _shareable(recipe: Recipe) -> dict[str, Any]:
    """Without the name of any file of the user's."""
    private = {"measure": {"recordings"}, "data": set() if is_packaged(recipe.data.source) else {"source"}}
    return recipe.model_dump(mode="json", include=_DECIDING_KEYS, exclude=private)


def _report_conversion(path: Path) -> None:
    report, tracker = read_json_object(path), current_run().tracker
    tracker.artifact(path, "conversion")
    tracker.metrics({"conversion/changed_values": report["changed"]})
    log.info(
        "Converting the FP8 weights (%s) changed %s values; see %s.", report["rule"], f"{report['changed']:,}", path
    )


def _rounded_weights(plan: Plan, model: Model, chosen: ChosenScales) -> AbstractContextManager[Overrides | None]:
    if plan.recipe.workers == 1 or plan.scheme.keeps_source:
        return nullcontext(chosen.overrides)
    spread = over_ray(plan.recipe.workers, model, chosen.key)
    return closing(RoundedElsewhere(model.checkpoint, plan.scheme, chosen.scales, chosen.overrides, spread))


def _drop_if_unreadable(folder: Path) -> None:
    """For a folder under KILN_HOME, which is Kiln's own even without a manifest to prove it."""
    try:
        read_manifest(folder)
    except InputError:
        shutil.rmtree(folder, ignore_errors=True)


@stage("verify")
def verify_prepared(folder: Path, chosen: ChosenScales | None = None) -> Bundle:
    run = current_run()
    manifest = verify_bundle(folder, run.progress)
    run.tracker.artifact(folder / MANIFEST)
    run.tracker.tags({"kiln.build_key": manifest.build_key})
    size = sum((folder / name).stat().st_size for name in manifest.files.keys() - {CARD})
    run.tracker.metrics({"bundle/megabytes": size / 1e6})
    log_bundle_scales(folder, manifest, chosen)
    return Bundle(folder, manifest)

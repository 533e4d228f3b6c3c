"""Stages `prepare` and `verify`: write the bundle, then check it from its files alone."""

import logging
import shutil
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kiln.core.bundle.compressed.loader_guards import stock_vllm_obstacles
from kiln.core.bundle.compressed.split import RoundedElsewhere
from kiln.core.bundle.compressed.stored_scales import activation_ranges
from kiln.core.bundle.compressed.weights import Overrides
from kiln.core.bundle.conversion import REPORT_FILE
from kiln.core.bundle.kind import Contents
from kiln.core.bundle.manifest import (
    CARD,
    MANIFEST,
    Bundle,
    LaunchSettings,
    Manifest,
    TextRecord,
    read_manifest,
)
from kiln.core.bundle.origins import Origin, remember_origin
from kiln.core.bundle.output_folder import candidate_folder, holds_release
from kiln.core.bundle.ranges import Ranges
from kiln.core.bundle.shares import count_shares
from kiln.core.bundle.verify import verify_bundle
from kiln.core.bundle.writing import holds_build, write_bundle
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.source_card import read_card
from kiln.core.data.options import absolute_source
from kiln.core.disk.cache import KILN_VERSION, input_key
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.tuning.overrides import Overrides as TunedFiles
from kiln.core.recipe import Recipe, is_packaged
from kiln.tasks.checkpoint import source_record
from kiln.tasks.reporting.bundle_scales import log_bundle_scales
from kiln.tasks.runtime.run import Run, stage
from kiln.tasks.scales import ChosenScales

log = logging.getLogger(__name__)

# The manifest leaves out where the bundle goes and how it is judged: neither changes its files.
_DECIDING_KEYS = {"format_version", "data", "measure", "quantization"}


@stage("prepare")
def prepare_bundle(
    run: Run, plan: Plan, quant: QuantPlan, model: Model, texts: TextRecord | None, ranges: Ranges, chosen: ChosenScales
) -> Path:
    recipe, origin = plan.recipe, plan.model.source
    source = source_record(origin, model)
    layout = recipe.serving.model_dump(include=set(LaunchSettings.model_fields))
    launch = LaunchSettings(kv_cache=quant.scheme.kv_cache, **layout)
    key = input_key(
        "prepare", chosen.key, [part and part.model_dump() for part in (source, launch, recipe.quantization, texts)]
    )
    folder = plan.output or run.home.bundles / f"{plan.name}-{key[:12]}"
    # Until the run ends, lest another replace the bundle between its benchmark and its promotion.
    run.resources.enter_context(run.entry("in-use", fingerprint(str(folder))).locked())
    if not plan.output:
        _drop_if_unreadable(folder)
    run.cached = holds_build(folder, key, plan.output)
    if plan.output and not run.cached and holds_release(folder):
        folder = candidate_folder(folder)
        log.info("%s holds a release, which stays until this one has passed. This one goes to %s.", plan.output, folder)
        run.cached = holds_build(folder, key, plan.output)
    remember_origin(
        run.home,
        key,
        Origin(
            origin.model,
            absolute_source(quant.data.name) if quant.data else None,
            origin.base.model if origin.base else None,
        ),
    )
    for obstacle in stock_vllm_obstacles(quant.scheme, quant.architecture):
        log.warning("%s", obstacle)
    if not run.cached:
        manifest = Manifest(
            kiln_version=KILN_VERSION,
            build_key=key,
            source=source.model_copy(update={"card": read_card(origin)}),
            recipe=_shareable(recipe),
            data=ranges.data,
            target=quant.scheme.target,
            scale_method=quant.scheme.scale_method if quant.scheme.needs_method else None,
            launch=launch,
            texts=texts,
        )
        ranks = ranges.ranks(launch.tp)
        with _rounded_weights(run, quant, model, chosen) as overrides:
            # People may write into the files of their own folder, so those share nothing with Kiln's.
            ready = chosen.overrides.files if isinstance(chosen.overrides, TunedFiles) and not plan.output else []
            contents = Contents(model.checkpoint, quant.scheme, chosen.scales, ranks, overrides or {}, ready)
            write_bundle(folder, quant.kind, contents, manifest, run.progress, plan.output)
    folder.touch()  # pruning goes by the last use
    run.release_workers()
    if (folder / "inc").is_dir():
        run.tracker.artifact(folder / "inc", "measurements/inc")
    if (folder / REPORT_FILE).is_file():
        _report_conversion(run, folder / REPORT_FILE)
    run.tracker.tags({"kiln.bundle": str(folder)})
    return folder


def _shareable(recipe: Recipe) -> dict[str, Any]:
    """The recipe for the manifest, without the name of any file of the user's."""
    private = {"measure": {"recordings"}, "data": set() if is_packaged(recipe.data.source) else {"source"}}
    return recipe.model_dump(mode="json", include=_DECIDING_KEYS, exclude=private)


def _report_conversion(run: Run, path: Path) -> None:
    report, tracker = read_json_object(path), run.tracker
    tracker.artifact(path, "conversion")
    tracker.metrics({"conversion/changed_values": report["changed"]})
    log.info(
        "Converting the FP8 weights (%s) changed %s values; see %s.", report["rule"], f"{report['changed']:,}", path
    )


def _rounded_weights(
    run: Run, quant: QuantPlan, model: Model, chosen: ChosenScales
) -> AbstractContextManager[Overrides | None]:
    if quant.workers == 1 or not quant.scheme.rounds_weights:
        return nullcontext(chosen.overrides)
    spread = run.spread(quant.workers, model, chosen.key)
    return closing(RoundedElsewhere(model.checkpoint, quant.scheme, chosen.scales, chosen.overrides, spread))


def _drop_if_unreadable(folder: Path) -> None:
    """Delete a damaged bundle under KILN_HOME, which is Kiln's own even without a manifest to prove it."""
    try:
        read_manifest(folder)
    except InputError:
        shutil.rmtree(folder, ignore_errors=True)


@stage("verify")
def verify_prepared(run: Run, folder: Path, chosen: ChosenScales | None = None) -> Bundle:
    manifest = verify_bundle(folder, run.progress)
    run.tracker.artifact(folder / MANIFEST)
    run.tracker.tags({"kiln.build_key": manifest.build_key, "kiln.fingerprint": manifest.model_fingerprint})
    size = sum((folder / name).stat().st_size for name in manifest.files.keys() - {CARD})
    run.tracker.metrics({"bundle/megabytes": size / 1e6})
    shares = count_shares(folder)
    run.tracker.metrics({f"bundle/{name}_share": share for name, share in asdict(shares).items() if share})
    for label, share in shares.described.items():
        log.info("In %s: %s.", label, share)
    log_bundle_scales(
        run.tracker, folder, manifest, activation_ranges(chosen.scales) | chosen.moved_ranges if chosen else None
    )
    return Bundle(folder, manifest, fp8_share=shares.fp8, int4_share=shares.int4)

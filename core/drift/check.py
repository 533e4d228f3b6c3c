"""Measure traffic against a bundle. Shared by the flow `recalibrate` and by `kiln drift`."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.core.bundle.manifest import NO_DATA, Manifest, read_manifest
from kiln.core.bundle.origins import draw_again, find_origin, traffic_folder
from kiln.core.checkpoint.source import ModelSource
from kiln.core.data.chats import Row
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.disk.cache import BASELINES, Entry, cache_entry, input_key
from kiln.core.disk.files import fingerprint
from kiln.core.disk.home import Home
from kiln.core.disk.stored import load_results, save_results
from kiln.core.drift.fit import Fit, measure_fit
from kiln.core.drift.judgement import Drift, judge_drift
from kiln.core.drift.traffic import write_rows
from kiln.core.errors import InputError, KilnError
from kiln.core.evaluation.tokenizer import load_tokenizer
from kiln.core.host.accelerators import DeviceName
from kiln.core.host.card_locks import hold_device
from kiln.core.inc.module_names import checkpoint_names
from kiln.core.models.checkpoint import read_architecture
from kiln.core.progress import Progress
from kiln.core.recipe import Data, Recipe, Schedule

FIT_FILE = "fit.json"
FORMAT_VERSION = 2


def check_drift(
    home: Home, bundle: Path, rows: list[Row], recipe: Recipe, device: DeviceName, progress: Progress
) -> Drift:
    """Judge how far `rows` have drifted. The recipe gives the limits, and one more place for the calibration text."""
    limits = recipe.schedule
    manifest = read_manifest(bundle)
    if manifest.data == NO_DATA:
        return Drift(0, [], [], ["The bundle was made without calibration, so it has no scales that could drift."])
    data, tokenizer = _data_of(manifest), load_tokenizer(ModelSource(str(bundle), None))
    samples = _draw(home, rows, tokenizer, drift_samples(limits, data), data)
    if len(samples) > 1 and all(tokens == samples[0] for tokens in samples):
        raise InputError(
            f"All requests are the same in their first {data.max_tokens} tokens, as under a long system prompt, "
            "so drift cannot show. Raise data.max_tokens, and release again."
        )
    entry = cache_entry(home.cache, "drift", input_key("drift", manifest.model_fingerprint, samples, device))
    fresh = _fit(entry, bundle, samples, device, progress)
    calibrated = _calibrated_fit(home, bundle, recipe, device, progress)
    drift = judge_drift(fresh, calibrated, limits, is_tuned=manifest.is_tuned)
    if calibrated is None and not drift.reasons:
        raise KilnError(
            "Drift cannot be ruled out: the text that the bundle was calibrated on is not on this host, or has "
            "changed, and nothing that was measured on it is left. Name that text as the recipe's data.source, or "
            "make a new release with `kiln recalibrate --force`."
        )
    return drift


def remember_fit(
    home: Home, bundle: Path, rows: list[Row] | None, recipe: Recipe, device: DeviceName, progress: Progress
) -> None:
    """Store the baseline for later traffic: the fit of the traffic that the bundle was made for, or of its text."""
    manifest, limits = read_manifest(bundle), recipe.schedule
    if manifest.data == NO_DATA:
        return
    if rows is None:
        _calibrated_fit(home, bundle, recipe, device, progress)
        return
    data, tokenizer = _data_of(manifest), load_tokenizer(ModelSource(str(bundle), None))
    samples = _draw(home, rows, tokenizer, min(limits.drift_samples, max(limits.min_requests, data.drawn)), data)
    shutil.rmtree((entry := _baseline(home, manifest)).folder, ignore_errors=True)
    _fit(entry, bundle, samples, device, progress)


def drift_samples(limits: Schedule, data: Data) -> int:
    """How many requests to check: well below calibration's count, so that it costs a fraction of a release."""
    return min(limits.drift_samples, max(limits.min_requests, data.drawn // 4))


def load_fit(folder: Path, bundle: Path) -> Fit:
    """Read a stored fit. Version 1 named linears as vLLM does; a name of Kiln's own is left as it is."""
    fit, names = load_results(folder / FIT_FILE, Fit, FORMAT_VERSION), checkpoint_names(read_architecture(bundle))
    return replace(fit, modules={names.get(module, module): tally for module, tally in fit.modules.items()})


def _calibrated_fit(home: Home, bundle: Path, recipe: Recipe, device: DeviceName, progress: Progress) -> Fit | None:
    """The fit of the bundle's calibration text. Measured once, and None if that text is gone or changed by then."""
    manifest = read_manifest(bundle)
    if (entry := _baseline(home, manifest)).is_whole():
        return load_fit(entry.folder, bundle)
    sources = find_origin(home, manifest).data, recipe.data.source
    drawn = draw_again(manifest, sources, load_tokenizer(ModelSource(str(bundle), None)))
    return _fit(entry, bundle, drawn.sequences[: recipe.schedule.drift_samples], device, progress) if drawn else None


def _baseline(home: Home, manifest: Manifest) -> Entry:
    return cache_entry(home.cache, BASELINES, fingerprint(manifest.model_fingerprint))


def _draw(home: Home, rows: list[Row], tokenizer: Any, most: int, data: Data) -> list[list[int]]:
    with tempfile.TemporaryDirectory(dir=traffic_folder(home)) as scratch:
        write_rows(path := Path(scratch) / "traffic.jsonl", rows)
        source, count = resolve_source(str(path)), min(len(rows), most)
        return draw_samples(source, tokenizer, count=count, max_tokens=data.max_tokens).sequences


def _data_of(manifest: Manifest) -> Data:
    return Data.model_validate(manifest.recipe.get("data", {}))


def _fit(entry: Entry, bundle: Path, samples: list[list[int]], device: DeviceName, progress: Progress) -> Fit:
    def build(folder: Path) -> None:
        with hold_device(device):
            save_results(folder / FIT_FILE, Fit, measure_fit(bundle, samples, device, progress), FORMAT_VERSION)

    entry.ensure(build)
    return load_fit(entry.folder, bundle)

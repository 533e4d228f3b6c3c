"""KL divergence from the original of each preset, as a share of preset `intel`'s, and the time that each takes.

    .venv/bin/python benchmarks/presets.py --data CALIBRATION --like TEXT --unlike TEXT [--model ID] [--work DIR]

The target is Gaudi 2, with every linear but the head in FP8 and the KV cache in BF16. Each preset's checkpoint is
written, read back and simulated in float32 on the CPU. `--like` is held-out text of the calibration data's kind, and
`--unlike` is chat, code and reasoning. The exit status is 1 if a figure misses its limit.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

import torch
from models import fetch_model
from safetensors.torch import load_file, save_file
from torch import Tensor

from kiln.core.bundle.compressed.weights import write_checkpoint
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.calibration.measure import measure_to_file
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.calibration.statistics import load_statistics
from kiln.core.choices import Effort, ScaleMethodName
from kiln.core.data.samples import Samples
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import InputError, KilnError
from kiln.core.host.precision import multiplies_in_bf16
from kiln.core.inc.selection import resolve_scheme
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.ranges import ActivationRanges, measured_ranges
from kiln.core.quantization.scales import Scales, compute_scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.sensitivity.estimate import measure_sensitivity
from kiln.core.quantization.sensitivity.ranking import choose_kept, load_sensitivity, plot_sensitivity
from kiln.core.quantization.tuning.overrides import REPORT_FILE, Overrides
from kiln.core.quantization.tuning.settings import TuneSettings
from kiln.core.quantization.tuning.tune import tune_weights
from kiln.core.recipe import DEMO, Quantization

TARGET = "gaudi2"
MAX_TOKENS = 512
SKIPPED_POSITIONS = 32  # chats share their opening, which would count once for every sample
SCALE_METHODS: dict[str, ScaleMethodName] = {"intel": "maxabs_hw", "tuned": "maxabs_hw", "dynamic": "maxabs_pcs_pow2"}
KL_LIMITS = {"tuned": (0.80, 1.00), "dynamic": (0.62, 0.85)}  # like, unlike
TIME_LIMIT = 3.0  # of `tuned` at the standard effort


class Bench:
    """Every stage leaves its result in the work folder, and is not run again if it is there."""

    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self.options, self.work = options, work
        self.checkpoint = Checkpoint(fetch_model(options.model))
        self.bf16 = multiplies_in_bf16("auto", self.checkpoint.architecture.hidden)
        self.tokenizer = self.checkpoint.load_tokenizer()
        self.samples = self._draw(options.data, options.samples)
        self.tests = [
            self._draw(source, options.test_samples, self.samples) for source in (options.like, options.unlike)
        ]
        inputs = json.dumps([options.model, *(drawn.fingerprint() for drawn in (self.samples, *self.tests))])
        work.mkdir(parents=True, exist_ok=True)
        if (stamp := work / "inputs.json").exists() and stamp.read_text() != inputs:
            raise InputError(f"{work} holds results for another model or other samples. Give another folder.")
        stamp.write_text(inputs)

    def stage(self, name: str, run: Callable[[Path], object]) -> float:
        """The seconds that it took; NaN if it was interrupted and resumed."""
        folder, record = self.work / name, self.work / f"{name}.seconds"
        if not record.exists():
            resumed = folder.exists()
            folder.mkdir(exist_ok=True)
            started = time.perf_counter()
            run(folder)
            record.write_text("nan" if resumed else str(time.perf_counter() - started))
            print(f"{name}: {float(record.read_text()):.1f} s", file=sys.stderr)
        return float(record.read_text())

    def measure(self) -> float:
        run = partial(measure_to_file, self.checkpoint.folder, self.samples.tokens, MeasureSettings(bf16=self.bf16))
        return self.stage("measure", lambda folder: run(folder / "journal", folder / "statistics"))

    def prepare(self, name: str, scheme: Scheme, *, tune: bool) -> float:
        """The seconds from samples to a written checkpoint, in the folder `name`."""

        def run(folder: Path) -> None:
            scales, overrides = self.scales(scheme), None
            if tune:
                tuning, settings = self.work / f"{name}-tuning", TuneSettings("cpu", self.options.effort, self.bf16)
                channels = self.ranges.channels
                tune_weights(self.checkpoint, scheme, scales, self.samples.tokens, settings, tuning, channels=channels)
                overrides = Overrides(tuning)
            write_checkpoint(self.checkpoint, scheme, scales, overrides or {}, Ledger(folder, name))

        return self.measure() + self.stage(name, run)

    def divergences(self, schemes: dict[str, Scheme]) -> Tensor:
        """[schemes, test samples]: each sample's summed KL, without its first positions."""
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support.simulation import StoredModel, last_hidden, token_divergences

        model = LayerwiseModel(self.checkpoint, torch.device("cpu"))
        texts = [text for test in self.tests for text in test.tokens]
        scored = torch.cat([torch.arange(len(text)) >= SKIPPED_POSITIONS for text in texts])

        def run(name: str, folder: Path) -> None:
            fp8 = None
            if name in schemes:
                files = sorted((self.work / name).glob("*.safetensors"))
                written = {key: tensor for file in files for key, tensor in load_file(file).items()}
                fp8 = StoredModel(self.checkpoint, schemes[name], written)
            save_file({"hidden": last_hidden(model, texts, fp8)[scored]}, folder / "hidden")

        hidden = []
        for name in ("original", *schemes):
            self.stage(f"{name}-outputs", partial(run, name))
            hidden.append(load_file(self.work / f"{name}-outputs" / "hidden")["hidden"])
        by_token = token_divergences(model, hidden[0], hidden[1:])
        return torch.stack([part.sum(1) for part in by_token.split(list(map(_scored_tokens, texts)), 1)], 1)

    def scheme(self, preset: str) -> Scheme:
        config = Quantization(preset="intel", scale_method=SCALE_METHODS[preset], kv_cache="bf16", block_names=())
        return resolve_scheme(config, TARGET, self.checkpoint.architecture)

    def scheme_keeping(self, share: float) -> Scheme:
        """Preset `intel`'s, with the most sensitive groups in BF16."""
        scheme = self.scheme("intel")

        def run(folder: Path) -> None:
            found = measure_sensitivity(
                self.checkpoint, scheme, self.scales(scheme), self.samples.tokens, "cpu", folder
            )
            found.save(folder)
            plot_sensitivity(found, folder / "sensitivity.png")

        seconds = self.stage("sensitivity", run)
        sensitivity = load_sensitivity(self.work / "sensitivity")
        kept = choose_kept(sensitivity, share, None)
        print(
            f"Sensitivity, in {seconds / self.measure():.2f} of the time of measuring, estimates a KL of "
            f"{sensitivity.total_kl:.4f} for intel, and {kept.kl:.4f} with {kept.share:.1%} of the weights kept.\n"
        )
        return replace(scheme, modules=scheme.modules - set(kept.modules))

    def scales(self, scheme: Scheme) -> Scales:
        return compute_scales(self.checkpoint, scheme, self.ranges)

    @cached_property
    def ranges(self) -> ActivationRanges:
        self.measure()
        return measured_ranges(self.checkpoint.architecture, load_statistics(self.work / "measure" / "statistics"))

    def _draw(self, source: str, count: int, exclude: Samples | None = None) -> Samples:
        if exclude and source == "builtin:calibration":
            raise InputError("Tuning always sees builtin:calibration. Score on other text.")
        return draw_samples(resolve_source(source), self.tokenizer, count=count, max_tokens=MAX_TOKENS, exclude=exclude)


def _scored_tokens(text: list[int]) -> int:
    return max(len(text) - SKIPPED_POSITIONS, 0)


def ratio_with_error(candidate: Tensor, baseline: Tensor) -> tuple[float, float]:
    """The ratio of two sums over the same samples, and its standard error."""
    ratio = candidate.sum() / baseline.sum()
    return float(ratio), float((candidate - ratio * baseline).std() * len(baseline) ** 0.5 / baseline.sum())


def report(bench: Bench) -> list[str]:
    """Print the table, and return the figures that miss their limits."""
    options = bench.options
    print(f"{options.model}: {bench.samples.used} samples, effort {options.effort}, simulated on the CPU.\n")
    schemes = {"intel": bench.scheme("intel")}
    seconds = {"intel": bench.prepare("intel", schemes["intel"], tune=False)}
    for preset in options.presets:
        name = f"{preset}-{options.effort}"
        schemes[name] = bench.scheme(preset)
        seconds[name] = bench.prepare(name, schemes[name], tune=True)
    if options.keep_share:
        name = f"intel-keeping-{options.keep_share:g}"
        schemes[name] = bench.scheme_keeping(options.keep_share)
        seconds[name] = bench.prepare(name, schemes[name], tune=False) + float(
            (bench.work / "sensitivity.seconds").read_text()
        )
    if options.prepare_only:
        return []

    by_test = bench.divergences(schemes).split([test.used for test in bench.tests], 1)
    tokens = [sum(map(_scored_tokens, test.tokens)) for test in bench.tests]
    print(f"| | Like, {tokens[0]} tokens | Unlike, {tokens[1]} tokens | Time | Fell back |\n{'|---' * 5}|")
    misses = []
    for row, name in enumerate(schemes):
        preset, time_ratio, cells = name.partition("-")[0], seconds[name] / seconds["intel"], []
        for column, kind in enumerate(("like", "unlike")):
            sums = by_test[column]
            ratio, error = ratio_with_error(sums[row], sums[0])
            cells.append(f"{sums[row].sum() / tokens[column]:.4f} = {ratio:.2f} ± {error:.2f}")
            if preset in KL_LIMITS and not ratio <= KL_LIMITS[preset][column]:
                misses.append(f"{preset} on {kind} text: {ratio:.3f}, above {KL_LIMITS[preset][column]}")
        if name == "tuned-standard" and time_ratio > TIME_LIMIT:
            misses.append(f"tuned takes {time_ratio:.2f} times as long as intel, above {TIME_LIMIT}")
        cells.append("resumed" if math.isnan(time_ratio) else f"{seconds[name]:.0f} s = {time_ratio:.2f}")
        cells.append(_fallbacks(bench.work / f"{name}-tuning" / REPORT_FILE))
        print(f"| {name} | {' | '.join(cells)} |")
    return misses


def _fallbacks(path: Path) -> str:
    if not path.exists():
        return ""
    tuning = json.loads(path.read_text())
    return f"{len(tuning['fallbacks'])} of {sum(len(layer['matrices']) for layer in tuning['layers'])}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEMO.model)
    for name in ("--data", "--like", "--unlike"):
        parser.add_argument(name, required=True)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--test-samples", type=int, default=16, help="of each test text")
    parser.add_argument("--presets", nargs="*", choices=list(KL_LIMITS), default=list(KL_LIMITS), help="beside intel")
    parser.add_argument("--effort", choices=get_args(Effort), default="standard")
    parser.add_argument("--keep-share", type=float, help="also score intel with this share of the weights in BF16")
    parser.add_argument("--work", type=Path, help="keep the stages' results here, and reuse those that it holds")
    parser.add_argument("--prepare-only", action="store_true", help="stop before scoring")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            misses = report(Bench(options, options.work or Path(scratch)))
    except KilnError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    for miss in misses:
        print(f"Missed: {miss}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())

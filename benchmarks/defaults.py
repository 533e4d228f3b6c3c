"""The default recipe beside that of an earlier Kiln: KL from the original, and values clipped, on held-out text.

    .venv/bin/python benchmarks/defaults.py --earlier PYTHON --data CALIBRATION --held-out TEXT... [--model ID]

PYTHON is that of an environment with the earlier Kiln. Both make a bundle for Gaudi 2 from the same rows, and this one
simulates the two. With `--work`, bundles and scores are kept and reused. The exit status is 1 if a goal is missed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from models import fetch_model
from presets import SKIPPED_POSITIONS, ratio_with_error
from processes import KILN, report, run_measured

from kiln.core.bundle.manifest import is_bundle, read_manifest
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.drift.fit import measure_fit
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Subject, Text

MOST_KL_RATIO = 1.05
SAMPLES, MAX_TOKENS = 100, 1024


def prepare(python: str, model: Path, data: str, folder: Path) -> Simulated:
    if not is_bundle(folder):
        flags = ["--model", str(model), "--data", data, "--until", "prepare", "--output", str(folder)]
        run_measured([python, *KILN[1:], "run", "--json", *flags], {"KILN_HOME": f"{folder}.home"})
    manifest = read_manifest(folder)
    print(f"{folder.name}: {manifest.data.samples} samples measured")
    return Simulated(folder.name, folder, manifest.model_fingerprint)


def compare(options: argparse.Namespace, work: Path) -> bool:
    checkpoint = Checkpoint(model := fetch_model(options.model))
    pythons = {"earlier": options.earlier, "now": sys.executable}
    bundles = [prepare(python, model, options.data, work / name) for name, python in pythons.items()]
    original = Simulated("original", model, str(model))
    simulator, met = Simulator(work, checkpoint.architecture, original, Subject(model, is_bundle=False)), True
    for source in options.held_out:
        drawn = draw_samples(resolve_source(source), checkpoint.load_tokenizer(), count=SAMPLES, max_tokens=MAX_TOKENS)
        texts = [Text(tuple(tokens), SKIPPED_POSITIONS) for tokens in drawn.tokens if len(tokens) > SKIPPED_POSITIONS]
        scores = [simulator.scores(bundle, texts)[1] for bundle in bundles]
        earlier, now = (torch.tensor(one.by_sample(one.kl)) for one in scores)
        ratio, error = ratio_with_error(now, earlier)
        positions = len(scores[0].kl)
        print(f"\n{source}, {positions:,} tokens: KL {earlier.sum() / positions:.4f}, now {now.sum() / positions:.4f}")
        met &= report(f"KL over the earlier (standard error {error:.2f})", ratio, "", at_most=MOST_KL_RATIO)
        fits = [measure_fit(bundle.folder, drawn.tokens).modules.values() for bundle in bundles]
        clipped = [sum(tally.clipped for tally in tallies) for tallies in fits]
        print(
            f"least headroom {min(one.headroom for one in fits[0]):.2f}, now {min(one.headroom for one in fits[1]):.2f}"
        )
        met &= report("values clipped", clipped[1], "", at_most=clipped[0])
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--earlier", metavar="PYTHON", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True)
    parser.add_argument("--held-out", nargs="+", required=True)
    parser.add_argument("--work", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if compare(options, (options.work or Path(scratch)).absolute()) else 1


if __name__ == "__main__":
    sys.exit(main())

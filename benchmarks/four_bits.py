"""The preset `w4a16` beside llm-compressor's GPTQ and AutoRound: KL from the original, and time.

    .venv/bin/python benchmarks/four_bits.py --data CALIBRATION --held-out TEXT... [--peer PYTHON] [--iterations N]

PYTHON has llm-compressor, and with it AutoRound. All get the same 128 samples of 512 tokens, and compute in BF16 where
this CPU is faster so. Every checkpoint is simulated. With `--work`, they are kept and reused. The exit status is 1 if a
goal is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import get_args

import torch
from models import fetch_model
from presets import SKIPPED_POSITIONS, ratio_with_error
from processes import report, run_kiln, stage_seconds

from kiln.core.bundle.manifest import MANIFEST
from kiln.core.choices import Effort
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.disk.files import fingerprint, folder_sha256
from kiln.core.evaluation.quality import compare
from kiln.core.host.precision import multiplies_in_bf16
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Subject, Text

MOST_KL_RATIO = 0.85
SAMPLES, MAX_TOKENS, GROUP = 128, 512, 64
OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}


def by_kiln(model: Path, data: str, effort: str, folder: Path) -> None:
    flags = ["--preset", "w4a16", "--group-size", GROUP, "--samples", SAMPLES, "--max-tokens", MAX_TOKENS]
    flags += ["--model", model, "--data", data, "--effort", effort, "--until", "prepare", "--output", folder]
    seconds = sum(stage_seconds(run_kiln(Path(f"{folder}.home"), *flags)).values())
    Path(f"{folder}.json").write_text(json.dumps({"seconds": seconds}))


def make_all(options: argparse.Namespace, checkpoint: Checkpoint, work: Path, bf16: bool) -> dict[str, Path]:
    """Each method's checkpoint, with its seconds in a file beside it."""
    drawn = draw_samples(
        resolve_source(options.data), checkpoint.load_tokenizer(), count=SAMPLES, max_tokens=MAX_TOKENS
    )
    drawn.save(samples := work / "samples.json")
    peers = {"gptq": "gptq"} if options.peer else {}
    peers |= {f"auto-round-{options.iterations}": str(options.iterations)} if options.iterations else {}
    for name in (name for name in (*options.efforts, *peers) if not (work / f"{name}.json").exists()):
        if name not in peers:
            by_kiln(checkpoint.folder, options.data, name, work / name)
            continue
        arguments = peers[name], checkpoint.folder, samples, GROUP, "bfloat16" if bf16 else "float32", work / name
        command = [options.peer, "-P", Path(__file__).with_name("four_bits_peer.py"), *map(str, arguments)]
        subprocess.run(command, stdout=sys.stderr, env=os.environ | OFFLINE, check=True)
    folders = {name: next((work / name).rglob("config.json")).parent for name in (*options.efforts, *peers)}
    for name in peers:  # a simulation reads the target there
        shutil.copy(folders[options.efforts[0]] / MANIFEST, folders[name])
    return folders


def compare_all(options: argparse.Namespace, work: Path) -> bool:
    checkpoint = Checkpoint(model := fetch_model(options.model))
    folders = make_all(options, checkpoint, work, bf16 := multiplies_in_bf16("auto", checkpoint.architecture.hidden))
    seconds = {name: json.loads((work / f"{name}.json").read_text())["seconds"] for name in folders}
    print(", ".join(f"{name} {value:.0f} s" for name, value in seconds.items()))
    ours, met = options.efforts[0], True
    if options.peer:
        met = report("time over GPTQ's", seconds[ours] / seconds["gptq"], "", at_most=1)
    original, how = Simulated("original", model, str(model)), Subject(model, is_bundle=False, bf16=bf16)
    simulator, tokenizer = Simulator(work, checkpoint.architecture, original, how), checkpoint.load_tokenizer()
    subjects = [Simulated(name, folder, fingerprint(folder_sha256(folder))) for name, folder in folders.items()]
    for source in options.held_out:
        drawn = draw_samples(resolve_source(source), tokenizer, count=options.test_samples, max_tokens=MAX_TOKENS)
        texts = [Text(tuple(tokens), SKIPPED_POSITIONS) for tokens in drawn.tokens if len(tokens) > SKIPPED_POSITIONS]
        scores = {subject.role: simulator.scores(subject, texts) for subject in subjects}
        sums = {name: torch.tensor(pair[1].by_sample(pair[1].kl)) for name, pair in scores.items()}
        print(f"\n{source}, {len(scores[ours][1].kl):,} tokens")
        for name, quality in ((name, compare(*pair)) for name, pair in scores.items()):
            ratio = " = {:.2f} ± {:.2f}".format(*ratio_with_error(sums[name], sums["gptq"])) if options.peer else ""
            others = f"perplexity ratio {quality.perplexity_ratio:.3f}, top-1 {quality.top1_agreement:.3f}"
            print(f"{name:16} KL {quality.kl:.4f}{ratio}, {others}")
        if options.peer:
            met &= report("KL over GPTQ's", float(sums[ours].sum() / sums["gptq"].sum()), "", at_most=MOST_KL_RATIO)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True)
    parser.add_argument("--held-out", nargs="+", required=True)
    parser.add_argument("--test-samples", type=int, default=32, help="of each held-out text")
    parser.add_argument("--efforts", nargs="+", choices=get_args(Effort), default=["standard"])
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--iterations", type=int, help="of AutoRound, for each layer")
    parser.add_argument("--work", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := (options.work or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        return 0 if compare_all(options, work) else 1


if __name__ == "__main__":
    sys.exit(main())

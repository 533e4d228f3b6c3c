"""Whether the gate tells a regression from noise: reruns of an unchanged release, and the faults that it must name.

    .venv/bin/python benchmarks/gate.py [--reruns 20] [--faults NAME ...] [--home DIR]

The demo recipe, on the CPU backend. Every rerun boots the candidate and measures it anew. A fault in a bundle is
signed like a sound one, so that only the benchmarks can find it. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from kiln.serving.environment import set_library_defaults

Tensors = dict[str, Any]
WINDOW = 512


def small_input_scale(tensors: Tensors) -> str:
    """In the middle one of the down projections whose scale then is still an aligned one."""
    names = [name for name, scale in tensors.items() if name.endswith("down_proj.input_scale") and scale >= 1]
    name = sorted(names, key=lambda name: int(name.split(".")[2]))[len(names) // 2]
    tensors[name] = tensors[name] / 256
    return f"input scale of {name.removesuffix('.input_scale')}"


def clipping_cache(tensors: Tensors) -> str:
    for name in (name for name in tensors if name.endswith((".k_scale", ".v_scale"))):
        tensors[name] = (tensors[name] / 16).clamp(min=2**-8)
    return "KV cache scale"


def swapped_layers(tensors: Tensors) -> str:
    for first in [name for name in tensors if name.startswith("model.layers.14.")]:
        second = first.replace(".14.", ".15.")
        tensors[first], tensors[second] = tensors[second], tensors[first]
    return "Weights are swapped: model.layers.1"


def dropped_question(bundle: Path) -> str:
    settings = json.loads((bundle / "tokenizer_config.json").read_text())
    settings["chat_template"] = settings["chat_template"].replace("message['content']", "''")
    (bundle / "tokenizer_config.json").write_text(json.dumps(settings))
    return "The chat template is broken"


def lost_stop_token(bundle: Path) -> str:
    """As when a chat model is saved with its base model's settings."""
    for name, key, value in (
        ("config.json", "eos_token_id", 0),
        ("generation_config.json", "eos_token_id", 0),
        ("tokenizer_config.json", "eos_token", "<|endoftext|>"),
        ("special_tokens_map.json", "eos_token", "<|endoftext|>"),
    ):
        (bundle / name).write_text(json.dumps(json.loads((bundle / name).read_text()) | {key: value}))
    return "A stop token is lost"


def slower_server(command: list[str]) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name("slowed.py")), "1.25", *command]


def forgetful_server(command: list[str], window: int = WINDOW) -> list[str]:
    return [*command, "--hf-overrides", f'{{"sliding_window": {window}}}']


def wrong_in_batches(command: list[str]) -> list[str]:
    return [*command, "--middleware", "crossed_requests.cross_requests"]


def in_tensors(fault: Callable[[Tensors], str]) -> Callable[[Path], str]:
    def edit(bundle: Path) -> str:
        from safetensors.torch import load_file, save_file

        tensors = {name: tensor.clone() for name, tensor in load_file(bundle / "model.safetensors").items()}
        expected = fault(tensors)
        save_file(tensors, bundle / "model.safetensors", {"format": "pt"})
        return expected

    return edit


BUNDLE_FAULTS = {fault.__name__: in_tensors(fault) for fault in (small_input_scale, clipping_cache, swapped_layers)}
BUNDLE_FAULTS |= {fault.__name__: fault for fault in (dropped_question, lost_stop_token)}
SERVER_FAULTS = {
    "slower_server": (slower_server, "The server is slower"),
    "forgetful_server": (forgetful_server, f"only on long prompts: it is sound below {WINDOW + 1}"),
    "wrong_in_batches": (wrong_in_batches, "wrong only under load"),
}
ENGINE_FAULT = "forgetful_engine"  # as the last, but of the original and the champion too
REPLY_FAULT = "forgets_the_system_prompt"  # a window that holds the shared system prompt, and no more
SYSTEM_TOKENS = 800


def with_fault(bundle: Path, folder: Path, name: str) -> str:
    """Writes the faulty copy, and returns what its cause must say."""
    from kiln.core.bundle.manifest import read_manifest
    from kiln.core.disk.files import files_sha256

    shutil.copytree(bundle, folder)
    expected, manifest = BUNDLE_FAULTS[name](folder), read_manifest(bundle)
    files = files_sha256({file: folder / file for file in manifest.files})
    manifest.model_copy(update={"files": files, "build_key": name}).write(folder)
    return expected


def spoiled_candidate(spoil: Callable[[list[str]], list[str]]) -> Any:
    from kiln.tasks.benchmarking import served_model

    sound = served_model.build_launch

    def spoiled(deployment: Any, *arguments: Any) -> Any:
        launch = sound(deployment, *arguments)
        path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
        faulty = replace(launch, command=spoil(launch.command), env={**launch.env, "PYTHONPATH": path})
        return faulty if deployment.name == "candidate" else launch

    return mock.patch.object(served_model, "build_launch", spoiled)


def measure(reruns: int, faults: list[str], scratch: Path) -> bool:
    from support_chats import write_chats
    from transformers import AutoTokenizer

    from kiln.core.recipe import DEMO, changed
    from kiln.flows.promote import promote
    from kiln.flows.release import release

    recipe = changed(DEMO, {"name": "gate-benchmark", "serving.backend": "cpu", "quantization.kv_cache": "fp8"})
    champion, anew = release(recipe), changed(recipe, {"benchmark.reuse": False, "until": "gate"})
    if not (champion.release and champion.bundle):
        raise SystemExit(f"The first release did not pass: {champion.reasons}")

    met = True
    for name in faults:
        if name in BUNDLE_FAULTS:
            expected = with_fault(champion.bundle, scratch / name, name)
            outcome = promote(str(scratch / name), anew)
        elif name == ENGINE_FAULT:
            expected = SERVER_FAULTS["forgetful_server"][1]
            outcome = release(changed(anew, {"serving.extra_flags": forgetful_server([])}))
        elif name == REPLY_FAULT:
            log = write_chats(scratch / "chats.jsonl", AutoTokenizer.from_pretrained(champion.bundle), SYSTEM_TOKENS)
            keys = {"name": "replies", "benchmark.source": str(log)}
            with spoiled_candidate(partial(forgetful_server, window=SYSTEM_TOKENS)):
                expected, outcome = "Replies are hit", release(changed(anew, keys))
        else:
            spoil, expected = SERVER_FAULTS[name]
            with spoiled_candidate(spoil):
                outcome = release(anew)
        caught = outcome.verdict == "fail" and len(outcome.causes) > 0 and expected in outcome.causes[0]
        met &= caught
        print(f"{name}: {outcome.verdict}{'' if caught else '  MISSED'}", *outcome.reasons, sep="\n  ")
        print("".join(f"  Cause: {cause}\n" for cause in outcome.causes), end="", flush=True)

    verdicts: Counter[str | None] = Counter()
    for number in range(1, reruns + 1):
        start, outcome = time.perf_counter(), release(anew)
        verdicts[outcome.verdict] += 1
        speed = [reason for reason in outcome.reasons if "slowdown" in reason or outcome.verdict != "pass"]
        notes = outcome.figures.findings.notes if outcome.figures else []
        print(f"rerun {number}, {time.perf_counter() - start:.0f} s: {outcome.verdict};", *speed, *notes, flush=True)
    print(f"{reruns} reruns: {dict(verdicts)}{'  MISSED' * bool(verdicts['fail'])}")
    return met and not verdicts["fail"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reruns", type=int, default=20)
    parser.add_argument(
        "--faults",
        nargs="*",
        choices=(faults := [*BUNDLE_FAULTS, *SERVER_FAULTS, ENGINE_FAULT, REPLY_FAULT]),
        default=faults,
    )
    parser.add_argument("--home", help="a KILN_HOME to keep; default: a new one")
    options = parser.parse_args()
    set_library_defaults()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KILN_HOME"] = options.home or f"{scratch}/home"
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        from kiln.core.disk.home import open_home
        from kiln.tasks.servers.prefect_server import prefect_api

        with prefect_api(open_home()) as wait_for_prefect:
            wait_for_prefect()
            return 0 if measure(options.reruns, options.faults, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())

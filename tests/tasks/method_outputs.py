"""Run every cached method on seeded tiny inputs, and print each cache key with a hash of what it gave."""

import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

from kiln.api import quantize, verify
from kiln.core.bundle.compressed.weights import write_dequantized
from kiln.core.data.samples import Samples
from kiln.core.disk.cache import input_key
from kiln.core.disk.files import fingerprint, folder_sha256
from kiln.core.disk.ledger import Ledger
from kiln.core.drift.fit import measure_fit
from kiln.core.evaluation.questions import Questions
from kiln.core.evaluation.reference import Probe, measure_engine
from kiln.core.evaluation.suite import ask
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.recipe import Benchmark
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Subject, Text
from support.adapters import save_adapter
from support.bundles import random_samples
from support.deepseek_models import SharedModels
from support.edits import editing_json
from support.tiny_models import save_tiny_model

QUICK = {"samples": 6, "max_tokens": 32, "target": "gaudi3", "device": "cpu"}
CHAT = [{"role": "user", "content": "How hot is a kiln?"}, {"role": "assistant", "content": "Hotter than an oven."}]
ROWS = [CHAT, *(f"Pot {number} was fired for {number * 7} hours, and then it cooled." for number in range(9))]


class Answering:
    """A server whose logprobs follow from all that it is asked, so that another question shows as another answer."""

    takes_tokens, broken = True, frozenset()

    def optional(self, **options):
        return options

    def complete(self, prompt, **options):
        logprob = -int(fingerprint(prompt, options)[:4], 16) / 1e4
        steps = {"top_logprobs": [{"token_id:7": logprob}] * options["max_tokens"]}
        tables = [{str(token): {"logprob": logprob}, "7": {"logprob": -1.0}} for token in prompt]
        return {"prompt_logprobs": tables, "logprobs": steps, "token_ids": [7] * options["max_tokens"]}


def bundles(scratch):
    def folder(name):
        (scratch / name).mkdir()
        return scratch / name

    dense, moe = save_tiny_model(scratch / "dense"), save_tiny_model(scratch / "moe", "qwen2_moe")
    yield quantize(dense, output=scratch / "tuned", data=ROWS, keep_share=0.2, **QUICK)
    yield quantize(moe, output=scratch / "experts", data=ROWS, preset="dynamic", tp=2, **QUICK)
    yield quantize(dense, output=scratch / "plain", data=ROWS, preset="intel", **QUICK)
    yield quantize(dense, output=scratch / "recorded", measurements=scratch / "plain" / "inc", preset="intel")
    save_adapter(dense, scratch / "adapter")
    with editing_json(scratch / "adapter" / "adapter_config.json") as config:
        del config["base_model_name_or_path"]  # a path, and a set in no fixed order
        config["target_modules"].sort()
    yield quantize(scratch / "adapter", base=dense, output=scratch / "merged", data=ROWS, preset="intel", **QUICK)
    yield quantize(SharedModels(folder).source("v4").folder, output=scratch / "ranks", target="gaudi2")


def digest(folder):
    """Without plots, which depend on matplotlib."""
    files = folder_sha256(folder)
    return fingerprint({name: files[name] for name in files if not name.endswith((".png", "contents.json"))})


def outputs(scratch):
    for outcome in bundles(scratch):
        manifest = verify(outcome.bundle)
        measured = {name: sha for name, sha in manifest.files.items() if name.endswith(".npz")}
        yield "prepare", manifest.build_key, fingerprint(manifest.model_fingerprint, measured)
    for method in ("import", "dataset", "measure", "sensitivity", "scales", "tune"):
        for folder in (scratch / "home" / "cache" / method).glob("[!.]*"):
            yield method, folder.name, digest(folder)
    bundle, samples = scratch / "plain", random_samples()
    weights = verify(bundle).model_fingerprint
    yield "drift", input_key("drift", weights), fingerprint(asdict(measure_fit(bundle, samples)))
    suite = replace(Questions(Samples(samples, 0, len(samples), 0, 0, ""), Benchmark(), 128).suite(0, None), chats=())
    yield "benchmark", input_key("benchmark", suite.fingerprint()), fingerprint(asdict(ask(Answering(), suite)))
    probes = [Probe("prompts", tokens, [-5.0] * (len(tokens) - 1)) for tokens in samples]
    errors = measure_engine(scratch / "moe", probes, 128)
    yield "reference", input_key("reference", "moe"), fingerprint(asdict(errors["prompts"]))
    dense, texts = scratch / "dense", [Text(tuple(tokens), 1) for tokens in samples]
    original = Simulated("original", dense, "dense"), Subject(dense, is_bundle=False)
    simulator = Simulator(scratch / "simulated", Checkpoint(dense).architecture, *original)
    candidate = Simulated("candidate", bundle, weights, has_fp8_cache=True)
    scores = [simulator.scores(candidate, texts, decodes=decodes)[1].kl for decodes in (False, True)]
    yield "simulation", input_key("simulation", weights), fingerprint(scores)
    (plain := scratch / "dequantized").mkdir()
    write_dequantized(Checkpoint(bundle), ledger := Ledger(plain, ""))
    ledger.close()
    yield "dequantize", input_key("dequantize", weights), digest(plain)


if __name__ == "__main__":
    os.environ["KILN_HOME"] = f"{sys.argv[1]}/home"
    print(json.dumps({f"{method} {key[:16]}": made[:16] for method, key, made in outputs(Path(sys.argv[1]))}))

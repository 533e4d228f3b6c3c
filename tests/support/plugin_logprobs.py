"""The logprobs that Intel's plugin gives for seeded tiny bundles, kept so that tests need no plugin.

    KILN_VLLM_PYTHON=PYTHON PYTHONPATH=tests python -m support.plugin_logprobs [CASE ...]

records them anew on the backend `emulated`. Two FP8 engines differ by flipped roundings almost as much as FP8 differs
from BF16. So the static scales are made to clip: rounding in another place, or to another range, then stands out.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file, save_file

from kiln.api import serve
from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import file_sha256
from kiln.kernels.fp8 import LIMITS
from kiln.serving.engine_python import engine_versions
from support.bundles import make_bundle, random_samples
from support.plugin import AS_PUBLISHED
from support.tiny_models import SHAPE, WITH_NODES, save_tiny_model

RECORDING = Path(__file__).with_suffix(".safetensors")
STATIC_SCALES = ("input_scale", "q_scale", "k_scale", "v_scale")
KEPT_TOKENS = range(0, SHAPE["vocab_size"], 20)
CHUNK, NEW_TOKENS = 128, 24
PROMPTS = random_samples((12, 150), seed=1)  # the second comes in two chunks, and is decoded over two blocks
CASES = [
    *(f"{family}-gaudi{2 + index % 2}" for index, family in enumerate(WITH_NODES)),
    *("llama-gaudi3", "qwen2-gaudi3", "qwen3_moe-gaudi2", "deepseek_v3-gaudi3"),
]


def make_clipping_bundle(case, folder):
    family, target = case.split("-")
    source = save_tiny_model(folder / "source", family, **AS_PUBLISHED.get(family, {}))
    keys = {"block_names": ["lm_head"]} if family == "mixtral" else {}  # by default its attention stays in BF16
    bundle = make_bundle(source, folder / "bundle", target, scale_method="maxabs_arbitrary", kv_cache="fp8", **keys)
    tensors = load_file(weights := bundle / "model.safetensors")
    for name in (name for name in tensors if name.endswith(STATIC_SCALES)):
        # vLLM keeps one scale for an expert's gate and up projections.
        shared = name.replace("gate_proj", "up_proj").replace(".w1.", ".w3.")
        if family.startswith("deepseek"):  # a latent cache holds both, so Kiln gives them one scale
            shared = shared.replace("v_scale", "k_scale")
        tensors[name].fill_(random.Random(shared).uniform(0.3, 1.2) / LIMITS[target])
    save_file(tensors, weights, {"format": "pt"})
    manifest = read_manifest(bundle)
    manifest.model_copy(update={"files": manifest.files | {weights.name: file_sha256(weights)}}).write(bundle)
    return bundle


def record(case, folder):
    bundle, everything = make_clipping_bundle(case, folder), SHAPE["vocab_size"]
    flags = ["--max-logprobs", str(everything), "--max-num-batched-tokens", str(CHUNK), "--max-num-seqs", "1"]
    body = {"model": str(bundle), "temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body |= {"logprobs": everything, "prompt_logprobs": everything}
    body |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
    with serve(bundle, backend="emulated", kv_cache="fp8", max_model_len=256, extra_flags=flags) as url:
        replies = [httpx.post(f"{url}/v1/completions", json=body | {"prompt": p}, timeout=300) for p in PROMPTS]
    answers = [reply.raise_for_status().json()["choices"][0] for reply in replies]
    prompts = [row for answer in answers for row in answer["prompt_logprobs"][1:]]
    steps = [row for answer in answers for row in answer["logprobs"]["top_logprobs"]]
    return {
        f"{case}.tokens": torch.tensor([answer["token_ids"] for answer in answers], dtype=torch.int16),
        f"{case}.prefill": torch.tensor([[row[str(t)]["logprob"] for t in KEPT_TOKENS] for row in prompts]).half(),
        f"{case}.decode": torch.tensor([[row[f"token_id:{t}"] for t in KEPT_TOKENS] for row in steps]).half(),
    }


if __name__ == "__main__":
    recorded = load_file(RECORDING) if sys.argv[1:] else {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["KILN_HOME"] = f"{scratch}/home"
        for case in sys.argv[1:] or CASES:
            recorded |= record(case, Path(scratch, case))
            save_file(recorded, RECORDING, {"vllm-gaudi": engine_versions()["vllm-gaudi"]})

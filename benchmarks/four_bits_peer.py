"""Symmetric 4-bit weights by a peer. four_bits.py runs this with the Python that has it.

PYTHON four_bits_peer.py METHOD MODEL_FOLDER SAMPLES_JSON GROUP DTYPE OUTPUT

METHOD is gptq, for llm-compressor's, or a number of AutoRound's iterations. The seconds go to OUTPUT.json.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def gptq(model: Any, tokenizer: Any, tokens: list[list[int]], group: int, output: str) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * len(one) for one in tokens]}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head", "re:.*router.*"]),
        max_seq_length=max(map(len, tokens)),
        num_calibration_samples=len(tokens),
    )
    model.save_pretrained(output, save_compressed=True)


def auto_round(model: Any, tokenizer: Any, tokens: list[list[int]], group: int, output: str, iterations: int) -> None:
    from auto_round import AutoRound

    length = min(map(len, tokens))
    options = {"dataset": [torch.tensor([one[:length]]) for one in tokens], "nsamples": len(tokens), "seqlen": length}
    options |= {"iters": iterations, "amp": model.dtype != torch.float32, "device_map": "cpu"}
    rounder = AutoRound(model, tokenizer, scheme="W4A16", group_size=group, enable_torch_compile=False, **options)
    rounder.quantize_and_save(output, format="llm_compressor")


def main(method: str, folder: str, samples: str, group: str, dtype: str, output: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    arguments = (
        model,
        AutoTokenizer.from_pretrained(folder),
        json.loads(Path(samples).read_text())["tokens"],
        int(group),
    )
    start = time.perf_counter()
    if method == "gptq":
        gptq(*arguments, output)
    else:
        auto_round(*arguments, output, int(method))
    Path(f"{output}.json").write_text(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""llm-compressor's static FP8 in float32. calibration.py runs this with the Python that has llm-compressor.

PYTHON calibration_peer.py MODEL_FOLDER SAMPLES_JSON OUTPUT RESULT_JSON
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(model_folder: str, samples_file: str, output: str, result_file: str) -> None:
    tokens = json.loads(Path(samples_file).read_text())["tokens"]
    dataset = Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * len(sample) for sample in tokens]})
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)

    start = time.perf_counter()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=dataset,
        recipe=QuantizationModifier(targets="Linear", scheme="FP8", ignore=["lm_head"]),
        max_seq_length=max(map(len, tokens)),
        num_calibration_samples=len(tokens),
    )
    model.save_pretrained(output, save_compressed=True)
    result = {"seconds": time.perf_counter() - start, "version": version("llmcompressor")}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Checkpoints with the names, formats and widths of DeepSeek's published ones, and random weights or none at all."""

import json
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from kiln.core.checkpoint.deepseek.config import parse_v4_config
from kiln.core.checkpoint.deepseek.names import LOOKUP_TABLE, ROUTED_EXPERT, model_shapes, scale_of
from kiln.core.checkpoint.tensors import TORCH_DTYPES

FILE_BYTES = 11e9
POOL_VALUES = 1 << 24
FP8_MATRICES = ("attn.wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3", "engram.wkv")
COMMON = {"vocab_size": 129_280, "num_attention_heads": 64, "qk_rope_head_dim": 64, "compress_rope_theta": 160_000}

Entry = tuple[str, str, tuple[int, ...]]  # name, dtype, shape


def v4_flash(layers: int) -> dict[str, Any]:
    """Its first layers."""
    return COMMON | {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "hidden_size": 4096,
        "num_hidden_layers": layers,
        "compress_ratios": ([0, 0] + [4, 128] * layers)[:layers],
        "num_hash_layers": min(3, layers),
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "expert_dtype": "fp4",
        "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    }


def v41_flash() -> dict[str, Any]:
    """With a layer more than the published 40, in place of its draft layers and vision tower."""
    text = COMMON | {
        "hidden_size": 5120,
        "num_hidden_layers": 41,
        "q_lora_rank": 1280,
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 21,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20],
        "n_routed_experts": 388,
        "moe_intermediate_size": 2304,
        "engram_layer_ids": [1, 14],
        "engram_num_embeddings": [384_006_168, 384_016_682],
        "engram_vocab_size": 16_000_000,
    }
    quantization = {"quant_method": "fp8", "expert_dtype": "fp4", "weight_block_size": [32, 32]}
    return {"model_type": "deepseek_v41", "text_config": text, "quantization_config": quantization}


def write_synthetic(folder: Path, raw_config: dict[str, Any], *, hollow: bool = False) -> tuple[int, int]:
    """Returns the number of tensors and of bytes. Hollow files have their headers and sizes, and take no room."""
    folder.mkdir(parents=True)
    files: list[list[Entry]] = [[]]
    room = FILE_BYTES
    for entry in _entries(raw_config):
        if room < 0:
            files, room = [*files, []], FILE_BYTES
        files[-1].append(entry)
        room -= _size(entry)
    names = [f"model-{number + 1:05d}-of-{len(files):05d}.safetensors" for number in range(len(files))]
    pools = None if hollow else _pools(parse_v4_config(raw_config).n_routed_experts)
    for name, entries in zip(names, files, strict=True):
        _write_file(folder / name, entries, pools)
    weight_map = {entry[0]: name for name, entries in zip(names, files, strict=True) for entry in entries}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(raw_config))
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, []))).save_pretrained(folder)
    return len(weight_map), sum((folder / name).stat().st_size for name in names)


def _entries(raw_config: dict[str, Any]) -> Iterator[Entry]:
    config = parse_v4_config(raw_config)
    for name, shape in model_shapes(config).items():
        if ROUTED_EXPERT.fullmatch(name):
            yield name, "I8", (shape[0], shape[1] // 2)
            yield scale_of(name), "F8_E8M0", (shape[0], shape[1] // 32)
        elif LOOKUP_TABLE.fullmatch(name) or name.removesuffix(".weight").endswith(FP8_MATRICES):
            block = (1, 32) if LOOKUP_TABLE.fullmatch(name) else config.weight_block_size
            yield name, "F8_E4M3", shape
            yield scale_of(name), "F8_E8M0", tuple(-(-size // side) for size, side in zip(shape, block, strict=True))
        else:
            yield name, "I64" if name.endswith("tid2eid") else "BF16" if name.endswith(".weight") else "F32", shape


def _size(entry: Entry) -> int:
    return math.prod(entry[2]) * TORCH_DTYPES[entry[1]].itemsize


def _pools(experts: int) -> dict[str, bytes]:
    """Random values of each dtype, to cut tensors from. The FP8 ones reach 448, so nearly every block is halved."""
    torch.manual_seed(0)
    noise = torch.randn(POOL_VALUES)
    pools = {
        "F32": noise,
        "BF16": noise.bfloat16(),
        "F8_E4M3": (noise * 100).clamp(-448, 448).to(torch.float8_e4m3fn),
        "F8_E8M0": torch.randint(118, 122, noise.shape, dtype=torch.uint8),
        "I8": torch.randint(256, noise.shape, dtype=torch.uint8),
        "I64": torch.randint(experts, noise.shape),
    }
    return {dtype: values.view(torch.uint8).numpy().tobytes() for dtype, values in pools.items()}


def _write_file(path: Path, entries: list[Entry], pools: dict[str, bytes] | None) -> None:
    header, end = {}, 0
    for entry in entries:
        header[entry[0]] = {"dtype": entry[1], "shape": entry[2], "data_offsets": [end, end := end + _size(entry)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for entry in entries if pools else ():
            left, pool = _size(entry), memoryview(pools[entry[1]])
            while left:
                left -= file.write(pool[8 * random.randrange(1 << 16) :][:left])

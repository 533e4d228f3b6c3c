"""Random DeepSeek checkpoints in the published formats, written without any of Kiln's code for them."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from kiln.core.bundle.deepseek_v4.kind import RankFiles
from kiln.core.bundle.kind import Contents
from kiln.core.bundle.manifest import NO_DATA, LaunchSettings, Manifest, SourceRecord
from kiln.core.bundle.writing import write_bundle
from kiln.core.models.deepseek_v4 import V4Checkpoint
from kiln.core.recipe import Quantization
from support.edits import editing_json, editing_tensors
from support.plugin import AS_PUBLISHED
from support.tiny_models import save_tiny_model, tiny_tokenizer

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64, "beta_fast": 8, "beta_slow": 1}
COMMON = {
    "vocab_size": 260,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 4,
    "o_lora_rank": 32,
    "sliding_window": 24,
    "index_n_heads": 16,  # with few, every head is often negative, and transformers breaks those ties its own way
    "index_head_dim": 32,
    "index_topk": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": YARN,
}
V4 = COMMON | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4, 0], "num_hash_layers": 3}
V41 = COMMON | {
    "num_hidden_layers": 6,
    "rms_norm_eps": 1e-20,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 0],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 4],
    "engram_num_embeddings": [700, 900],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_vocab_size": 100,
    "engram_compressed_vocab_size": 230,
    "engram_pad_token_id": 1,
}


@dataclass
class Published:
    folder: Path
    stored: dict  # as the files hold them
    values: dict  # what those stand for, in float32, without the scales


def block_fp8(values, block, dtype=E8M0):
    """Codes, scales, and the values that they stand for."""
    rows, columns = values.shape
    padded = pad(values, (0, -columns % block[1], 0, -rows % block[0]))
    peaks = padded.abs().view(-1, block[0], padded.shape[1] // block[1], block[1]).amax((1, 3))
    scales = (peaks / 448).log2().ceil().exp2() if dtype == E8M0 else peaks / 448
    each = torch.kron(scales, torch.ones(block))[:rows, :columns]
    codes = (values / each).to(FP8)
    return codes, scales.to(dtype), codes.float() * each


def mxfp4(values):
    groups = values.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    levels = torch.bucketize(groups.abs() / scales, (LEVELS[1:] + LEVELS[:-1]) / 2)
    nibbles = (levels + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(torch.int8)
    return codes, scales[..., 0].to(E8M0), (LEVELS[levels] * scales).copysign(groups).flatten(1)


def layer_tensors(config, is_v41, index, is_draft=False):
    """Name, shape, and how it is stored."""
    hidden, width, streams, ratio = (
        config["hidden_size"],
        config["head_dim"],
        config["hc_mult"],
        config["compress_ratios"][index],
    )
    heads, rank, narrowed = (
        config["num_attention_heads"],
        config["q_lora_rank"],
        config["o_groups"] * config["o_lora_rank"],
    )
    index_heads, index_width = config["index_n_heads"], config["index_head_dim"]
    for block in ("attn", "ffn"):
        yield f"{block}_norm.weight", (hidden,), "gain"
        yield f"hc_{block}_fn", ((2 + streams) * streams, streams * hidden), "f32"
        yield f"hc_{block}_base", ((2 + streams) * streams,), "bias"
        yield f"hc_{block}_scale", (3,), "gain"
    yield from ((f"attn.{name}.weight", (size,), "gain") for name, size in (("q_norm", rank), ("kv_norm", width)))
    yield "attn.attn_sink", (heads,), "bias"
    dense = {"wq_a": (rank, hidden), "wq_b": (heads * width, rank), "wkv": (width, hidden), "wo_b": (hidden, narrowed)}
    dense["wo_a"] = (narrowed, heads * width // config["o_groups"])
    yield from ((f"attn.{name}.weight", shape, "fp8") for name, shape in dense.items())

    pools = index in config["kv_source_layer_ids"] if is_v41 else ratio > 0
    indexes = index in config["index_source_layer_ids"] if is_v41 else ratio == 4
    compressors = {"compressor": width} | ({"indexer.compressor": index_width} if indexes and not is_v41 else {})
    for name, size in compressors.items() if pools else ():
        projected = size * (2 if ratio == 4 else 1)
        yield f"attn.{name}.norm.weight", (size,), "gain"
        yield from ((f"attn.{name}.{part}.weight", (projected, hidden), "bf16") for part in ("wkv", "wgate")[:ratio])
        yield from [] if is_v41 else [(f"attn.{name}.ape", (ratio, projected), "bias")]
    if indexes:
        yield "attn.indexer.wq_b.weight", (index_heads * index_width, rank), "fp8"
        yield "attn.indexer.weights_proj.weight", (index_heads, hidden), "bf16"
    if pools and is_v41:
        yield "attn.indexer.wk.weight", (index_width, width), "bf16"
        yield "attn.indexer.k_norm.weight", (index_width,), "gain"

    experts, inner = 2 if is_draft and is_v41 else config["n_routed_experts"], config["moe_intermediate_size"]
    yield "ffn.gate.weight", (experts, hidden), "bf16"
    if index < config.get("num_hash_layers", 0):
        yield "ffn.gate.tid2eid", (config["vocab_size"], config["num_experts_per_tok"]), "table"
    else:
        yield from ((f"ffn.gate.{name}", (experts,), "small bias") for name in ("bias", "bias_vl")[: 1 + is_v41])
    for name, kind in (("shared_experts", "fp8"), *((f"experts.{expert}", "expert") for expert in range(experts))):
        yield from ((f"ffn.{name}.{part}.weight", (inner, hidden), kind) for part in ("w1", "w3"))
        yield f"ffn.{name}.w2.weight", (hidden, inner), kind

    if index in config.get("engram_layer_ids", ()):
        rows, size = config["engram_num_embeddings"][config["engram_layer_ids"].index(index)], config["engram_head_dim"]
        hashes = (config["engram_max_ngram_size"] - 1) * config["engram_n_heads"]
        yield "engram.embed.weight", (rows, size), "engram"
        yield "engram.wkv.weight", ((streams + 1) * hidden, hashes * size), "fp8"
        yield from ((f"engram.{name}", (streams, hidden), "gain") for name in ("q_weight", "k_weight"))


def model_tensors(config, is_v41):
    hidden, streams, depth = config["hidden_size"], config["hc_mult"], config["num_hidden_layers"]
    yield from ((f"{name}.weight", (config["vocab_size"], hidden), "bf16") for name in ("embed", "head"))
    yield "norm.weight", (hidden,), "gain"
    if is_v41:
        yield from (("vision.blocks.0.mlp.w1.weight", (6, 10), "bf16"), ("image_start", (hidden,), "bias"))
    else:
        yield "hc_head_fn", (streams, streams * hidden), "f32"
        yield from (("hc_head_base", (streams,), "bias"), ("hc_head_scale", (1,), "gain"))
    for index in range(len(config["compress_ratios"])):
        prefix = f"layers.{index}" if index < depth else f"mtp.{index - depth}"
        yield from ((f"{prefix}.{name}", *rest) for name, *rest in layer_tensors(config, is_v41, index, index >= depth))


def published_config(config, is_v41, block=None, fp4=True):
    block = block or (32 if is_v41 else 128)
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [block] * 2,
    }
    top, experts = (
        {"bos_token_id": 0, "eos_token_id": 1, "dtype": "bfloat16"},
        {"expert_dtype": "fp4" if fp4 else "fp8"},
    )
    if is_v41:
        top |= {"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]}
        top |= {"text_config": config, "vision_config": {"num_hidden_layers": 1}}
        return top | {"quantization_config": quantization | experts}
    top |= {
        "model_type": "deepseek_v4",
        "architectures": ["DeepseekV4ForCausalLM"],
        "quantization_config": quantization,
    }
    return top | config | experts


def save_published(folder, version="v4", block=None, fp4=True, **overrides):
    is_v41 = version == "v41"
    config = (V41 if is_v41 else V4) | overrides
    document, stored, values = published_config(config, is_v41, block, fp4), {}, {}
    side = document["quantization_config"]["weight_block_size"]
    encoders = {"fp8": lambda x: block_fp8(x, side), "engram": lambda x: block_fp8(x, (1, 32))}
    encoders["expert"] = mxfp4 if fp4 else encoders["fp8"]
    torch.manual_seed(0)
    for name, shape, kind in model_tensors(config, is_v41):
        noise = torch.randn(shape)
        if kind == "table":
            stored[name] = values[name] = (
                torch.rand(shape[0], config["n_routed_experts"]).argsort()[:, : shape[1]].clone()
            )
        elif kind in encoders:
            size = 1 if kind == "engram" else shape[1] ** -0.5
            stored[name], stored[name.removesuffix("weight") + "scale"], values[name] = encoders[kind](noise * size)
        else:
            drawn = {"gain": 1 + noise / 5, "bias": noise, "small bias": noise / 10}.get(
                kind, noise * shape[-1] ** -0.5
            )
            stored[name] = drawn.bfloat16() if name.endswith("weight") else drawn
            values[name] = stored[name].float()

    folder.mkdir(parents=True, exist_ok=True)
    files = {name: f"model-0000{1 + name.startswith(('layers.1', 'mtp'))}-of-00002.safetensors" for name in stored}
    for file in set(files.values()):
        save_file(
            {name: tensor for name, tensor in stored.items() if files[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(document))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([" The", "the"])
    tokenizer.save_pretrained(folder)
    return Published(folder, stored, values)


def save_published_v3(folder):
    """Block FP8 with float32 scales, and a draft layer after the model's two."""
    shape = {"hidden_size": 256, "q_lora_rank": 128, "moe_intermediate_size": 128, "initializer_range": 0.04}
    save_tiny_model(folder, "deepseek_v3", num_hidden_layers=3, **AS_PUBLISHED["deepseek_v3"], **shape)
    with editing_tensors(folder) as stored:
        stored["model.layers.2.eh_proj.weight"] = torch.randn(256, 512).bfloat16()
        values = {name: tensor.float() for name, tensor in stored.items()}
        for name in (name for name in values if name.endswith(("_proj.weight", "_mqa.weight")) and "eh_" not in name):
            stored[name], stored[f"{name}_scale_inv"], values[name] = block_fp8(values[name], (128, 128), torch.float32)
    with editing_json(folder / "config.json") as config:
        config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    return Published(folder, stored, values)


@dataclass
class Changes:
    report: dict
    lists: dict

    def check(self, name, before, after):
        """Whether the report counts and lists just the values in which the two differ."""
        positions = (before != after).flatten().nonzero()[:, 0]
        pairs = torch.stack([before.flatten()[positions], after.flatten()[positions]], 1)
        listed = [self.lists.get(f"{name}:{part}", torch.empty(0)).tolist() for part in ("positions", "values")]
        counted = self.report["matrices"].get(name, {"changed": 0})["changed"]
        return (counted, listed) == (len(positions), [positions.tolist(), pairs.tolist()])


def reported_changes(bundle):
    lists = {
        name: tensor for file in bundle.glob("conversion/*.safetensors") for name, tensor in load_file(file).items()
    }
    return Changes(json.loads((bundle / "conversion/report.json").read_text()), lists)


def transformers_reference(published, folder):
    """transformers' V4 in float32, loaded by its own renaming from the values that the checkpoint stands for."""
    from transformers import AutoModelForCausalLM

    config = json.loads((published.folder / "config.json").read_text())
    del config["quantization_config"], config["expert_dtype"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(published.values, folder / "model.safetensors", {"format": "pt"})
    options = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, loading = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    return model.requires_grad_(False)


def make_rank_bundle(source, folder, target="gaudi2", tp=1, pp=1, progress=lambda *_: None, key="key", address=...):
    manifest = Manifest(
        kiln_version="0",
        build_key=key,
        source=SourceRecord(model=str(source), revision=None, files={}),
        recipe={},
        data=NO_DATA,
        target=target,
        scale_method="maxabs_pcs_pow2",
        launch=LaunchSettings(kv_cache="fp8", tp=tp, pp=pp, expert_parallel=False),
    )
    kind, checkpoint = RankFiles(), V4Checkpoint(source)
    contents = Contents(checkpoint, kind.scheme(Quantization(), manifest.target, checkpoint.architecture))
    write_bundle(folder, kind, contents, manifest, progress, address)
    return folder


class SharedModels:
    """Each is made once."""

    def __init__(self, new_folder):
        self.source = cache(lambda version: save_published(new_folder(version), version))
        self.v3 = cache(lambda: save_published_v3(new_folder("v3")))
        self.reference = cache(lambda: transformers_reference(self.source("v4"), new_folder("reference")))
        self.bundle = cache(
            lambda version, *options: make_rank_bundle(
                self.source(version).folder, new_folder(version) / "bundle", *options
            )
        )

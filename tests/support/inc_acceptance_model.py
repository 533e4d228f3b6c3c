"""The modules and weight shards of one vLLM rank, worked out from a checkpoint without any of Kiln's code."""

import json

import torch
from safetensors.torch import load_file

ATTENTION_MODULES = (
    *("matmul_qk", "softmax", "matmul_av", "batch2block_matmul", "block2batch_matmul"),
    *("k_cache", "v_cache", "fused_scaled_dot_product_attention"),
)
NO_WEIGHT = torch.empty(0)


def rank_modules(checkpoint, rank=0, world_size=1, expert_parallel=False):
    """Module name -> weight, for a Llama, a Mixtral or a Qwen MoE."""
    config = json.loads((checkpoint / "config.json").read_text())
    tensors = load_file(checkpoint / "model.safetensors")
    stored = {name.removesuffix(".weight"): tensor for name, tensor in tensors.items()}

    def shard(name, axis, parts=world_size):
        return stored[name].chunk(parts, axis)[rank * parts // world_size]

    def mlp(block, parts=world_size):
        gate, up, down = ("w1", "w3", "w2") if f"{block}.w1" in stored else ("gate_proj", "up_proj", "down_proj")
        gate_up = torch.cat([shard(f"{block}.{name}", 0, parts) for name in (gate, up)])
        return gate_up, shard(f"{block}.{down}", 1, parts)

    modules = {}
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        attention, kv_parts = f"{layer}.self_attn", min(world_size, config["num_key_value_heads"])
        keys_and_values = [shard(f"{attention}.{name}", 0, kv_parts) for name in ("k_proj", "v_proj")]
        modules[f"{attention}.qkv_proj"] = torch.cat([shard(f"{attention}.q_proj", 0), *keys_and_values])
        modules[f"{attention}.o_proj"] = shard(f"{attention}.o_proj", 1)
        modules |= {f"{attention}.attn.impl.{name}": NO_WEIGHT for name in ATTENTION_MODULES}

        block = f"{layer}.block_sparse_moe" if config["model_type"] == "mixtral" else f"{layer}.mlp"
        for dense in (block, f"{block}.shared_expert"):
            if f"{dense}.down_proj" in stored:
                modules[f"{dense}.gate_up_proj"], modules[f"{dense}.down_proj"] = mlp(dense)
        modules |= {name: stored[name] for name in (f"{block}.gate", f"{block}.shared_expert_gate") if name in stored}
        if f"{block}.gate" in stored:
            op, experts = f"{block}.experts.routed_experts.moe_op", torch.arange(len(stored[f"{block}.gate"]))
            modules[op] = NO_WEIGHT
            for local, expert in enumerate(experts.chunk(world_size)[rank] if expert_parallel else experts):
                matrices = mlp(f"{block}.experts.{int(expert)}", 1 if expert_parallel else world_size)
                modules[f"{op}.w13_list.{local}"], modules[f"{op}.w2_list.{local}"] = matrices
    return modules | {"lm_head": shard("lm_head", 0)}

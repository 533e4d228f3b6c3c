"""One FP8 decode step by the plugin's own paged attention. It runs in the plugin's Python, on a file of tensors."""

import sys

import habana_frameworks.torch  # noqa: F401
import torch
from safetensors.torch import load_file, save_file
from vllm_gaudi.extension import ops, utils

BLOCK, FP8 = 128, torch.float8_e4m3fn
given = load_file(sys.argv[1])
q, k, v, (q_scale, k_scale, v_scale) = given["q"], given["k"], given["v"], given["scales"].tolist()
blocks = -(-len(k) // BLOCK)
caches = {}
for name, rows, scale in (("key", k, k_scale), ("value", v, v_scale)):
    cache, stored = (
        utils.VLLMFP8KVCache(1 / scale),
        torch.zeros(blocks * BLOCK, *k.shape[1:], dtype=FP8),
    )
    caches |= {
        f"{name}_cache": cache(rows, stored, torch.arange(len(k))),
        f"{name}s_fetch_func": cache.fetch_from_cache,
    }
out = ops.flat_pa(
    query=q.reshape(1, 1, -1),
    block_list=torch.arange(blocks),
    block_mapping=torch.ones(blocks, 1, dtype=torch.bfloat16),
    block_bias=torch.where(torch.arange(blocks * BLOCK) < len(k), 0, -torch.inf).bfloat16().view(blocks, BLOCK),
    block_groups=torch.zeros(blocks, dtype=torch.long),
    block_size=BLOCK,
    scale=q.shape[-1] ** -0.5,
    matmul_qk_op=utils.FP8Matmul(1 / q_scale, 1 / k_scale),
    matmul_av_op=utils.FP8Matmul(1.0, 1 / v_scale),
    batch2block_matmul_op=utils.FP8Matmul(),
    block2batch_matmul_op=utils.FP8Matmul(),
    **dict.fromkeys(("position_bias", "sinks", "k_scales", "v_scales")),
    **caches,
)
save_file({"out": out.contiguous()}, sys.argv[1])

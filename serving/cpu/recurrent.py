"""vLLM's Mamba 2 and gated delta rule layers, whose own code is Triton, over Kiln's torch operators."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from kiln.kernels.recurrent import causal_conv_, scan_


class Requests(NamedTuple):
    slots: list[int]  # of their states
    starts: list[int]  # of their new tokens in the batch, and the end
    lengths: list[int]  # their tokens so far, the new ones included


class RequestsBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Requests:
        step, caches_prefixes = common_attn_metadata, self.vllm_config.cache_config.enable_prefix_caching
        lengths = step.seq_lens[: step.num_reqs]
        table = mamba_get_block_table_tensor(step.block_table_tensor, lengths, self.kv_cache_spec, caches_prefixes, 0)
        return Requests(table[:, 0].tolist(), step.query_start_loc.tolist(), lengths.tolist())


class RecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "KILN_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[RequestsBuilder]:
        return RequestsBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def install_mamba(layer: Any) -> None:
    heads, groups = layer.num_heads // layer.tp_size, layer.n_groups // layer.tp_size

    def conv_ssm_forward(projected_states: Tensor, output: Tensor) -> None:
        mixed, dt = projected_states[:, layer.tped_intermediate_size :].split([layer.tped_conv_size, heads], -1)
        for tokens, convolved, state in _convolved(layer, mixed):
            x, b, c = layer.split_hidden_states_B_C_fn(convolved)
            x, step = x.unflatten(1, (heads, -1)).float(), softplus(dt[tokens].float() + layer.dt_bias)
            b, c = (part.unflatten(1, (groups, -1)).repeat_interleave(heads // groups, 1) for part in (b, c))
            output[tokens] = (scan_(c, b, x * step[..., None], step * layer.A, state) + x * layer.D[:, None]).flatten(1)

    layer.conv_ssm_forward, layer.get_attn_backend = conv_ssm_forward, lambda: RecurrentBackend


def install_delta_rule(layer: Any) -> None:
    keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size

    def forward(hidden_states: Tensor) -> Tensor:
        qkvz, ba = layer.in_proj_qkvz(hidden_states)[0], layer.in_proj_ba(hidden_states)[0]
        if layer.gqa_interleaved_layout:
            *qkv, z, b, a = layer.fix_query_key_value_ordering(qkvz, ba)
            mixed = torch.cat([part.flatten(1) for part in qkv], 1)
        else:
            (mixed, z), (b, a) = qkvz.split([2 * keys + values, values], -1), ba.chunk(2, -1)
        z = z.reshape(len(z), -1, layer.head_v_dim)
        output = torch.zeros_like(z)
        for tokens, convolved, state in _convolved(layer, mixed):
            *qk, v = convolved.float().split([keys, keys, values], -1)
            q, k = (normalize(part.unflatten(1, (-1, layer.head_k_dim)), dim=-1, eps=1e-3) for part in qk)
            q, k = (part.repeat_interleave(z.shape[1] // part.shape[1], 1) for part in (q * layer.head_k_dim**-0.5, k))
            decay = -layer.A_log.float().exp() * softplus(a[tokens].float() + layer.dt_bias)
            rate = layer.beta_scale * b[tokens].sigmoid()
            output[tokens] = scan_(q, k, v.unflatten(1, z.shape[1:]), decay, state, rate)
        return layer._output_projection(output, z)

    layer._forward_method, layer.get_attn_backend = forward, lambda: RecurrentBackend


def _convolved(layer: Any, mixed: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each request: its tokens, their convolution, and its state. A new request starts from zeros."""
    requests: Requests = get_forward_context().attn_metadata[layer.prefix]
    inputs, states = layer.kv_cache[:2]
    inputs = inputs if is_conv_state_dim_first() else inputs.mT
    for slot, start, stop, length in zip(*requests[:2], requests.starts[1:], requests.lengths, strict=False):
        if length == stop - start:
            inputs[slot], states[slot] = 0, 0
        convolved = causal_conv_(mixed[start:stop], inputs[slot], layer.conv1d.weight, layer.conv1d.bias)
        yield slice(start, stop), convolved, states[slot]

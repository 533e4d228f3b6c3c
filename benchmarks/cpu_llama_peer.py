"""llama.cpp as a peer: a Llama or Granite MoE checkpoint converted to Q8_0, and run in this process.

Needs a native build, which Kiln itself never uses:

    CMAKE_ARGS=-DGGML_NATIVE=ON .venv/bin/pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from torch import Tensor

from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint

VERSION = llama_cpp.__version__
FAMILIES = ("llama", "granitemoe")
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_q8_0(checkpoint: Checkpoint, file: Path) -> None:
    """As llama.cpp's own quantizer chooses: every matrix in Q8_0, the head too; norms and routers in float32."""
    writer = gguf.GGUFWriter(file, checkpoint.architecture.config.model_type)
    _describe(writer, checkpoint.architecture)
    for name, tensor in _renamed_tensors(checkpoint):
        values = tensor.float().numpy()
        if values.ndim == 1 or name.endswith("gate_inp"):
            writer.add_tensor(f"{name}.weight", values)
        else:
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    config = architecture.config
    writer.add_tokenizer_model("none")  # prompts are token ids
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(architecture.max_positions)
    writer.add_block_count(len(architecture.layers))
    writer.add_embedding_length(architecture.hidden)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(architecture.layers[0].head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if architecture.experts:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _renamed_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    architecture = checkpoint.architecture

    def read(name: str) -> Tensor:
        return checkpoint.tensors.read(f"{name}.weight")

    def paired(rows: Tensor) -> Tensor:
        """llama.cpp rotates neighbours, where transformers rotates a head's two halves."""
        return rows.unflatten(0, (-1, 2, architecture.layers[0].head_size // 2)).transpose(1, 2).reshape(rows.shape)

    yield "token_embd", read("model.embed_tokens")
    yield "output_norm", read("model.norm")
    if not architecture.tied:
        yield "output", read("lm_head")
    for index, layer in enumerate(architecture.layers):
        tensors = {
            "attn_norm": read(f"{layer.name}.input_layernorm"),
            "attn_q": paired(read(f"{layer.attention}.q_proj")),
            "attn_k": paired(read(f"{layer.attention}.k_proj")),
            "attn_v": read(f"{layer.attention}.v_proj"),
            "attn_output": read(f"{layer.attention}.o_proj"),
            "ffn_norm": read(f"{layer.name}.post_attention_layernorm"),
        }
        if experts := layer.experts:
            tensors["ffn_gate_inp"] = read(next(one.name for one in layer.linears if one.kind == "router"))
            gate_up = torch.stack([checkpoint.expert_gate_up(experts, expert) for expert in range(experts.count)])
            tensors["ffn_gate_exps"], tensors["ffn_up_exps"] = gate_up.chunk(2, dim=1)
            tensors["ffn_down_exps"] = torch.stack([checkpoint.expert_down(experts, e) for e in range(experts.count)])
        else:
            tensors |= {f"ffn_{part}": read(f"{layer.name}.mlp.{part}_proj") for part in ("gate", "up", "down")}
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in tensors.items())


@llama_cpp.llama_log_callback
def _discard_log(*_: object) -> None:
    pass


class LlamaCpp:
    """Greedy generation through the C API, with llama.cpp's default settings and all requests in one batch."""

    def __init__(self, file: Path, threads: int, requests: int, length: int) -> None:
        llama_cpp.llama_log_set(_discard_log, None)
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_seq_max, settings.n_ctx = requests, requests * length
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        texts, fed = [list(prompt) for prompt in prompts], [0] * len(prompts)
        for _ in range(new_tokens):
            batch, count, last_rows = self._batch, 0, []
            for request, text in enumerate(texts):
                for position in range(fed[request], len(text)):
                    batch.token[count], batch.pos[count] = text[position], position
                    batch.n_seq_id[count], batch.seq_id[count][0] = 1, request
                    batch.logits[count] = position == len(text) - 1
                    count += 1
                fed[request] = len(text)
                last_rows.append(count - 1)
            batch.n_tokens = count
            if status := llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for text, row in zip(texts, last_rows, strict=True):
                logits = llama_cpp.llama_get_logits_ith(self._context, row)
                text.append(int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax()))
        return [text[-new_tokens:] for text in texts]

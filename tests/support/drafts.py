"""Tiny models with a draft (MTP) layer, under the names that their makers publish. transformers builds none."""

import torch

from support.edits import editing_tensors
from support.tiny_models import SHAPE, save_tiny_model

HIDDEN, VOCABULARY = SHAPE["hidden_size"], SHAPE["vocab_size"]
JOINING = {"enorm": (HIDDEN,), "hnorm": (HIDDEN,), "eh_proj": (HIDDEN, 2 * HIDDEN)}
NUMBERED = {
    f"model.layers.2.{name}": shape
    for name, shape in (
        JOINING
        | {"shared_head.norm": (HIDDEN,)}
        | dict.fromkeys(("embed_tokens", "shared_head.head"), (VOCABULARY, HIDDEN))
    ).items()
}
QWEN = {"mtp.fc": (HIDDEN, 2 * HIDDEN)} | {
    f"mtp.{name}": (HIDDEN,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
}
NEMOTRON = {f"mtp.layers.0.{name}": shape for name, shape in JOINING.items()}
ONE = {"num_nextn_predict_layers": 1}
# Family -> its config's keys, where a copy of each of the model's layers goes, and the shapes of the other modules.
DRAFTS = {
    "deepseek_v3": (ONE | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}, {1: "model.layers.2."}, NUMBERED),
    "glm4_moe": (ONE, {1: "model.layers.2."}, NUMBERED),
    "qwen3_next": (ONE, {1: "mtp.layers.0."}, QWEN),
    "qwen3_5": ({"mtp_num_hidden_layers": 1}, {1: "mtp.layers.0."}, QWEN),
    "qwen3_5_moe": ({"mtp_num_hidden_layers": 1}, {1: "mtp.layers.0."}, QWEN),
    "nemotron_h": (
        ONE | {"mtp_hybrid_override_pattern": "*E"},
        {1: "mtp.layers.0.", 3: "mtp.layers.1."},
        NEMOTRON | {"mtp.layers.1.final_layernorm": (HIDDEN,)},
    ),
}


def save_with_draft(folder, family):
    """Returns the draft's tensors."""
    keys, copies, others = DRAFTS[family]
    with editing_tensors(save_tiny_model(folder, family, **keys)) as tensors:
        draft = {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in others.items()}
        for index, prefix in copies.items():
            layer = {name.partition(f".layers.{index}.")[2]: tensor for name, tensor in tensors.items()}
            draft |= {prefix + name: tensor.clone() for name, tensor in layer.items() if name}
        tensors |= draft
    return draft

"""Allow and block lists."""

import pytest

from kiln.core.errors import InputError
from kiln.core.inc.module_filter import ModuleFilter

MODULES = {
    "layers.1.self_attn.qkv_proj": "QKVParallelLinear",
    "layers.1.self_attn.attn.impl.k_cache": "VLLMKVCache",
    "layers.1.mlp.gate": "ReplicatedLinear",
    "layers.10.mlp.gate_up_proj": "MergedColumnParallelLinear",
    "layers.10.norm": "RMSNorm",
    "lm_head": "ParallelLMHead",
}


@pytest.mark.parametrize(
    ("lists", "selected"),
    [
        ({}, "qkv_proj k_cache gate gate_up_proj lm_head"),
        ({"block_names": ("self_attn", "lm_head")}, "gate gate_up_proj"),
        ({"block_names": ("gate",)}, "qkv_proj k_cache lm_head"),
        ({"block_names": (r"mlp\.gate\b",)}, "qkv_proj k_cache gate_up_proj lm_head"),
        ({"block_names": (r"layers\.1\.",)}, "gate_up_proj lm_head"),
        ({"block_types": ("KVCache", "VLLMKVCache", "LinearAllreduce")}, "qkv_proj gate gate_up_proj lm_head"),
        ({"allow_names": ("mlp",), "allow_types": ("ParallelLMHead",)}, "gate gate_up_proj lm_head"),
        ({"allow_names": (r"layers\.10",)}, "gate_up_proj"),
        ({"allow_names": ("mlp",), "block_types": ("ReplicatedLinear",)}, "gate_up_proj"),
        ({"allow_types": ("ParallelLMHead",), "block_names": ("head",)}, ""),
    ],
)
def test_selection(lists, selected):
    modules = ModuleFilter(**lists)
    modules.check(MODULES)
    assert [name.split(".")[-1] for name, kind in MODULES.items() if modules.selects(name, kind)] == selected.split()


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"block_names": ("LM_HEAD",)}, "block list's pattern 'LM_HEAD' matches no module"),
        ({"allow_names": ("mlp", "q_proj")}, "'q_proj' matches no module.*qkv_proj"),
        ({"allow_types": ("Linear",)}, "allow list's type 'Linear'.*QKVParallelLinear"),
        ({"block_types": ("VllmKVCache",)}, "'VllmKVCache' is not a class.*VLLMKVCache"),
        ({"block_names": ("*.gate",)}, "not a regular expression"),
    ],
)
def test_an_entry_that_does_nothing_is_refused(lists, message):
    with pytest.raises(InputError, match=message):
        ModuleFilter(**lists).check(MODULES)

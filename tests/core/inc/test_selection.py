import pytest

from kiln.core.bundle.compressed.kind import CompressedTensors
from kiln.core.errors import InputError
from kiln.core.inc.selection import resolve_scheme, selected_nodes
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.recipe import Quantization, Serving


@pytest.fixture
def resolve(tiny_source):
    def resolve(family="llama", **keys):
        architecture = Checkpoint(tiny_source(family)).architecture
        scheme = resolve_scheme(Quantization(**keys), "gaudi2", architecture)
        CompressedTensors().check_loads(scheme, architecture, Serving())
        return scheme, [linear.name for linear in scheme.linears(architecture)], selected_nodes(scheme, architecture)

    return resolve


def test_mixtral_keeps_its_attention_in_bf16_as_with_intels_script(resolve):
    scheme, linears, _ = resolve("mixtral")
    assert (scheme.kv_cache, linears) == ("bf16", [])
    assert resolve("mixtral", block_names=())[0].kv_cache == "fp8"


def test_a_bf16_cache_keeps_attention_in_bf16_on_the_quant_config_route_too(resolve):
    assert any(".attn.impl." in name for name in resolve()[2])
    assert not any(".attn.impl." in name for name in resolve(kv_cache="bf16")[2])


def test_an_allow_list_selects(resolve):
    assert resolve(allow_names=("layers.1.mlp",))[1] == [
        "model.layers.1.mlp.gate_up_proj",
        "model.layers.1.mlp.down_proj",
    ]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {"block_names": ("no_such_layer",)}, "no_such_layer"),
        ("llama", {"block_names": ("model", "lm_head")}, "no module"),
        ("llama", {"allow_names": ("lm_head",)}, "no weight"),
        ("llama", {"block_names": ("layers.0.self_attn",)}, "one cache type"),
        ("mixtral", {"kv_cache": "fp8"}, "block the caches"),
        ("qwen3_moe", {"scale_method": "act_maxabs_hw_weights_pcs_maxabs_pow2"}, "Stock vLLM cannot load experts"),
    ],
)
def test_what_cannot_work_is_refused(resolve, family, keys, message):
    with pytest.raises(InputError, match=message):
        resolve(family, **keys)


@pytest.mark.parametrize(
    ("family", "pattern", "blocked"),
    [
        ("deepseek_v3", r"0\.self_attn\.mla_attn\.q_b_proj", "model.layers.0.self_attn.q_b_proj"),
        ("granitemoe", r"1\.block_sparse_moe\.experts\.routed_experts", "model.layers.1.block_sparse_moe.experts"),
    ],
)
def test_lists_in_vllms_names_select_modules_by_the_checkpoints(resolve, family, pattern, blocked):
    assert resolve(family, block_names=())[0].modules - resolve(family, block_names=(pattern,))[0].modules == {blocked}

import pytest

from kiln.core.bundle.compressed.kind import CompressedTensors
from kiln.core.errors import InputError
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.scheme import settle_scheme
from kiln.core.recipe import Quantization, Serving


@pytest.fixture
def settle(tiny_source):
    def settle(family="llama", **wishes):
        architecture = Checkpoint(tiny_source(family)).architecture
        scheme = settle_scheme(Quantization(**wishes), "gaudi2", architecture)
        CompressedTensors().check_loads(scheme, architecture, Serving())
        return scheme, [linear.node for linear in scheme.linears(architecture)], scheme.selected_modules(architecture)

    return settle


def test_mixtral_keeps_its_attention_in_bf16_as_with_intels_script(settle):
    scheme, linears, _ = settle("mixtral")
    assert (scheme.kv_cache, linears) == ("bf16", [])
    assert settle("mixtral", block_names=())[0].kv_cache == "fp8"


def test_a_bf16_cache_keeps_attention_in_bf16_on_the_quant_config_route_too(settle):
    assert any(".attn.impl." in name for name in settle()[2])
    assert not any(".attn.impl." in name for name in settle(kv_cache="bf16")[2])


def test_an_allow_list_selects(settle):
    assert settle(allow_names=("layers.1.mlp",))[1] == [
        "model.layers.1.mlp.gate_up_proj",
        "model.layers.1.mlp.down_proj",
    ]


@pytest.mark.parametrize(
    ("family", "wishes", "message"),
    [
        ("llama", {"block_names": ("no_such_layer",)}, "no_such_layer"),
        ("llama", {"block_names": ("model", "lm_head")}, "no module"),
        ("llama", {"allow_names": ("lm_head",)}, "no weight"),
        ("llama", {"block_names": ("layers.0.self_attn",)}, "one cache type"),
        ("mixtral", {"kv_cache": "fp8"}, "block the caches"),
        ("qwen3_moe", {"scale_method": "act_maxabs_hw_weights_pcs_maxabs_pow2"}, "Stock vLLM cannot load experts"),
    ],
)
def test_what_cannot_work_is_refused(settle, family, wishes, message):
    with pytest.raises(InputError, match=message):
        settle(family, **wishes)

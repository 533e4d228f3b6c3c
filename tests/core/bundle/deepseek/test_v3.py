"""What DeepSeek V2 and V3 add to the other families' path: latent attention's nodes, draft layers, and kept blocks."""

import json

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kiln.core.bundle.compressed.kept_blocks import KeptBlocks
from kiln.core.bundle.compressed.rank_files import rank_folder
from kiln.core.bundle.verify import find_problems
from kiln.core.errors import InputError
from kiln.core.inc.expand import expand
from kiln.core.inc.nodes import Node, is_moe_op
from kiln.core.inc.rank_nodes import rank_nodes
from kiln.core.inc.recorded import with_current_names
from kiln.core.inc.selection import resolve_scheme, selected_nodes
from kiln.core.inc.unify import unify
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.recipe import Quantization, Serving
from support.bundles import make_bundle, measure_samples, random_samples
from support.deepseek_models import FP8, reported_changes
from support.edits import all_tensors
from support.shared import GOLDEN, needs_golden

SAMPLE = random_samples((60,))
ATTENTION = "model.layers.1.self_attn.mla_attn.mla_attn.impl"


@pytest.fixture(scope="module")
def measured(tiny_source):
    checkpoint = Checkpoint(tiny_source("deepseek_v3"))
    return checkpoint.architecture, measure_samples(checkpoint, SAMPLE)


def test_latent_nodes_hold_what_decoding_multiplies(tiny_source, measured):
    seen = {}

    def attention(module, q, k, *others, **options):
        seen.update(q=q[0], k=k[0])
        return sdpa_attention_forward(module, q, k, *others, **options)

    AttentionInterface.register("noted", attention)
    model = AutoModelForCausalLM.from_pretrained(
        tiny_source("deepseek_v3"), dtype=torch.float32, attn_implementation="noted"
    )
    layer = model.requires_grad_(False).model.layers[1].self_attn
    layer.kv_a_layernorm.register_forward_hook(lambda _, __, output: seen.update(latent=output[0]))
    model(torch.tensor(SAMPLE))
    cache = torch.cat([seen["latent"], seen["k"][0, :, 16:]], 1)
    queries = torch.cat([seen["q"][..., :16] @ layer.kv_b_proj.weight.view(4, 40, 32)[:, :16], seen["q"][..., 16:]], 2)
    torch.testing.assert_close(queries @ cache.T, seen["q"] @ seen["k"].mT, rtol=0, atol=1e-4)  # the same scores

    for nodes, own in zip(rank_nodes(*measured, "gaudi2", 2), queries.chunk(2), strict=True):
        expected = (float(own.abs().max()) * layer.scaling, float(cache.abs().max()))
        assert nodes[f"{ATTENTION}.matmul_qk"].inputs == pytest.approx(expected, rel=1e-4)
        assert nodes[f"{ATTENTION}.latent_cache_k"].inputs == pytest.approx(expected[1:], rel=1e-4)
        assert f"{ATTENTION}.k_cache" not in nodes


def test_expert_parallel_ranks_unify_to_one_and_expand_again(measured):
    def experts(ranks):
        return [node for nodes in ranks for name, node in nodes.items() if is_moe_op(name)]

    one, four = (rank_nodes(*measured, "gaudi3", size, expert_parallel=True) for size in (1, 4))
    unified = unify(four, 1, expert_parallel=True)
    assert unified[0].keys() == one[0].keys()
    assert all(unified[0][name].inputs == node.inputs for name, node in one[0].items())
    assert experts(unified) == experts(one) and len(experts(one)[0].outputs) == 9
    assert experts(expand(one[0], 4)) == experts(four)


@needs_golden
@pytest.mark.parametrize(
    ("family", "recording", "layer"),
    [
        ("deepseek_v3", "real/deepseek-r1_g3_ep8_excerpt/inc_output_hooks_maxabs_0_8.json", 3),
        ("deepseek_v2", "expand/mla_moe/input/inc_output_hooks_maxabs_0_1.json", 1),
    ],
)
def test_recordings_have_every_node_that_kiln_selects(tiny_source, family, recording, layer):
    config = json.loads((tiny_source(family) / "config.json").read_text())
    architecture = Architecture(config | {"num_hidden_layers": 4})
    nodes = with_current_names(
        dict.fromkeys(json.loads((GOLDEN / recording).read_text())["Nodes"], Node(())), architecture
    )
    selected = selected_nodes(resolve_scheme(Quantization(), "gaudi3", architecture), architecture)
    own = [name for name in selected if name.startswith(f"model.layers.{layer}.")]
    assert len(own) > 20 and [name.rpartition(".")[2] for name in own if name not in nodes] == ["softmax"]


@pytest.mark.parametrize(("target", "limit"), [("gaudi2", 240), ("gaudi3", 448)])
def test_the_dynamic_preset_keeps_a_published_sources_blocks(deepseek, tmp_path, target, limit):
    published = deepseek.v3()
    bundle = make_bundle(published.folder, tmp_path / "bundle", target, preset="dynamic")
    stored, changes = all_tensors(bundle), reported_changes(bundle)
    assert stored.keys() == {name.removesuffix("_inv") for name in published.stored}
    for name, before in published.values.items():
        if published.stored[name].dtype != FP8:
            assert stored[name].equal(published.stored[name])
            continue
        codes, scales = stored[name].float(), torch.kron(stored[f"{name}_scale"], torch.ones(128, 128))
        assert codes.abs().max() <= limit
        assert changes.check(name, before, codes * scales[: len(codes), : codes.shape[1]])
    assert (changes.report["changed"] > 0) == (target == "gaudi2")
    assert find_problems(bundle) == []


def test_ranks_may_not_cut_through_kept_blocks(deepseek):
    architecture = Checkpoint(deepseek.v3().folder).architecture
    with pytest.raises(InputError, match="cut through the source's FP8 blocks"):
        KeptBlocks().check_loads(
            KeptBlocks().scheme(Quantization(preset="dynamic"), "gaudi2", architecture), architecture, Serving(tp=2)
        )


def test_a_calibrated_bundle_keeps_the_draft_layer_unquantized_and_on_one_rank(deepseek, tmp_path):
    published = deepseek.v3()
    bundle = make_bundle(published.folder, tmp_path / "bundle", tp=2, pp=2, expert_parallel=True, rank_files=True)
    stored, draft = all_tensors(bundle), [name for name in published.values if name.startswith("model.layers.2.")]
    assert len(draft) > 20 and all(stored[name].equal(published.values[name].to(stored[name].dtype)) for name in draft)
    assert (
        r"re:model\.layers\.2\..*" in json.loads((bundle / "config.json").read_text())["quantization_config"]["ignore"]
    )
    ranks = {(stage, rank): all_tensors(rank_folder(bundle, stage, rank)) for stage in range(2) for rank in range(2)}
    assert [place for place, tensors in ranks.items() if tensors.keys() & draft] == [(1, 0)]
    for leaf, axis in (("q_b_proj", 0), ("kv_b_proj", 0), ("o_proj", 1)):
        name = f"model.layers.1.self_attn.{leaf}.weight"
        assert torch.cat([ranks[1, rank][name].float() for rank in range(2)], axis).equal(stored[name].float())
    assert find_problems(bundle) == []

"""The node names and shapes that `kiln calibrate` writes, beside those recorded on cards."""

import json
import re

import pytest

from support.shared import GOLDEN, needs_golden

pytestmark = [needs_golden, pytest.mark.slow]

LLAMA_3 = GOLDEN / "real" / "llama-3.3-70b-instruct_g3_tp2"
LLAMA_3_ON_GAUDI2 = GOLDEN / "real" / "llama-3.2-1b-instruct_g2_tp1"
LLAMA_4 = GOLDEN / "real" / "llama-4-maverick_g3_ep8_excerpt"


def load(folder, ending):
    return json.loads((folder / f"inc_output_hooks_maxabs_{ending}.json").read_text())


def shape(value):
    """The nesting and the types, without the numbers."""
    if isinstance(value, dict):
        return {key: shape(entry) for key, entry in value.items()}
    return [shape(entry) for entry in value] if isinstance(value, list) else type(value).__name__


def in_two_layers(name):
    return not re.search(r"layers\.([2-9]|\d\d)", name)


def as_qwen_moe(name):
    """None for what a layer 1 with two local experts does not have."""
    if not re.match(r"language_model\.(model\.layers\.1\.|lm_head)", name) or re.search(r"_list\.([2-9]|\d\d)", name):
        return None
    return name.removeprefix("language_model.").replace("feed_forward", "mlp").replace(".router", ".gate")


def comparable(name):
    """Llama 4 is dense in layer 0, and has no gate on its shared expert."""
    return "layers.0." not in name and not name.endswith("shared_expert_gate")


def test_llama_measurements(dense_tree):
    ours, theirs = load(dense_tree / "g2", "0_2"), load(LLAMA_3, "0_2")
    theirs["Nodes"] = {name: node for name, node in theirs["Nodes"].items() if in_two_layers(name)}
    assert len(theirs["Nodes"]) == 2 * 11 + 1
    assert shape(ours) == shape(theirs)
    listed = filter(in_two_layers, load(LLAMA_3, "0_2_mod_list"))
    assert sorted(load(dense_tree / "g2", "0_2_mod_list")) == sorted(listed)


def test_llama_scales(dense_tree):
    theirs = load(LLAMA_3_ON_GAUDI2, "MAXABS_HW_0_1")
    theirs["Nodes"] = {name: node for name, node in theirs["Nodes"].items() if in_two_layers(name)}
    assert shape(load(dense_tree / "g2", "MAXABS_HW_0_2")) == shape(theirs)


@pytest.mark.parametrize(("kind", "per_expert"), [("", "outputs"), ("MAXABS_HW_", "inputs")])
def test_moe_measurements_and_scales(moe_tree, kind, per_expert):
    ours = {name: node for name, node in load(moe_tree / "g3", f"{kind}1_2")["Nodes"].items() if comparable(name)}
    theirs = {
        as_qwen_moe(name): node for name, node in load(LLAMA_4, f"{kind}1_8")["Nodes"].items() if as_qwen_moe(name)
    }
    entries = theirs["model.layers.1.mlp.experts.routed_experts.moe_op"][per_expert]
    assert len(entries) == 1 + 16
    del entries[1 + 2 :]
    assert shape(ours) == shape(theirs)


def test_moe_module_list(moe_tree):
    theirs = filter(None, map(as_qwen_moe, load(LLAMA_4, "1_8_mod_list")))
    assert sorted(filter(comparable, load(moe_tree / "g3", "1_2_mod_list"))) == sorted(theirs)


def test_attention_values_stand_in_the_same_relations(dense_tree, moe_tree):
    def relations(folder, ending):
        nodes = {name.rpartition(".")[2]: node for name, node in load(folder, ending)["Nodes"].items() if ".1." in name}
        (scaled_q, k), (probability, v) = (nodes[name]["inputs"] for name in ("matmul_qk", "matmul_av"))
        fused = nodes["fused_scaled_dot_product_attention"]
        return {
            "products read the caches": [k, v] == nodes["k_cache"]["inputs"] + nodes["v_cache"]["inputs"],
            "probabilities reach one": probability == fused["outputs"][1] == [[1.0]],
            "only decoding scales q first": scaled_q < fused["inputs"][0],
            "attention feeds o_proj": fused["outputs"][0] == nodes["o_proj"]["inputs"][0],
            "blocks carry the denominator": nodes["batch2block_matmul"]["inputs"][1] > scaled_q,
        }

    on_gaudi2, on_gaudi3 = relations(LLAMA_3_ON_GAUDI2, "0_1"), relations(LLAMA_3, "0_2")
    assert all(on_gaudi2.values())
    assert on_gaudi3 == on_gaudi2 | {"blocks carry the denominator": False}
    assert (relations(dense_tree / "g2", "0_2"), relations(moe_tree / "g3", "0_2")) == (on_gaudi2, on_gaudi3)

"""Files derived for a card count must hold what those cards would see."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kiln.core.inc.nodes import fill_idle_experts, idle_experts
from kiln.core.inc.rank_nodes import rank_nodes
from kiln.core.inc.report import clipped_modules, describe_clipping
from kiln.core.inc.unify import unify
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from support.bundles import measure_samples, random_samples
from support.edits import editing_tensors

SAMPLE = random_samples((60,))


def derive(folder, size=1, expert_parallel=False, samples=SAMPLE):
    checkpoint = Checkpoint(folder)
    return rank_nodes(checkpoint.architecture, measure_samples(checkpoint, samples), "gaudi2", size, expert_parallel)


def seen_by(folder, path):
    """A module of transformers' model, and its arguments."""
    model, seen = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False), []
    module = model.get_submodule(path)
    module.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(torch.tensor(SAMPLE))
    return module, seen


def peak(tensor):
    return pytest.approx(float(tensor.abs().max()), rel=1e-4)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("path", ["model.layers.1.self_attn.o_proj", "model.layers.0.mlp.down_proj"])
def test_a_row_parallel_rank_sees_its_columns_and_its_partial_sum(tiny_source, size, path):
    module, (inputs,) = seen_by(tiny_source(), path)
    shares = zip(derive(tiny_source(), size), inputs.chunk(size, -1), module.weight.chunk(size, 1), strict=True)
    for nodes, x, weight in shares:
        assert nodes[path].inputs == (peak(x),)
        assert nodes[path].weight == peak(weight)
        assert nodes[path].outputs == (peak(x @ weight.T), peak(inputs @ module.weight.T))


def test_ranks_that_outnumber_the_kv_heads_hold_copies(tiny_source):
    module, (inputs,) = seen_by(tiny_source(), "model.layers.0.self_attn.v_proj")
    first, second = module(inputs).chunk(2, -1)
    caches = [nodes["model.layers.0.self_attn.attn.impl.v_cache"].inputs[0] for nodes in derive(tiny_source(), 4)]
    assert caches == [peak(first), peak(first), peak(second), peak(second)]


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_each_rank_sees_its_part_of_the_experts(tiny_source, expert_parallel):
    folder = tiny_source("qwen3_moe")
    module, (hidden, chosen, _) = seen_by(folder, "model.layers.1.mlp.experts")
    inner = []
    for expert in range(4):
        gate, up = (hidden[(chosen == expert).any(-1)] @ module.gate_up_proj[expert].T).chunk(2, -1)
        inner.append(torch.nn.functional.silu(gate) * up)
    for rank, nodes in enumerate(derive(folder, 2, expert_parallel)):
        own = inner[2 * rank : 2 * rank + 2] if expert_parallel else [values.chunk(2, -1)[rank] for values in inner]
        assert nodes["model.layers.1.mlp.experts.routed_experts.moe_op"].outputs[1:] == tuple(map(peak, own))


@pytest.mark.parametrize(("family", "expert_parallel"), [("phi3", False), ("mixtral", False), ("qwen2_moe", True)])
def test_unifying_the_ranks_gives_the_inputs_and_weights_of_one_card(tiny_source, family, expert_parallel):
    (whole,) = derive(tiny_source(family))
    (unified,) = unify(derive(tiny_source(family), 4, expert_parallel), 1, expert_parallel=expert_parallel)
    assert {name: (node.inputs, node.weight) for name, node in unified.items()} == {
        name: (node.inputs, node.weight) for name, node in whole.items()
    }


def test_an_idle_expert_takes_the_widest_range_of_its_layer_on_any_rank(tiny_source):
    ranks = derive(tiny_source("mixtral"), 4, True, samples=[[0]])  # one token reaches two of four experts
    name = "model.layers.0.block_sparse_moe.experts.routed_experts.moe_op"
    measured = [nodes[name].outputs[1] for nodes in ranks]
    assert measured.count(0) == 2
    filled = fill_idle_experts(ranks)
    assert [nodes[name].outputs[1] for nodes in filled] == [value or max(measured) for value in measured]
    assert not any(idle_experts(nodes) for nodes in filled)


def test_values_that_gaudi2_would_clip_are_reported(own_source):
    folder, method = own_source(), SCALE_METHODS["maxabs_hw"]
    assert not clipped_modules(derive(folder)[0], method, DEVICES["gaudi2"])
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"] *= 4096
    (nodes,) = derive(folder)
    clipped = clipped_modules(nodes, method, DEVICES["gaudi2"])
    assert list(clipped) == ["model.layers.1.mlp.down_proj"]
    assert "down_proj reaches" in describe_clipping(clipped, DEVICES["gaudi2"])
    assert not clipped_modules(nodes, method, DEVICES["gaudi3"])

"""The rules of postprocess, unify and expand, on nodes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.errors import InputError
from kiln.core.inc.expand import expand
from kiln.core.inc.nodes import Node, ScaleNode
from kiln.core.inc.postprocess import postprocess, postprocess_scales
from kiln.core.inc.unify import merge_scales, unify

OP = "model.layers.0.block_sparse_moe.experts.moe_op"
ROUTER = "model.layers.0.block_sparse_moe.gate"


def experts(*maxima, shared=1.0):
    """Each expert's weights repeat its maximum, so that a test can tell where they went."""
    matrices = {
        f"{OP}.{group}.{index}": Node((0.0,), weight=maxabs)
        for group in ("w13_list", "w2_list")
        for index, maxabs in enumerate(maxima)
    }
    return {ROUTER: Node((shared,), weight=0.5), OP: Node((shared,), (shared, *maxima))} | matrices


@pytest.mark.parametrize("attention", ["model.layers.0.attn.impl", "language_model.model.layers.17.attn.impl"])
def test_postprocess_replaces_the_second_inputs_whatever_the_prefix(attention):
    nodes = {
        f"{attention}.matmul_qk": Node((1.5, 90.0)),
        f"{attention}.matmul_av": Node((1.0, 0.5)),
        f"{attention}.batch2block_matmul": Node((1.0, 7.0), (7.0,)),
        f"{attention}.k_cache": Node((12.0,)),
        f"{attention}.v_cache": Node((3.0,)),
    }
    changed = {f"{attention}.matmul_qk": Node((1.5, 12.0)), f"{attention}.matmul_av": Node((1.0, 3.0))}
    assert postprocess(nodes) == nodes | changed


def test_both_products_read_a_latent_cache():
    nodes = {"a.matmul_qk": Node((2.0, 9.0)), "a.matmul_av": Node((1.0, 8.0)), "a.latent_cache_k": Node((4.0,))}
    assert [node.inputs for node in postprocess(nodes).values()] == [(2.0, 4.0), (1.0, 4.0), (4.0,)]


def test_a_blocked_cache_or_product_changes_nothing():
    nodes = {"layers.0.matmul_qk": Node((2.0, 9.0)), "layers.1.k_cache": Node((4.0,))}
    assert postprocess(nodes) == nodes


def test_postprocess_recomputes_the_scale_of_the_product():
    nodes = {"a.matmul_qk": ScaleNode((0.5, 4.0), (2.0,)), "a.k_cache": ScaleNode((0.25,), (0.25,))}
    assert postprocess_scales(nodes)["a.matmul_qk"] == ScaleNode((0.5, 0.25), (0.125,))


def test_unify_takes_each_maximum_among_neighbours():
    ranks = [{"o_proj": Node((x,), (9.0 - x, 2.0), x % 2)} for x in (1.0, 2.0, 4.0, 3.0)]
    assert unify(ranks, 2, expert_parallel=False) == [
        {"o_proj": Node((2.0,), (8.0, 2.0), 1.0)},
        {"o_proj": Node((4.0,), (6.0, 2.0), 1.0)},
    ]


def test_unify_keeps_a_node_that_the_first_rank_lacks():
    ranks = [{"a": Node((1.0,))}, {"a": Node((1.0,)), "lm_head": Node((5.0,), weight=1.0)}]
    assert unify(ranks, 1, expert_parallel=False) == [ranks[1]]


def test_slices_of_experts_merge_and_whole_experts_line_up():
    ranks = [experts(1.0, 6.0, shared=2.0), experts(3.0, 4.0, shared=5.0)]
    assert unify(ranks, 1, expert_parallel=False) == [experts(3.0, 6.0, shared=5.0)]
    assert unify(ranks, 1, expert_parallel=True) == [experts(1.0, 6.0, 3.0, 4.0, shared=5.0)]


def test_scale_files_line_up_their_experts_among_the_inputs():
    ranks = [{OP: ScaleNode((1.0, 2.0, 4.0), (32.0,))}, {OP: ScaleNode((0.5, 8.0, 16.0), (64.0,))}]
    assert merge_scales(ranks, expert_parallel=True) == {OP: ScaleNode((1.0, 2.0, 4.0, 8.0, 16.0), (64.0,))}


@pytest.mark.parametrize(
    ("ranks", "world_size", "cause"),
    [
        ([experts(1.0)] * 3, 2, "divisor of 3"),
        ([{"a": Node((1.0,))}, {"a": Node((1.0,), (1.0,))}], 1, "disagree on the shape of a"),
        ([experts(1.0), {ROUTER: Node((1.0,), weight=1.0)}], 1, "Some ranks lack"),
        ([{f"{OP}.w2_list.0": Node((0.0,), weight=1.0)}] * 2, 1, "comes without"),
    ],
)
def test_ranks_that_do_not_fit_together_are_refused(ranks, world_size, cause):
    with pytest.raises(InputError, match=cause):
        unify(ranks, world_size, expert_parallel=True)


def test_expand_deals_out_the_experts_and_copies_the_rest():
    whole = experts(2.0, 3.0, 4.0, 5.0)
    assert expand(whole, 2) == [whole | {OP: Node((1.0,), (1.0, *share))} for share in ((2.0, 3.0), (4.0, 5.0))]


def test_expand_drops_no_expert():
    with pytest.raises(InputError, match="divides 4"):
        expand(experts(2.0, 3.0, 4.0, 5.0), 3)


maxima = st.lists(st.floats(0, 1e4), min_size=8, max_size=8)


@given(maxima, st.sampled_from([1, 2, 4, 8]))
def test_unify_undoes_expand(values, world_size):
    whole = experts(*values)
    assert unify(expand(whole, world_size), 1, expert_parallel=True) == [whole]


@given(maxima, st.booleans())
def test_unifying_in_two_steps_equals_one(values, expert_parallel):
    ranks = [experts(value, value / 2, shared=value) for value in values]
    halfway = unify(ranks, 4, expert_parallel=expert_parallel)
    assert unify(halfway, 2, expert_parallel=expert_parallel) == unify(ranks, 2, expert_parallel=expert_parallel)

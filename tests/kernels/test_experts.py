import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.kernels.experts import mix_experts, reference_mix_experts
from kiln.kernels.fp8 import FP8
from kiln.kernels.linear import Weight, pack
from kiln.kernels.routing import Routing, reference_route, route

pytestmark = pytest.mark.usefixtures("variant")


def random_stack(scheme, experts, outputs, depth):
    values = torch.randn(experts, outputs, depth) * depth**-0.5
    if scheme == "bf16":
        return Weight(values.bfloat16())
    scale = (torch.rand(experts, 1 if scheme == "static" else outputs, 1) + 0.5) / 64
    input_scale = torch.rand(experts) * 0.02 + 0.005 if scheme == "static" else None
    return Weight((values * 64).to(FP8), scale, 240.0, input_scale)


@pytest.mark.parametrize("scheme", ["bf16", "static", "dynamic"])
@given(
    tokens=st.integers(0, 50),
    hidden=st.integers(20, 150),
    inner=st.integers(20, 150),
    top_k=st.integers(1, 4),
    activation=st.sampled_from(["silu", "gelu_tanh"]),
    sharded=st.booleans(),
)
def test_experts_match_the_reference(scheme, tokens, hidden, inner, top_k, activation, sharded):
    local_ids = torch.tensor([-1, 2, -1, 0, 1], dtype=torch.int32) if sharded else None
    held = 3 if sharded else 5
    gate_up, down = random_stack(scheme, held, 2 * inner, hidden), random_stack(scheme, held, hidden, inner)
    x = torch.randn(tokens, hidden).bfloat16()
    shares, ids = route(torch.randn(tokens, 5), Routing(top_k))
    actual = mix_experts(x, ids, shares, pack(gate_up), pack(down), activation, local_ids).float()
    expected = reference_mix_experts(x, ids, shares, gate_up, down, activation, local_ids).float()
    # A last-bit difference can flip a rounding between the stages. Leaving out the FP8 rounding would give 4%.
    assert (actual - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize(("expert", "local_ids"), [(2, None), (-1, None), (3, [0, 1, -1]), (2, [0, 1, 2])])
def test_an_unknown_expert_is_refused(expert, local_ids):
    gate_up, down = pack(random_stack("bf16", 2, 8, 4)), pack(random_stack("bf16", 2, 4, 4))
    ids, local_ids = torch.tensor([[expert]]).int(), local_ids and torch.tensor(local_ids).int()
    with pytest.raises(ValueError, match="out of range"):
        mix_experts(torch.ones(1, 4).bfloat16(), ids, torch.ones(1, 1), gate_up, down, "silu", local_ids)


@given(
    tokens=st.integers(0, 40),
    groups=st.integers(1, 5),
    group_size=st.integers(1, 19),
    scoring=st.sampled_from(["softmax", "sigmoid"]),
    renormalize=st.booleans(),
    biased=st.booleans(),
    data=st.data(),
)
def test_routing_matches_the_reference(tokens, groups, group_size, scoring, renormalize, biased, data):
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, top_groups * group_size))
    torch.manual_seed(tokens)
    bias = torch.randn(groups * group_size) if biased else None
    routing = Routing(top_k, scoring, renormalize, bias, groups, top_groups, factor=2.5)
    logits = torch.randn(tokens, groups * group_size).bfloat16()
    (shares, ids), (expected_shares, expected_ids) = route(logits, routing), reference_route(logits, routing)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(shares, expected_shares)


def test_the_lower_id_wins_a_tie_and_the_bias_only_selects():
    routing = Routing(3, "sigmoid", renormalize=False, bias=torch.tensor([0.0, 0, 0, 0, 9]))
    shares, ids = route(torch.tensor([[-1.0, 0, 0, 0, 0]]), routing)
    assert ids.tolist() == [[4, 1, 2]] and shares.tolist() == [[0.5, 0.5, 0.5]]


def test_nan_logits_still_give_valid_ids():
    shares, ids = route(torch.full((1, 4), torch.nan), Routing(2))
    assert ids.tolist() == [[0, 1]] and shares.isnan().all()


@pytest.mark.parametrize(
    "routing", [Routing(7), Routing(0), Routing(1, groups=4), Routing(4, groups=2), Routing(1, groups=0)]
)
def test_impossible_routing_is_refused(routing):
    with pytest.raises(ValueError, match="must"):
        route(torch.zeros(1, 6), routing)

import pytest

from kiln.serving.cpu.settings import SPLIT_ROUTER_VARIABLE

pytestmark = pytest.mark.slow
# GLM-4.5 has what none of Kiln's families has: a float32 router with groups, sigmoid scores and a selection bias.
GLM = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
GLM |= {"moe_intermediate_size": 32, "head_dim": 16}


def test_a_grouped_float32_router_with_and_without_the_split(serve, models):
    original, reference = models.original("glm4_moe", **GLM), models.reference("glm4_moe", **GLM)
    plain, split = (serve(original, env={SPLIT_ROUTER_VARIABLE: switch}) for switch in "01")
    for served in (plain, split):
        assert served.error_against(reference) < 0.02
        assert served.replayed
    assert "split product" in split.log and "split product" not in plain.log

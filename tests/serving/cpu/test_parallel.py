import pytest

from kiln.serving.ranks.entry import LOAD_FORMAT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tensor_parallel_size": 2}),
        pytest.param("qwen2_moe", {"tensor_parallel_size": 2}, marks=pytest.mark.extended),
        ("granitemoe", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}),
    ],
    ids=["tensor", "tensor within experts", "tensor, pipeline and expert"],
)
def test_a_split_original_matches_transformers(serve, models, family, options):
    served = serve(models.original(family), **options)
    assert served.error_against(models.reference(family)) < 0.02
    assert served.replayed


@pytest.mark.parametrize("expert_parallel", [pytest.param(False, marks=pytest.mark.extended), True])
def test_a_split_bundle_differs_by_fp8_rounding_alone(serve, models, expert_parallel):
    bundle = models.bundle("qwen3_moe", tp=2, expert_parallel=expert_parallel)
    served = serve(bundle, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)
    assert 0.02 < served.error_against(models.reference("qwen3_moe")) < 0.2
    assert served.replayed


def test_a_pipeline_changes_no_bit(serve, models):
    bundle = models.bundle("llama", kv_cache="bf16")  # a pipeline cuts prompts elsewhere, which an FP8 cache shows
    whole, split = (serve(bundle, pipeline_parallel_size=stages) for stages in (1, 2))
    assert split.logprobs().equal(whole.logprobs())
    assert split.replayed


@pytest.mark.extended
def test_workers_that_read_only_their_share_change_no_bit(serve, models):
    bundle = models.bundle("qwen2_moe", tp=2, rank_files=True)
    whole = serve(bundle, tensor_parallel_size=2)
    (bundle / "model.safetensors").unlink()
    shares = serve(bundle, tensor_parallel_size=2, load_format=LOAD_FORMAT)
    assert shares.logprobs().equal(whole.logprobs())

import pytest

from kiln.serving.cpu.settings import REPLAY_VARIABLE

pytestmark = pytest.mark.slow


# vLLM's own classes with two kinds of cache, and with experts; then one that runs through transformers.
@pytest.mark.parametrize("family", ["gemma2", "granitemoe", "qwen2_moe"])
def test_replay_changes_no_bit(serve, models, family):
    replayed, eager = serve(models.bundle(family)), serve(models.bundle(family), env={REPLAY_VARIABLE: "0"})
    assert replayed.replayed and not eager.replayed
    assert replayed.logprobs().equal(eager.logprobs())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {}),  # a window frees blocks on the way
        ("llama", {"num_gpu_blocks_override": 10}),  # too few for all requests, so some are preempted and resumed
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=pytest.mark.extended),
    ],
    ids=["windowed", "preempted", "tensor parallel"],
)
def test_steady_steps_give_the_same_tokens(serve, models, family, options):
    """More requests than may run at once, so one takes another's place and the batch size stays."""
    greedy = [
        {"prompt": [0, *range(10 * index + 2, 17 * index + 5)], "max_tokens": 100 - 9 * index, "temperature": 0}
        | {"ignore_eos": True}
        for index in range(6)
    ]
    mixed = [
        greedy[0],
        greedy[1] | {"repetition_penalty": 1.5, "max_tokens": 30},
        greedy[2] | {"temperature": 0.8, "top_p": 0.9, "seed": 3, "max_tokens": 15},
    ]
    steady, eager = (
        serve(models.bundle(family), greedy, mixed, env={REPLAY_VARIABLE: switch}, max_num_seqs=4, **options)
        for switch in "10"
    )
    assert "Greedy batches skip the sampler" in steady.log and "Greedy batches" not in eager.log
    assert steady.rounds == eager.rounds
    assert len(set(steady.rounds[0][0]["tokens"])) > 10  # a model stuck on one token would prove nothing

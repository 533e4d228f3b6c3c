import pytest

from kiln.serving.cpu.settings import REPLAY_VARIABLE

pytestmark = pytest.mark.slow


# vLLM's own classes with two kinds of cache, and with experts; then one that runs through transformers.
@pytest.mark.parametrize("family", ["gemma2", "granitemoe", "qwen2_moe"])
def test_replay_changes_no_bit(serve, models, family):
    replayed, eager = serve(models.bundle(family)), serve(models.bundle(family), env={REPLAY_VARIABLE: "0"})
    assert replayed.replayed and not eager.replayed
    assert replayed.logprobs().equal(eager.logprobs())

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.kernels import logprobs, rowwise

pytestmark = pytest.mark.usefixtures("variant")
REAL = st.sampled_from([torch.bfloat16, torch.float32])


def among_nans(*shape, dtype=torch.bfloat16):
    return torch.full((*shape[:-1], shape[-1] + 2), torch.nan, dtype=dtype)[..., 1:-1].normal_(std=3)


def assert_rounded_once(actual, exact):
    torch.testing.assert_close(actual.float(), exact, rtol=2**-8, atol=1e-5)


@given(st.integers(0, 70), st.integers(1, 300), st.sampled_from([0.0, 1.0]), REAL)
def test_norms(tokens, width, offset, weight_dtype):
    x, residual, weight = among_nans(tokens, width), among_nans(tokens, width), torch.randn(width).to(weight_dtype)
    assert_rounded_once(
        rowwise.rms_norm(x, weight, 0.1, offset), rowwise.reference_rms_norm(x.float(), weight, 0.1, offset)
    )
    out, total = rowwise.add_rms_norm(x, residual, weight, 0.1, offset)
    assert torch.equal(total, x + residual)
    assert_rounded_once(out, rowwise.reference_rms_norm(total.float(), weight, 0.1, offset))


@given(st.integers(0, 70), st.integers(1, 5), st.integers(1, 50), st.integers(0, 9), REAL)
def test_rotation(tokens, heads, pairs, unrotated, table_dtype):
    x, positions = among_nans(tokens, heads, 2 * pairs + unrotated), torch.randint(11, (tokens,))
    table = torch.randn(11, 2 * pairs).to(table_dtype)
    expected = rowwise.reference_rotate(x.float(), positions, table)
    rowwise.rotate_(x, positions, table)
    assert_rounded_once(x, expected)


@pytest.mark.parametrize("position", [-1, 3])
def test_a_position_outside_the_table_is_refused(position):
    with pytest.raises(ValueError, match="outside the table"):
        rowwise.rotate_(among_nans(1, 1, 4), torch.tensor([position]), torch.ones(3, 4))


@given(st.integers(0, 70), st.integers(1, 300), st.sampled_from(list(rowwise.ACTIVATIONS)), st.sampled_from([1, 50]))
def test_gated_activations(tokens, width, activation, spread):
    x = among_nans(tokens, 2 * width)
    x[:, :width] *= spread
    expected = rowwise.reference_gated_activation(x.float(), activation)
    torch.testing.assert_close(rowwise.gated_activation(x, activation).float(), expected, rtol=2**-7.9, atol=2e-5)


@given(st.integers(0, 20), st.integers(1, 3000), st.integers(0, 25), REAL)
def test_top_tokens_and_their_scores(tokens, vocabulary, count, dtype):
    logits, count = among_nans(tokens, vocabulary, dtype=dtype), min(count, vocabulary)
    logits[:, 1::3] = -torch.inf
    top = logprobs.top_tokens(logits, count)
    assert torch.equal(top, logprobs.reference_top_tokens(logits, count))
    ids = torch.cat([torch.randint(vocabulary, (tokens, 1)), top], dim=1)
    torch.testing.assert_close(logprobs.score_tokens(logits, ids), logprobs.reference_score_tokens(logits, ids))


def test_nan_logits_rank_last_and_spoil_the_scores():
    logits = torch.tensor([[torch.nan, 1.0, 2.0]])
    assert logprobs.top_tokens(logits, 3).tolist() == [[2, 1, 0]]
    assert logprobs.score_tokens(logits, torch.tensor([[2]]))[0].isnan().all()


def test_tokens_outside_the_vocabulary_are_refused():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        logprobs.score_tokens(torch.ones(1, 3), torch.tensor([[3]]))
    with pytest.raises(ValueError, match="than the vocabulary"):
        logprobs.top_tokens(torch.ones(1, 3), 4)

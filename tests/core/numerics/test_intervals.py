import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kiln.core.numerics.divergence import estimate_kl, least_kl
from kiln.core.numerics.intervals import difference_interval, mean_interval, positive_interval, share_interval

LOGITS = st.lists(st.tuples(st.floats(-12, 12), st.floats(-12, 12)), min_size=2, max_size=30)


def test_intervals_equal_scipys():
    first, second = np.random.default_rng(0).normal(size=(2, 7))
    for ours, theirs in (
        (mean_interval(first, np.ones(7)), stats.ttest_1samp(first, 0).confidence_interval()),
        (
            difference_interval(first, 3 * second[:4]),
            stats.ttest_ind(first, 3 * second[:4], equal_var=False).confidence_interval(),
        ),
        (share_interval(19, 20), stats.binomtest(19, 20).proportion_ci(method="wilson")),
    ):
        assert (ours.low, ours.high) == pytest.approx(tuple(theirs), rel=1e-6)


@pytest.mark.parametrize("interval", [mean_interval, positive_interval])
def test_they_cover_the_truth_though_a_samples_tokens_move_together(interval):
    generator, covered = np.random.default_rng(0), 0
    for _ in range(500):
        counts = generator.integers(20, 400, 32)
        found = interval(counts * generator.gamma(4, 0.25, 32), counts)
        covered += found.low <= 1 <= found.high
    assert 0.91 < covered / 500 < 0.98


def test_one_sample_bounds_nothing():
    found = mean_interval([3], [10])
    assert found.value == 0.3 and found.low < -1e6 and 1e6 < found.high < math.inf


def tables(pairs, top):
    full = [np.array(column) - np.logaddexp.reduce(column) for column in zip(*pairs, strict=True)]
    known = [{str(token): float(logs[token]) for token in np.argsort(-logs)[:top]} for logs in full]
    return *known, float(np.exp(full[0]) @ (full[0] - full[1]))


@given(LOGITS, st.integers(1, 30))
def test_kl_from_the_top_is_a_lower_bound_that_all_tokens_make_exact(pairs, top):
    original, candidate, exact = tables(pairs, top)
    assert 0 <= least_kl(original, candidate, top) <= exact + 1e-5
    assert least_kl(original, original, top) == pytest.approx(0, abs=1e-9)
    assert least_kl(*tables(pairs, 30)[:2], 30) == pytest.approx(exact, abs=1e-6)


def test_models_with_no_likely_token_in_common_are_far_apart():
    original, candidate, exact = tables([(8, 0), (7, 0), (0, 8), (0, 1), (0, 0)], 2)
    assert 0.8 * exact < least_kl(original, candidate, 2) <= exact


@given(LOGITS, st.integers(1, 30))
def test_the_estimate_is_never_below_the_bound_and_is_exact_with_all_tokens(pairs, top):
    original, candidate, exact = tables(pairs, top)
    assert least_kl(original, candidate, top) <= estimate_kl(original, candidate, top) < math.inf
    assert estimate_kl(*tables(pairs, 30)[:2], 30) == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_the_estimate_finds_what_a_long_tail_hides_from_the_bound(noise):
    random, found = np.random.default_rng(0), []
    for _ in range(100):
        logits = random.normal(0, 2.5, 2000)
        original, candidate, exact = tables(list(zip(logits, logits + random.normal(0, noise, 2000), strict=True)), 10)
        found.append((exact, least_kl(original, candidate, 10), estimate_kl(original, candidate, 10)))
    exact, bound, estimate = np.mean(found, 0)
    assert bound < 0.7 * exact and estimate == pytest.approx(exact, rel=0.12)

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from kiln.serving.cpu import sampling_ops


def test_top_k_and_top_p_keep_what_transformers_keeps():
    torch.manual_seed(0)
    cases = [(500, 1.0), (1, 1.0), (20, 1.0), (500, 0.9), (500, 1e-6), (20, 0.5)]
    logits = torch.randn(len(cases), 500) * 3
    logits[:, ::7] = -torch.inf
    top_k, top_p = (torch.tensor(column) for column in zip(*cases, strict=True))
    for row, kept, (k, p) in zip(
        logits, sampling_ops.keep_top_k_top_p(logits.clone(), top_k, top_p), cases, strict=True
    ):
        assert kept.equal(TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row[None]))[0])


def test_top_p_cuts_through_a_tie():
    kept = sampling_ops.keep_top_k_top_p(torch.zeros(1, 10), None, torch.tensor([0.35]))
    assert kept.isfinite().tolist() == [[True] * 4 + [False] * 6]


def test_samples_follow_the_softmax():
    draws, logits = 4000, torch.tensor([1.0, 0.0, -torch.inf, 2.0])
    rows, positions = torch.zeros(draws, dtype=torch.int64), torch.arange(draws)
    sampled = sampling_ops.gumbel_sample_cpu(
        logits.repeat(draws, 1), rows, torch.tensor([2.0]), torch.tensor([-5]), positions, True
    )
    torch.testing.assert_close(sampled.bincount() / draws, (logits / 2).softmax(dim=0), atol=0.03, rtol=0)

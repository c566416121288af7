import pytest
import torch
from torch.nn.functional import cross_entropy

from aac_datasets.nn.contrastive import compute_info_nce, match_labels


def test_info_nce_equals_cross_entropy_in_both_directions():
    logits, targets = torch.randn(5, 5, generator=torch.Generator().manual_seed(0)), torch.arange(5)
    expected = (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2 * 5
    assert compute_info_nce(logits) == pytest.approx(expected)


def test_info_nce_is_minimal_when_positives_share_probability():
    is_positive = match_labels(torch.tensor([0, 0, 1, 2]), torch.tensor([5, 6, 7, 7]))
    assert is_positive.int().tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]]
    logits = (is_positive * 50.0).requires_grad_()
    compute_info_nce(logits, is_positive).backward()
    assert logits.grad.abs().max() < 1e-6

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.nn.packing import Packing, bucket_by_length, concat_ranges


def test_packing_pad_equals_pad_sequence_and_unpad_inverts_it():
    lengths, packed = [3, 1, 4], torch.randn(8, 6)
    packing = Packing(torch.tensor(lengths), packed.device)
    (padded,) = packing.pad(packed, heads=2)
    expected = pad_sequence(packed.split(lengths), batch_first=True)
    assert torch.equal(padded.transpose(1, 2).flatten(2), expected)
    assert torch.equal(packing.unpad(padded), packed)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [[3, 1, 4, 0, 2]]),
        ({"max_padded_size": 20}, [[3, 1, 4], [0], [2]]),
        ({"max_padding_ratio": 0.1}, [[3], [1, 4], [0], [2]]),
    ],
)
def test_bucket_by_length_respects_limits(limits, expected):
    assert bucket_by_length([10, 5, 50, 1, 6], **limits) == expected


def test_bucket_by_length_returns_no_empty_bucket():
    assert bucket_by_length([], 10) == []
    assert bucket_by_length([30, 20], 10) == [[1], [0]]


def test_concat_ranges_skips_empty_ranges():
    assert concat_ranges(np.array([7, 3, 0]), np.array([2, 0, 3])).tolist() == [7, 8, 0, 1, 2]

import pytest
import torch

from aac_datasets.nn.augmentation import Mixup, apply_spec_augment, sample_masks
from aac_datasets.nn.packing import Packing


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("length", "max_width"), [(1, 0), (14, 0), (25, 1), (31, 2), (94, 8), (768, 76)]
)
def test_sample_masks_scales_width_with_sequence_length(length, max_width):
    is_masked = ~sample_masks(torch.tensor([length] * 3000 + [800]), mask_count=1)[:-1]
    assert set(is_masked.sum(1).tolist()) == set(range(max_width + 1))
    assert not is_masked[:, length - 1 :].any()


def test_spec_augment_zeroes_entire_frames_and_channels_per_clip():
    lengths = torch.tensor([94, 31] * 50)
    frames = torch.ones(int(lengths.sum()), 768)
    frames = apply_spec_augment(frames, Packing(lengths, frames.device))
    masked_counts = []
    for clip in frames.bool().split(lengths.tolist()):
        assert torch.equal(clip, clip.any(1, keepdim=True) & clip.any(0))
        masked_counts.append([int((~clip.any(1)).sum()), int((~clip.any(0)).sum())])
    long, short = torch.tensor(masked_counts).view(-1, 2, 2).amax(0).tolist()
    assert 8 < long[0] <= 16
    assert 2 < short[0] <= 4
    assert 76 < long[1] <= 152


def test_mixup_samples_derangement_and_weight_above_half():
    samples = [Mixup.sample(4, 0.4) for _ in range(500)]
    assert len({tuple(mixup.permutation.tolist()) for mixup in samples}) == 9  # all derangements
    assert all((mixup.permutation != torch.arange(4)).all() for mixup in samples)
    weights = torch.cat([mixup.weights for mixup in samples])
    assert weights.min() >= 0.5
    assert weights.mean().item() == pytest.approx(0.84, abs=0.02)

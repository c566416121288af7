import numpy as np
import pytest
import torch

from aac_datasets.vision.lip_to_speech.networks import NETWORKS, PublishedNetwork


def make_batch(network):
    generator = torch.Generator().manual_seed(0)
    crops = 255 * torch.rand(2, 10, *network.crop_size[::-1], generator=generator)
    return (
        crops,
        torch.tensor([0, 1]),
        torch.rand(2, 32, 80, generator=generator),
        torch.ones(2, 32),
    )


def call_seeded(function, *arguments):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return function(*arguments)


def test_published_network_has_published_size():
    with torch.device("meta"):
        network = PublishedNetwork(64, speaker_count=0)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 27.7


def test_published_network_decodes_own_output_as_under_teacher():
    """With its own frames as the teacher, and no dropout, the error before the post-net is 0."""
    network = PublishedNetwork(2, speaker_count=2).eval()
    network.postnet[-2].weight.data.zero_()
    crops, speakers, _, mask = make_batch(network)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.functional, "dropout", lambda values, *_: values)
        frames = call_seeded(network, crops, speakers)
        assert call_seeded(network.compute_loss, crops, speakers, frames, mask).max() < 1e-10
        assert call_seeded(network.compute_loss, crops, speakers, frames + 0.1, mask).min() > 1e-3


@pytest.mark.parametrize("name", NETWORKS)
def test_network_uses_every_parameter_and_the_speaker(name):
    network = NETWORKS[name](2, speaker_count=2)
    crops, speakers, targets, mask = make_batch(network)
    crops = network.augment(crops, np.random.default_rng(0))
    network.compute_loss(crops, speakers, targets, mask).sum().backward()
    assert [n for n, p in network.named_parameters() if p.grad is None] == []
    first, second = (call_seeded(network.eval(), crops, s) for s in (speakers, 1 - speakers))
    assert first.shape == targets.shape
    assert not torch.allclose(first, second)


def test_small_network_loss_ignores_padded_targets():
    network = NETWORKS["small"](2, speaker_count=0).eval()
    crops, speakers, targets, mask = make_batch(network)
    mask[:, 20:] = 0
    expected = network.compute_loss(crops, speakers, targets, mask)
    assert torch.equal(
        network.compute_loss(crops, speakers, targets * mask[..., None], mask), expected
    )

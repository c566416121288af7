"""Tuning, hooking and moving `encoder.network`."""

import pytest
import torch
from torch import nn

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import embed
from aac_datasets.encoders import load_encoder
from tests.cache.clips import write_clip
from tests.encoders.helpers import assert_close
from tests.support.golden import create_cnn14_state, create_convnext_state, generate_waveform

WAVEFORM = generate_waveform(21_000)


@pytest.fixture
def encoder():
    return load_encoder(weights=create_convnext_state(), device="cpu", training_data="AS-AC")


@pytest.mark.parametrize(
    ("name", "create_state"), [("convnext", create_convnext_state), ("cnn14", create_cnn14_state)]
)
def test_training_step_updates_frames_and_identity(name, create_state):
    encoder = load_encoder(name, weights=create_state(), device="cpu", training_data="AS-AC")
    pooled, before, identity = encoder.pooled(2), encoder.embed(WAVEFORM, 32_000), encoder.identity
    network = encoder.network.train()
    network.classify(network(torch.stack([WAVEFORM, WAVEFORM.flip(0)]))).square().mean().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.parameters())
    torch.optim.SGD(network.parameters(), lr=0.01).step()
    with pytest.raises(UsageError, match=r"network\.eval"):
        encoder.tags(before)

    after = encoder.embed(WAVEFORM, 32_000)
    with torch.no_grad():
        assert_close(after, network.eval()(WAVEFORM[None])[0], 5e-4)
    assert (after - before).abs().max() > 0.01
    assert (encoder.identity != identity, encoder.identity.training_data) == (True, "unknown")
    reloaded = load_encoder(f"{name},pool=2", weights=network.state_dict())
    assert pooled.identity.to_dict() == reloaded.identity.to_dict()


def test_identity_detects_write_through_data_and_its_reversal(encoder):
    identity, gamma = encoder.identity, encoder.network.stages[3][2].gamma
    assert encoder.identity is identity
    gamma.data.neg_()
    assert encoder.identity != identity
    gamma.data.neg_()
    assert encoder.identity is identity


def test_network_shares_no_memory_with_given_weights(encoder):
    key = "stages.0.0.gamma"
    nn.init.zeros_(encoder.network.get_parameter(key))
    assert create_convnext_state()[key].all()


def test_forward_hook_runs_and_invalidates_cache(encoder, tmp_path):
    path, identity = write_clip(tmp_path / "a.wav"), encoder.identity
    embed(path, out=tmp_path / "out", encoder=encoder)
    before = encoder.embed(WAVEFORM, 32_000)
    handle = encoder.network.stages[3].register_forward_hook(lambda _, __, output: 2 * output)
    assert_close(encoder.embed(WAVEFORM, 32_000), 2 * before, 2e-4)
    with pytest.raises((DataError, UsageError), match="weights hash"):
        embed(path, out=tmp_path / "out", encoder=encoder)
    encoder.network.train()
    with pytest.raises(RuntimeError, match=r"eval\(\) first"):
        encoder.embed(WAVEFORM, 32_000)
    handle.remove()
    assert encoder.identity is identity
    assert torch.equal(encoder.embed(WAVEFORM, 32_000), before)


@pytest.mark.parametrize(
    "modify",
    [
        lambda block: setattr(block, "act", nn.ReLU().eval()),
        lambda block: setattr(block.norm, "eps", 1.0),
        lambda block: setattr(block, "forward", lambda x: x),
    ],
    ids=["layer", "attribute", "forward"],
)
def test_modified_layer_runs_and_changes_identity(encoder, modify):
    before, identity = encoder.embed(WAVEFORM, 32_000), encoder.identity
    modify(encoder.network.stages[3][2])
    assert (encoder.embed(WAVEFORM, 32_000) - before).abs().max() > 0.01
    assert encoder.identity != identity


def test_network_moves_to_other_dtype_and_device(encoder):
    before, identity = encoder.embed(WAVEFORM, 32_000), encoder.identity
    probabilities = encoder.tags(before)
    network = encoder.network.to(torch.float64)
    with torch.no_grad():
        assert_close(network(WAVEFORM[None])[0], before.double(), 1e-4)
    assert_close(encoder.embed(WAVEFORM, 32_000), before)
    assert_close(encoder.tags(before), probabilities)
    assert encoder.identity == identity
    spectrogram = torch.empty(2, 1, 66, 224, dtype=torch.float64, device="meta")
    assert network.to("meta").forward_features(spectrogram).shape == (2, 768, 2, 7)

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from aac_datasets.captioner import (
    Architecture,
    Batch,
    Network,
    Search,
    beam_search,
    caption_losses,
    loss_sum,
)
from aac_datasets.nn.augmentation import Mixup
from tests.support.captioner import PaddedCaptioner, load_golden_network
from tests.support.golden import load_golden

SMALL = Architecture(32, 4, 2, 48, dropout=0, projection_dropout=0)
INPUT_DIM, VOCABULARY_SIZE = 20, 30


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def make_examples(frame_counts=(9, 3, 14, 1, 7), word_counts=(2, 7, 1, 4, 7)):
    captions = [[1, *torch.randint(4, VOCABULARY_SIZE, (n,)).tolist(), 2] for n in word_counts]
    return [torch.randn(count, INPUT_DIM) for count in frame_counts], captions


def make_networks(architecture=SMALL):
    """Return a `Network` and a reference implementation with the same weights."""
    network = Network(architecture, INPUT_DIM, VOCABULARY_SIZE)
    reference = PaddedCaptioner(architecture, INPUT_DIM, VOCABULARY_SIZE)
    with torch.no_grad():
        # After initialization all layers are equal and the attention biases are zero.
        for parameter in network.decoder.layers.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    reference.load_state_dict(network.state_dict())
    return network, reference


@pytest.mark.parametrize("indices", [[0, 1], [0], [1]])
def test_network_logits_equal_golden_values(indices):
    expected = load_golden("decoder")
    clips = [load_golden(f"convnext_tiny_{name}")["frame_embs"] for name in ("10s", "1p3s")]
    captions = [[*tokens, 2] for tokens in expected["tokens_in"][indices].tolist()]
    logits = load_golden_network()(Batch.of([clips[i] for i in indices], captions))
    assert (logits - expected["logits"][indices].flatten(0, 1)).abs().max() < 1e-4


def test_network_has_published_size_and_initialization():
    network = Network(Architecture(), 768, 100)
    assert sum(p.numel() for p in network.parameters()) == 9_669_376 + 513 * 100
    first, *_, last = (layer.state_dict() for layer in network.decoder.layers)
    assert all(torch.equal(first[name], last[name]) for name in first)
    embedding = network.decoder.emb_layer.weight.detach()
    assert not embedding[0].any()
    assert embedding[1:].std().item() == pytest.approx(1, abs=0.03)


# A rate of 1e-9 drops nothing but takes the dropout code path.
@pytest.mark.parametrize("rate", [0, 1e-9])
@pytest.mark.parametrize("alpha", [0, 0.4, 50])
def test_loss_sum_and_gradients_equal_reference(alpha, rate):
    network, reference = make_networks(replace(SMALL, dropout=rate))
    clips, captions = make_examples()
    batch = Batch.of(clips, captions)
    torch.manual_seed(1)
    loss = loss_sum(network, batch, smoothing=0.2, mixup_alpha=alpha) / batch.target_counts.sum()
    torch.manual_seed(1)
    mixup = Mixup.sample(len(clips), alpha) if alpha else None
    padded = pad_sequence(clips, batch_first=True)
    expected = reference.loss(padded, batch.frame_lengths, batch.tokens, 0.2, mixup)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(network.get_parameter(name).grad, parameter.grad, msg=name)


def test_caption_losses_accepts_several_captions_per_clip():
    network, reference = make_networks()
    clips, captions = make_examples(frame_counts=(5, 11))
    batch = replace(Batch.of(clips, captions), caption_counts=torch.tensor([2, 3]))
    expected = [
        reference.loss(clips[index][None], batch.frame_lengths[[index]], torch.tensor([ids]))
        for index, ids in zip([0, 0, 1, 1, 1], captions, strict=True)
    ]
    torch.testing.assert_close(caption_losses(network, batch), torch.stack(expected))


@pytest.mark.parametrize("sizes", [{}, {"frame_counts": [1], "word_counts": [0]}])
def test_loss_sum_with_augmentation_depends_only_on_seed(sizes):
    architecture = replace(SMALL, dropout=0.2, projection_dropout=0.5)
    network = Network(architecture, INPUT_DIM, VOCABULARY_SIZE)
    batch = Batch.of(*make_examples(**sizes))
    frames = batch.frames.clone()

    def compute_loss(seed):
        torch.manual_seed(seed)
        return loss_sum(network, batch, mixup_alpha=0.4, spec_augment=True).item()

    assert compute_loss(1) == compute_loss(1) != compute_loss(2)
    assert torch.equal(batch.frames, frames)


def test_network_dropout_statistics_equal_reference():
    network, reference = make_networks(replace(SMALL, dropout=0.2, projection_dropout=0.5))
    clips, captions = make_examples(frame_counts=[6], word_counts=[3])
    batch = Batch.of(clips * 4000, captions * 4000)
    with torch.no_grad():
        logits = network(batch).view(4000, 4, VOCABULARY_SIZE)
        expected = reference(torch.stack(clips * 4000), batch.frame_lengths, batch.tokens[:, :-1])
    assert (logits.mean(0) - expected.mean(0)).abs().max() < 0.04
    assert float(logits.var(0).mean() / expected.var(0).mean()) == pytest.approx(1, abs=0.015)


def test_network_calls_forward_hooks_of_all_submodules():
    network, batch = make_networks()[0], Batch.of(*make_examples())
    modules = {module for module in network.modules() if not isinstance(module, nn.ModuleList)}
    called = set()
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.add(module))
    beam_search(network, batch.frames, batch.frame_lengths, [1] * 5, Search(), ())
    assert called == modules - {network}
    called.clear()
    loss_sum(network, batch)
    assert called == modules


def test_standardize_input_inverts_affine_transform():
    network, batch = make_networks()[0], Batch.of(*make_examples())
    expected = loss_sum(network, batch)
    mean, std = torch.randn(INPUT_DIM) * 50, torch.rand(INPUT_DIM) + 5
    assert "input_mean" not in network.state_dict()
    network.standardize_input(mean, std)
    scaled = replace(batch, frames=batch.frames * std + mean)
    torch.testing.assert_close(loss_sum(network, scaled), expected, rtol=1e-4, atol=0)
    network.standardize_input(mean, torch.zeros(INPUT_DIM))
    assert loss_sum(network, scaled).isfinite()


def test_extend_vocabulary_preserves_existing_logits():
    network, batch = make_networks()[0], Batch.of(*make_examples())
    before = network(batch)
    network.extend_vocabulary(VOCABULARY_SIZE + 3, copy_from={VOCABULARY_SIZE + 2: 1})
    batch.tokens[:, 0] = VOCABULARY_SIZE + 2
    after = network(batch)
    torch.testing.assert_close(after[:, :VOCABULARY_SIZE], before)
    torch.testing.assert_close(after[:, VOCABULARY_SIZE], before.mean(1))


def test_loss_sum_under_bfloat16_autocast_is_close_to_float32(each_device):
    network, batch = make_networks()[0], Batch.of(*make_examples())

    def compute_loss():
        torch.manual_seed(1)
        return loss_sum(network, batch, smoothing=0.1, mixup_alpha=0.4, spec_augment=True)

    expected = compute_loss().item()
    network.to(each_device)
    with torch.autocast(each_device.type, torch.bfloat16):
        loss = compute_loss()
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.01)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_loss_sum_does_not_synchronize_with_gpu(cuda_device):
    network = Network(Architecture(32, 4, 2, 48), INPUT_DIM, VOCABULARY_SIZE).cuda()
    batch = Batch.of(*make_examples())
    batch = replace(batch, frames=batch.frames.cuda())
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = loss_sum(network, batch, smoothing=0.2, mixup_alpha=0.4, spec_augment=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


class TransferRecorder(TorchFunctionMode):
    """Records the dtype of each tensor whose `to` is called with a device."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and any(isinstance(arg, torch.device) for arg in args):
            self.dtypes.add(args[0].dtype)
        return function(*args, **(kwargs or {}))


def test_network_moves_no_float64_tensor_to_device():
    """Apple's MPS device has no float64, so such input must be cast before it is moved."""
    network = Network(Architecture(width=8, heads=1, layers=1, feedforward=8), 4, 10)
    frames = torch.arange(12, dtype=torch.float64).view(3, 4)
    with TransferRecorder() as recorder:
        network.standardize_input(frames.mean(0), frames.std(0))
        loss_sum(network, Batch.of([frames], [[1, 5, 2]]))
        beam_search(network, frames, torch.tensor([3]), [1], Search(min_tokens=1), ())
    assert {dtype for dtype in recorder.dtypes if dtype.is_floating_point} == {torch.float32}

import numpy as np
import pytest
import torch

from aac_datasets.encoders import load_encoder
from aac_datasets.encoders.trainable import TrainableEncoder
from aac_datasets.nn.waveform_augmentation import WaveformAugmentation
from aac_datasets.recipes.snapshots import save_tuned_encoder
from aac_datasets.training import RunFolder
from tests.support.golden import generate_waveform
from tests.support.hub_encoders import write_ast, write_clap, write_speech_model

pytest.importorskip("transformers")


def load_family(family, directory, request):
    if family in ("convnext", "cnn14"):
        return request.getfixturevalue(family).pooled(2)
    if family == "ast":
        return load_encoder(f"hf:{write_ast(directory, max_length=46)},pool=3")
    if family == "clap":
        return load_encoder(f"hf:{write_clap(directory)}")
    return load_encoder(f"hf:{write_speech_model(directory, family)}")


@pytest.mark.parametrize("family", ["convnext", "cnn14", "ast", "clap", "Wav2Vec2", "WavLM"])
def test_trainable_encoder_equals_inference_and_reaches_only_its_last_stage(
    family, tmp_path, request
):
    encoder = load_family(family, tmp_path, request)
    rate, trainable = encoder.sample_rate, TrainableEncoder(encoder, 1)
    waveforms = [generate_waveform(count, rate) for count in (rate * 2 // 3, rate * 3 // 5, 100)]
    outputs = trainable.train()(waveforms)
    for actual, waveform in zip(outputs, waveforms, strict=True):
        torch.testing.assert_close(
            actual.cpu(), encoder.embed(waveform, rate), rtol=1e-3, atol=1e-3
        )
    torch.cat(outputs).square().sum().backward()
    reached = {p for p in trainable.parameters() if p.grad is not None}
    assert reached == set(trainable.list_unfrozen_parameters())
    assert 0 < len(reached) < len(list(trainable.network.parameters())) / 2
    if encoder.model_directory:  # a snapshot of the unchanged network has the same identity
        run = RunFolder(tmp_path / "run", "captioner", {}, {})
        stored = save_tuned_encoder(run, trainable, encoder.identity)
        assert stored | {"name": ""} == encoder.identity.to_dict() | {"name": ""}


def test_waveform_augmentation_changes_what_is_enabled():
    samples, random = (
        np.sin(np.arange(8000, dtype=np.float32) * np.pi / 20),
        np.random.default_rng(0),
    )

    def augment(**limits):
        config = WaveformAugmentation(**disabled | limits)
        return np.stack([config.augment(samples, random) for _ in range(20)])

    disabled = {"max_gain_db": 0, "max_shift": 0, "max_speed_change": 0, "min_snr_db": None}
    assert (augment() == samples).all()
    assert 4 < np.abs(20 * np.log10(augment(max_gain_db=6).max(1))).max() <= 6
    assert (
        10 < np.abs(np.abs(np.fft.rfft(augment(max_speed_change=0.1))).argmax(1) - 200).max() <= 20
    )
    assert (
        20 <= -20 * np.log10((augment(min_snr_db=20) - samples).std(1).max() / samples.std()) < 30
    )
    shifted = augment(max_shift=0.1)
    assert (np.sort(shifted) == np.sort(samples)).all()
    assert (shifted != samples).any()

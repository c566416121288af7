"""Existing caches and runs store these identities, so none of them may change."""

import json

import pytest
import torch

from aac_datasets.encoders import EncoderIdentity, load_encoder
from aac_datasets.encoders.audioset import MEL_MATRIX_KEY
from aac_datasets.encoders.whisper import WhisperEncoder
from tests.encoders.custom_encoder import Projection
from tests.support.golden import GOLDEN_DIRECTORY, create_convnext_state

STORED = json.loads((GOLDEN_DIRECTORY / "encoder_identities.json").read_text())


def test_identity_of_local_encoders_is_unchanged(convnext, cnn14):
    state = create_convnext_state()
    state[MEL_MATRIX_KEY] = 4 * state[MEL_MATRIX_KEY]
    encoders = {
        "logmel": load_encoder("logmel"),
        "convnext": convnext,
        "convnext_with_mel_matrix": load_encoder("convnext,pool=2", weights=state),
        "cnn14": cnn14,
        "custom": Projection(),
    }
    for key, encoder in encoders.items():
        assert encoder.identity.to_dict() == STORED[key]


@pytest.mark.parametrize("key", ["whisper", "whisper_all_frames", "wav2vec2"])
def test_identity_of_hub_encoder_is_unchanged(key, hub_model):
    name = STORED[key]["name"]
    hub_model(name.removeprefix("hf:").partition(",")[0])
    assert load_encoder(name).identity.to_dict() == STORED[key]


def test_identity_of_whisper_for_decoder_is_unchanged(hub_model):
    network = load_encoder(f"hf:{hub_model('openai/whisper-tiny')}", device="cpu").network
    encoder = WhisperEncoder.for_decoder(network, torch.device("cpu"))
    assert encoder.identity.to_dict() == STORED["whisper_for_decoder"]
    assert encoder.embed(torch.zeros(480_001), 16_000).shape == (1500, 384)


def test_identity_from_json_defaults_frame_seconds():
    mel = {"sample_rate": 32_000, "n_fft": 1024, "hop_length": 320, "n_mels": 224}
    mel |= {"f_min": 50.0, "f_max": 14_000.0, "resampler": "windowed-sinc"}
    stored = {"architecture": "logmel", "weights_hash": "none", "front_end": mel, "dim": 224}
    stored |= {"precision": "float32", "name": "logmel", "training_data": "none"}
    identity = EncoderIdentity.from_json(json.dumps(stored))
    assert identity == load_encoder("logmel").identity
    assert (identity.directory_name, identity.frame_seconds) == ("logmel", 0.32)

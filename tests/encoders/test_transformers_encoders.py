import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aac_datasets.audio import read_audio
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import embed
from aac_datasets.encoders import load_encoder, reload_encoder
from aac_datasets.encoders.whisper import compute_whisper_features
from aac_datasets.fetch.hub import resolve_model_directory
from tests.cache.clips import (
    compute_embeddings,
    open_embeddings,
    read_all_rows,
    write_audio_directory,
)
from tests.encoders.helpers import assert_close, compute_mean_cosine, generate_clips
from tests.support.golden import generate_waveform
from tests.support.speech_corpus import write_whisper

transformers = pytest.importorskip("transformers")
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


def compute_reference(model_id, clips):
    """Encode each clip separately, with transformers alone."""
    directory = resolve_model_directory(str(model_id))
    model = transformers.AutoModel.from_pretrained(directory)
    network = model.encoder if model.config.model_type == "whisper" else model
    extractor = transformers.AutoFeatureExtractor.from_pretrained(directory)
    inputs = (extractor(x.numpy(), sampling_rate=rate, return_tensors="pt") for x, rate in clips)
    with torch.no_grad():
        return [network(**features).last_hidden_state[0] for features in inputs]


@pytest.fixture(scope="module")
def speech(shared):
    samples = read_audio(min((shared / "data/librispeech").rglob("*.flac"))).samples[0]
    return [(torch.from_numpy(samples[8000 : 8000 + count]), 16_000) for count in (24_001, 21_000)]


@pytest.fixture(scope="module", params=["whisper", "group", "layer"])
def model_directory(request, tmp_path_factory):
    """The directory of a small model with random weights."""
    directory = tmp_path_factory.mktemp("models") / "my model, v=2" / "final"
    torch.manual_seed(0)
    if request.param == "whisper":
        sizes = {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "d_model": 16}
        config = transformers.WhisperConfig(encoder_layers=1, decoder_layers=1, **sizes)
        model, extractor = transformers.WhisperModel(config), transformers.WhisperFeatureExtractor
    else:
        config = transformers.Wav2Vec2Config(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=1,
            intermediate_size=32,
            conv_dim=[8] * 7,
            conv_bias=request.param == "layer",
            feat_extract_norm=request.param,
            do_stable_layer_norm=request.param == "layer",
        )
        model = transformers.Wav2Vec2ForPreTraining(config)
        extractor = transformers.Wav2Vec2FeatureExtractor
    model.save_pretrained(directory)
    extractor().save_pretrained(directory)
    return directory


with_wav2vec2_only = pytest.mark.parametrize("model_directory", ["group"], indirect=True)


@pytest.mark.parametrize(
    ("name", "counts", "trained_on_audiocaps"),
    [(WHISPER, (76, 66), None), (WAV2VEC2, (74, 65), False)],
)
def test_hub_encoder_matches_transformers_on_speech(
    name, counts, trained_on_audiocaps, hub_model, speech
):
    encoder = load_encoder(f"hf:{hub_model(name)}", device="cpu")
    expected = [
        frames[:n] for frames, n in zip(compute_reference(name, speech), counts, strict=True)
    ]
    assert_close(encoder.embed_batch(speech), expected, 1e-3)
    identity = encoder.identity
    assert (identity.name, identity.frame_seconds) == (f"hf:{name}", 0.02)
    assert identity.has_heard_audiocaps is trained_on_audiocaps
    assert identity.training_data != "unknown"
    assert encoder.fast().arithmetic == "float32"


@pytest.mark.parametrize("count", [1, 16_000, 479_700, 480_000])
def test_compute_whisper_features_matches_transformers(count):
    clips = [generate_waveform(count, 16_000), generate_waveform(5000, 16_000) / 1000]
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    expected = extractor(
        [clip.numpy() for clip in clips], sampling_rate=16_000, return_tensors="pt"
    )
    assert_close(compute_whisper_features(clips, 128), expected.input_features, 1e-3)


def test_hub_encoder_batch_matches_transformers_per_clip(model_directory):
    clips = generate_clips(16_000, 400, 15_000, 14_321, 50_000, 719, rate=16_000)
    actual = load_encoder(f"hf:{model_directory}").embed_batch(clips)
    for frames, expected, (samples, _) in zip(
        actual, compute_reference(model_directory, clips), clips, strict=True
    ):
        assert_close(frames, expected[: -(-len(samples) // 320)], 1e-4)


def test_hub_encoder_keeps_frame_rate_on_long_clip(model_directory):
    encoder, samples = (
        load_encoder(f"hf:{model_directory}"),
        generate_waveform(61 * 16_000 + 100, 16_000),
    )
    frames = encoder.embed(samples, 16_000)
    is_whisper = encoder.identity.architecture == "whisper"
    assert len(frames) == 3050 + is_whisper
    first, context = (3000, 0) if is_whisper else (2500, 250)
    last_window = encoder.embed(samples[(first - context) * 320 :], 16_000)
    assert_close(frames[first:], last_window[context:], 1e-4)


@pytest.mark.parametrize("model_directory", ["whisper"], indirect=True)
def test_whisper_frames_all_keeps_padding_frames(model_directory):
    clips, encoder = (
        generate_clips(5000, rate=16_000),
        load_encoder(f"hf:{model_directory},frames=all"),
    )
    assert_close(encoder.embed_batch(clips), compute_reference(model_directory, clips), 1e-4)
    assert (
        reload_encoder(encoder.identity).identity != load_encoder(f"hf:{model_directory}").identity
    )


@with_wav2vec2_only
def test_hub_encoder_identity_is_independent_of_directory(
    model_directory, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(model_directory.parent)
    audio = write_audio_directory(tmp_path / "audio")
    report = embed(audio, root=tmp_path, encoder="hf:final, pool=16")
    assert not capfd.readouterr().err
    assert (report.folder.parent.name, report.encoder.training_data) == ("embeddings", "unknown")
    monkeypatch.chdir(tmp_path)
    encoder = reload_encoder(report.encoder)
    assert_close(
        read_all_rows(open_embeddings(audio, report.folder)),
        compute_embeddings(audio, encoder),
        1e-4,
    )
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    assert load_encoder(f"hf:{copy},pool=16").identity == report.encoder


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def delete_tensor(directory):
    tensors = {k: v.clone() for k, v in load_file(directory / "model.safetensors").items()}
    del tensors["wav2vec2.encoder.layer_norm.bias"]
    save_file(tensors, directory / "model.safetensors")


@with_wav2vec2_only
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (delete_tensor, "lack 'encoder.layer_norm.bias'"),
        (
            lambda directory: (directory / "model.safetensors").write_text("<html>"),
            "cannot be loaded",
        ),
        (lambda directory: (directory / "model.safetensors").unlink(), "cannot be loaded"),
        (lambda directory: (directory / "config.json").unlink(), "its config.json cannot be read"),
        (lambda directory: edit_config(directory, hidden_size=32), "cannot be loaded"),
        (lambda directory: edit_config(directory, model_type="bert"), "of type 'bert'"),
    ],
)
def test_load_encoder_rejects_damaged_hub_model(model_directory, tmp_path, damage, message):
    damage(shutil.copytree(model_directory, tmp_path / "copy"))
    with pytest.raises((DataError, UsageError), match=message):
        load_encoder(f"hf:{tmp_path}/copy")


def test_whisper_uses_shortened_window(tmp_path):
    write_whisper(tmp_path)
    ((samples, rate),) = generate_clips(40_000, rate=16_000)
    expected = torch.cat(
        compute_reference(tmp_path, [(part, rate) for part in samples.split(32_000)])
    )
    assert_close(load_encoder(f"hf:{tmp_path}").embed(samples, rate), expected[:125], 1e-4)


def test_hub_encoder_on_gpu_matches_cpu(model_directory, cuda_device):
    clips = generate_clips(16_000, 1, 15_000, 600_000, rate=16_000)
    on_cpu, on_gpu = (
        load_encoder(f"hf:{model_directory}", device=device) for device in ("cpu", "cuda")
    )
    expected = on_cpu.embed_batch(clips)
    assert_close(on_gpu.embed_batch(clips), expected, 1e-3)
    assert compute_mean_cosine(on_gpu.fast().embed(*clips[0]), expected[0]) > 0.999


def test_hub_encoder_follows_tuned_and_hooked_network(model_directory):
    encoder, (clip,) = load_encoder(f"hf:{model_directory}"), generate_clips(5000, rate=16_000)
    before, identity = encoder.embed(*clip), encoder.identity
    with torch.no_grad():
        for layer in encoder.network.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.mul_(20)
    tuned = encoder.embed(*clip)
    assert (tuned - before).abs().max() > 0.01
    assert encoder.identity != identity
    calls = []
    encoder.network.register_forward_hook(lambda *_: calls.append(None))
    assert_close(encoder.embed(*clip), tuned, 1e-3)
    assert len(calls) == 1

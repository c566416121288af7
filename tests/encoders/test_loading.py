import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from aac_datasets.base.errors import DataError, DownloadError, UsageError
from aac_datasets.base.manifests import load_manifest
from aac_datasets.encoders import ENCODERS, EncoderIdentity, load_encoder, reload_encoder
from aac_datasets.encoders.audioset import MEL_MATRIX_KEY
from aac_datasets.encoders.loading import get_encoder_flags
from tests.encoders.custom_encoder import Projection
from tests.support.golden import (
    create_convnext_state,
    generate_waveform,
    load_golden,
    publish_checkpoint,
)

LABELS = {"convnext": "AS-AC", "convnext-dcase2024": "AS-AC", "convnext-audioset": "AS"}


def test_manifest_lists_every_encoder_with_weights():
    manifest = {name: entry for name, entry in load_manifest("encoders").items() if name != "hub"}
    labels = {name: entry["training_data"] for name, entry in manifest.items()}
    assert labels == LABELS | {"cnn14": "AS"}
    assert set(ENCODERS) == {*labels, "logmel", "precomputed"}


@pytest.mark.parametrize("name", LABELS)
def test_load_encoder_downloads_published_weights_once(
    name, weights, publish, mirror, tmp_path, convnext
):
    publish_checkpoint(publish, name, weights)
    for _ in range(2):
        identity = load_encoder(name, root=tmp_path / "root").identity
    assert (identity.name, identity.training_data) == (name, LABELS[name])
    assert identity == convnext.identity
    assert identity.has_heard_audiocaps is (name == "convnext-audioset")
    (stored,) = (tmp_path / "root/weights").glob("convnext_tiny_*.pth")
    assert [request.path.rpartition("/")[2] for request in mirror.get_requests()] == [stored.name]


@pytest.mark.parametrize("served", [None, b"other bytes"])
def test_load_encoder_fails_without_valid_download(tmp_path, mirror, served):
    if served:
        mirror.add(load_manifest("encoders")["convnext"]["url"], served)
    with pytest.raises(DownloadError, match=r"(?s)weights of 'convnext'.*--weights FILE"):
        load_encoder(root=tmp_path)
    assert not list(tmp_path.rglob("*.pth"))


def test_load_encoder_names_unknown_weights_by_hash(convnext):
    assert re.fullmatch("convnext-[0-9a-f]{12}", convnext.identity.name)
    assert convnext.identity.training_data == "unknown"
    assert convnext.identity.has_heard_audiocaps is None


def test_load_encoder_identifies_published_file_by_checksum(weights, publish, mirror, caplog):
    publish_checkpoint(publish, "convnext-audioset", weights)
    identity = load_encoder("convnext", weights=weights).identity
    assert (identity.name, identity.training_data) == ("convnext-audioset", "AS")
    assert "not of 'convnext'" in caplog.text
    assert not mirror.requests


def write_legacy_format(path):
    content = {"model": create_convnext_state(), "sampler": np.arange(5)}
    torch.save(content, path, _use_new_zipfile_serialization=False)


def write_safetensors_without_constants(path):
    save_file({k: v for k, v in create_convnext_state().items() if "_extractor." not in k}, path)


def write_conette_bundle(path):
    state = create_convnext_state()
    state[MEL_MATRIX_KEY] = state[MEL_MATRIX_KEY] * (1 + 2**-22)  # as another library rounds it
    encoder = {
        f"preprocessor.encoder.{k.replace('gamma', 'scale_layer')}": v for k, v in state.items()
    }
    decoder = {"model.projection.2.bias": torch.ones(256), "_extra_state_": torch.ones(9).byte()}
    torch.save(encoder | decoder, path)


@pytest.mark.parametrize(
    "write", [write_legacy_format, write_safetensors_without_constants, write_conette_bundle]
)
def test_load_encoder_gives_same_identity_for_any_file_format(write, tmp_path, convnext):
    write(tmp_path / "weights")
    encoder = load_encoder(weights=tmp_path / "weights", device="cpu")
    (tmp_path / "weights").write_bytes(b"")  # the encoder no longer depends on the file
    assert encoder.identity == convnext.identity
    expected = load_golden("convnext_tiny_1p3s")["frame_embs"]
    torch.testing.assert_close(
        encoder.embed(generate_waveform(41_600), 32_000), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "cnn15"}, "Unknown encoder 'cnn15'. Choose from: convnext,"),
        ({"name": "logmel", "weights": "a.pth"}, "has no weights"),
        ({"precision": "int4"}, "Choose from: float32"),
        ({"name": "convnext,pool=0"}, "pool=0 is not an option"),
        ({"name": "convnext,frames=all"}, "frames=all is not an option"),
        ({"name": "hf:openai/whisper-tiny", "weights": "a.pth"}, "has no weights"),
        ({"name": "hf:"}, "neither a directory nor a Hugging Face id"),
        ({"name": None}, "a name or an Encoder"),
        ({"device": "gpu"}, "Unknown device"),
        ({"device": "cuda:x"}, "Unknown device"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ],
)
def test_load_encoder_rejects_bad_options_before_download(options, message, mirror, tmp_path):
    with pytest.raises(UsageError, match=message):
        load_encoder(root=tmp_path, **options)
    assert not mirror.requests


def test_load_encoder_accepts_tensors_with_label(convnext):
    bundle = {
        f"preprocessor.encoder.{key}": value for key, value in create_convnext_state().items()
    }
    identity = load_encoder(weights=bundle, training_data="AS-AC").identity
    assert (identity, identity.training_data) == (convnext.identity, "AS-AC")


def test_load_encoder_rejects_checkpoint_of_other_architecture(weights):
    with pytest.raises(DataError, match=r"not a checkpoint of PANNs' CNN14.*name its --encoder"):
        load_encoder("cnn14", weights=weights)


def test_get_encoder_flags_names_same_encoder(cnn14):
    assert " ".join(get_encoder_flags(cnn14.pooled(4).fast().identity)) == (
        "--encoder cnn14,pool=4 --weights <your weights file> --precision fast"
    )
    assert get_encoder_flags(load_encoder("logmel,pool=2").identity) == [
        "--encoder",
        "logmel,pool=2",
    ]
    assert get_encoder_flags(Projection().pooled(2).identity)[1] == "<FILE.py:CLASS>,pool=2"


def test_reload_encoder_verifies_identity(convnext, weights):
    identity = EncoderIdentity.from_json(convnext.pooled(3).fast().identity.to_json())
    reloaded = reload_encoder(identity, weights=weights).identity
    assert (reloaded.precision, reloaded.frame_seconds) == ("float32", pytest.approx(0.96))
    assert reloaded.has_same_features(identity)
    with pytest.raises(UsageError, match=r"not published\. Give --weights"):
        reload_encoder(identity)
    with pytest.raises(DataError, match="it has weights hash"):
        reload_encoder(replace(identity, weights_hash="0" * 64), weights=weights)


def test_reload_encoder_never_imports_stored_name(convnext, tmp_path):
    (tmp_path / "bad.py").write_text("raise SystemExit")
    with pytest.raises(UsageError, match="Give it as --encoder"):
        reload_encoder(replace(convnext.identity, name=f"{tmp_path}/bad.py:Encoder"))

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from aac_datasets import Captioner, train
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import embed, ensure_embedded
from aac_datasets.captioner import export_model
from aac_datasets.encoders import load_encoder
from aac_datasets.encoders.fusion import fuse_frames, split_names
from tests.support.caption_corpus import TINY_SETTINGS, write_feature_clips
from tests.support.hub_encoders import write_speech_model

SETTINGS = TINY_SETTINGS | {"epochs": 20, "learning_rate": 0.02}
ONE_EPOCH = {"epochs": 1}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("logmel+cnn14,pool=2+hf:a/b", ["logmel", "cnn14,pool=2", "hf:a/b"]),
        ("logmel,pool=2+my/own.py:Bands", ["logmel,pool=2", "my/own.py:Bands"]),
        ("hf:/c++/model  +  own:Bands", ["hf:/c++/model", "own:Bands"]),
        ("hf:/data/a+logmels/model", ["hf:/data/a+logmels/model"]),
    ],
)
def test_split_names_separates_encoders_but_not_paths(name, expected):
    assert split_names(name) == expected


def test_plus_sign_in_a_path_fuses_nothing(train_options):
    Path("C + D/model").mkdir(parents=True)
    assert split_names("hf:C + D/model,pool=2") == ["hf:C + D/model,pool=2"]
    for encoder in ("logmel", None):
        (cached,) = ensure_embedded("val.csv", encoder=encoder, out="C + D/cache")
        assert cached.encoder.name == "logmel"


def test_fuse_frames_aligns_faster_and_slower_frames():
    first, faster, slower = (torch.arange(count).float()[:, None] for count in (4, 8, 2))
    expected = [[0, 0.5, 0], [1, 2.5, 0], [2, 4.5, 1], [3, 6.5, 1]]
    assert fuse_frames([first, faster, slower]).tolist() == expected


def test_train_fuses_audio_encoders_from_their_own_caches(train_options, tmp_path):
    pytest.importorskip("transformers")
    hubert = f"hf:{write_speech_model(tmp_path / 'hubert', 'Hubert')}"
    name = f"logmel + {hubert}"
    caches = [embed("test.csv", encoder=part).folder for part in ("logmel", hubert)]
    result = train("run", **train_options | {"encoder": name}, settings=SETTINGS)
    assert sorted(Path("embeddings").iterdir()) == sorted(caches)
    (cached,) = ensure_embedded("test.csv", encoder=None, out=f"{caches[0]} + {caches[1]}")
    expected = cached.read(1)
    assert expected.shape == (len(load_encoder("logmel").embed_file("test-1.wav")), 224 + 16)

    shutil.rmtree("hubert")
    captioner = Captioner.load(export_model("run", "export"))
    samples, rate = soundfile.read("test-1.wav", dtype="float32")
    for actual in (
        captioner.encoder.embed_file("test-1.wav"),
        captioner.encoder.embed(torch.from_numpy(samples), rate),
    ):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert str(tmp_path) not in Path("export/run.json").read_text()
    assert result.parameters.frozen_encoder == captioner.encoder.parameter_count > 0
    assert captioner.caption(["test-0.wav", "test-1.wav"]) == ["a low tone", "a high tone"]
    assert {each.text for each in captioner.caption_windows("test-1.wav", 0.25)} == {"a high tone"}

    sets = {"train": "train.csv", "val": "val.csv"}
    train("child", **sets, init="export", settings=ONE_EPOCH)
    assert Captioner.load("child").encoder.identity == captioner.encoder.identity
    with pytest.raises(DataError, match=r"trained with 2 encoder"):
        train("other", **sets, init="run", encoder="logmel")
    for path in Path().glob("test-*.wav"):  # the caches alone suffice
        path.unlink()
    assert captioner.caption_clips("test.csv")[1].text == "a high tone"


def test_train_fuses_two_sets_of_precomputed_features(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for directory in ("first", "second"):
        Path(directory).mkdir()
    tables = {role: Path(f"first/{role}.csv") for role in ("train", "val")}
    for table in tables.values():
        write_feature_clips(table, 8, dim=3)
    for path in Path("first").glob("*.npy"):  # only the second set tells the clips apart
        np.save(f"second/{path.name}", np.load(path))
        np.save(path, np.random.default_rng(list(path.name.encode())).normal(0, 1e-3, (2, 5)))
    options = tables | {"encoder": "precomputed+precomputed,directory=first:second"}
    options["settings"] = SETTINGS | {"standardize": False}
    train("run", **options)
    captioner = Captioner.load("run")
    assert captioner.caption(["first/val-0.npy", "first/val-1.npy"]) == [
        "a low tone",
        "a high tone",
    ]
    train("child", **tables, init="run", settings=ONE_EPOCH)
    shutil.copy("first/val-0.npy", "elsewhere.npy")
    assert (
        "not under a directory named 'first'"
        in cli("caption", "elsewhere.npy", "--model", "run").stderr
    )
    np.save("second/train-0.npy", np.ones((4, 3)))
    with pytest.raises(UsageError, match="fused_data_hash"):
        train("run", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoder": "logmel+logmel"}, "named twice"),
        ({"encoder": "precomputed,directory=a:b"}, "must follow an encoder"),
        ({"encoder": "logmel + hf:a/b,frames=all"}, "cannot be aligned"),
        ({"encoder": "logmel+cnn14", "out": "one"}, "need as many caches"),
        ({"encoder": "convnext+cnn14", "weights": "one.pth"}, "2 of the encoders take one"),
    ],
)
def test_ensure_embedded_refuses_invalid_fusion(options, message):
    with pytest.raises(UsageError, match=message):
        ensure_embedded("clips.csv", **options)


def test_stored_encoder_name_is_never_imported_as_a_part(train_options):
    train("run", **train_options, settings=TINY_SETTINGS | ONE_EPOCH)
    shutil.rmtree("embeddings")
    Path("own.py").write_text("raise SystemExit('imported')")
    content = json.loads(Path("run/run.json").read_text())
    content["facts"]["encoder"]["name"] = "logmel,pool=1 + own.py:Encoder,pool=1"
    Path("run/run.json").write_text(json.dumps(content))
    with pytest.raises(UsageError):
        Captioner.load("run").caption("test-0.wav")
    with pytest.raises(UsageError):
        train("child", train="train.csv", val="val.csv", init="run")

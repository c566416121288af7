import json
import pickle
import shutil

import numpy as np
import pytest
import torch

from aac_datasets import Captioner, train
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.tables import write_exact_csv
from aac_datasets.cache import embed, ensure_embedded
from aac_datasets.cache.format import hash_array
from aac_datasets.encoders import load_encoder
from tests.support.caption_corpus import TINY_SETTINGS, to_set_arguments, write_feature_clips

FRAMES = np.arange(40).reshape(5, 8) * 6


@pytest.fixture
def directory(tmp_path):
    """Three valid arrays of 8 values per frame."""
    (tmp_path / "features").mkdir()
    for index in range(3):
        np.save(tmp_path / f"features/{index}.npy", FRAMES[index:])
    return tmp_path / "features"


def test_precomputed_reads_every_dtype_order_and_shape(tmp_path):
    arrays = [FRAMES.astype(dtype) for dtype in ("u1", "i2", "f2", "f8", ">f4", ">i8", "g")]
    arrays += [np.asfortranarray(FRAMES), FRAMES[None], np.asfortranarray(FRAMES[None]), FRAMES[1]]
    for index, array in enumerate(arrays):
        np.save(tmp_path / f"{index:02}.npy", array)
    (cached,) = ensure_embedded(tmp_path, encoder="precomputed", root=tmp_path / "root")
    assert cached.folder.endswith("precomputed-8")
    for row, array in enumerate(arrays):
        expected = torch.tensor(FRAMES[1:2] if array.ndim == 1 else FRAMES).float()
        assert torch.equal(cached.read(row), expected)
    pooled = load_encoder("precomputed,pool=5").embed_file(tmp_path / "00.npy")
    assert pooled.tolist() == [FRAMES.mean(0).tolist()]


def test_precomputed_skips_each_invalid_file_with_its_reason(directory, root):
    cases = {
        "pickled Python objects": np.array({"frames": FRAMES}),
        "first in frame 2": np.where(FRAMES == 120, np.nan, FRAMES),
        "of one extractor": FRAMES[:, :7],
        "save its transpose": FRAMES.T,
        "is empty": FRAMES[:0],
        "has the shape (2, 5, 8)": np.stack([FRAMES, FRAMES]),
        "has the shape ()": np.float32(1),
        "not real numbers": FRAMES * 1j,
        "range of float32": FRAMES * 1e-60,
        "is truncated": (directory / "0.npy").read_bytes()[:-1],
        "not a .npy file": pickle.dumps(FRAMES),
        "0 bytes": b"",
    }
    for index, content in enumerate(cases.values()):
        path = directory / f"invalid-{index:02}.npy"
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    report = embed(directory, encoder="precomputed", root=root)
    assert report.embedded == 3
    for expected, clip in zip(cases, report.skipped, strict=True):
        assert expected in clip.message
        assert clip.path in clip.message


def test_precomputed_refuses_a_transposed_directory(directory, root):
    for path in directory.iterdir():
        np.save(path, np.load(path).T)
    with pytest.raises(DataError, match=r"all have 8 rows.*array\.T"):
        embed(directory, encoder="precomputed", root=root)
    report = embed(directory, encoder="precomputed,dim=8", root=root)
    assert [clip.problem for clip in report.skipped] == ["wrong shape"] * 3


def test_precomputed_refuses_column_vectors_unless_dim_is_given(directory, root):
    for path in directory.iterdir():
        np.save(path, np.load(path)[0, :, None])
    with pytest.raises(DataError, match=r"columns of 8 values.*precomputed,dim=1"):
        embed(directory, encoder="precomputed", root=root)
    assert embed(directory, encoder="precomputed,dim=1", root=root).embedded == 3


def test_precomputed_explains_a_table_that_lists_the_audio(directory, root):
    write_exact_csv(directory / "clips.csv", ["file_name"], [["0.wav"]])
    with pytest.raises(DataError, match=r"0\.wav, cannot be opened.*suffix \.npy"):
        embed(directory / "clips.csv", encoder="precomputed", root=root)


@pytest.mark.parametrize("frames", [FRAMES * 1e4, 3000 + FRAMES / 1e4, FRAMES * 1e-12])
def test_hash_array_distinguishes_arrays_that_float16_would_merge(frames):
    assert hash_array(np.float32(frames)) != hash_array(np.float32(frames + np.ptp(frames) / 100))


def test_precomputed_refuses_float16_storage_that_would_lose_values(directory, root):
    cases = {"large": FRAMES * 1e4, "offset": 3000 + FRAMES / 100, "small": FRAMES * 1e-10}
    for name, array in cases.items():
        np.save(directory / f"{name}.npy", array)
    np.save(directory / "constant.npy", np.full((2, 8), 0.1))
    report = embed(directory, encoder="precomputed", storage="float16", out=root / "half")
    assert [clip.problem for clip in report.skipped] == ["overflow", "rounding", "rounding"]
    assert not embed(directory, encoder="precomputed", out=root / "single").skipped


def test_precomputed_refuses_segments(directory, root):
    write_exact_csv(directory / "clips.csv", ["file_name", "start", "end"], [["0.npy", 1, 2]])
    with pytest.raises(DataError, match="cannot cut a segment"):
        ensure_embedded(directory / "clips.csv", encoder="precomputed", root=root)


def test_precomputed_keeps_one_cache_per_dim_and_needs_no_files(directory, root, tmp_path):
    write_exact_csv(tmp_path / "clips.csv", ["file_name"], [["features/1.npy"]])
    options = {"encoder": "precomputed", "root": root}
    for _ in range(2):  # a cached array has no duration either
        report = embed(tmp_path / "clips.csv", min_duration=1, **options)
        assert report.embedded + report.already_cached == 1
    shutil.rmtree(directory)
    assert ensure_embedded(tmp_path / "clips.csv", **options)[0].read(0).shape == (4, 8)
    directory.mkdir()
    np.save(directory / "1.npy", FRAMES[:, :3])
    assert ensure_embedded(tmp_path / "clips.csv", **options)[0].read(0).shape == (5, 3)


def test_audio_encoder_names_the_option_for_arrays(directory, root):
    assert (
        "--encoder precomputed" in embed(directory, encoder="logmel", root=root).skipped[0].message
    )


def test_precomputed_trains_captions_exports_and_reports(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for name, count in {"train": 12, "val": 4, "test": 4}.items():
        write_feature_clips(tmp_path / f"{name}.csv", count)
    # A test clip in another dtype and order, so that its bytes differ.
    np.save("train-0.npy", np.asfortranarray(np.load("test-0.npy"), ">f8"))
    np.save("train-1.npy", np.load("test-1.npy").astype(np.float16))
    sets = ["--train", "train.csv", "--val", "val.csv", "--test", "test.csv"]
    settings = to_set_arguments(TINY_SETTINGS | {"epochs": 30, "learning_rate": 0.02})
    result = cli("train", *sets, "--encoder", "precomputed", "--out", "run", "--json", *settings)
    assert json.loads(result.stdout)["dropped"] == 2, result.stderr
    (caveat,) = json.loads(result.stdout)["scores"]["test.csv"]["caveats"]
    assert caveat.startswith("Arrays are compared")
    assert cli("export", "run", "--out", "export").returncode == 0
    captions = Captioner.load("export").caption(["test-0.npy", "test-1.npy"])
    assert captions == ["a low tone", "a high tone"]
    captioner, frames = Captioner.load("run"), np.load("test-1.npy")
    assert captioner.caption_embeddings([frames.astype(">f8")[::-1]]) == ["a high tone"]
    with pytest.raises(UsageError, match="arrays to caption_embeddings"):
        captioner.caption(frames)
    assert "a high tone" in cli("caption", "test-1.npy", "--model", "run").stdout
    for source in ("run", "test.csv"):
        report = json.loads(cli("report", source, "--out", f"{source}.html", "--json").stdout)
        assert (report["listed"], report["unreadable"]) == (4, 0)
    train("tuned", train="train.csv", val="val.csv", init="export", settings={"epochs": 1})
    np.save("other.npy", np.ones((4, 5)))
    assert "frames of 8 values" in cli("caption", "other.npy", "--model", "tuned").stderr

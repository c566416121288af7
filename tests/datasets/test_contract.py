"""The contract of the Dataset of every corpus."""

import multiprocessing
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import soxr
import torch
from torch.utils.data import DataLoader, Subset

from aac_datasets import MACS, AudioCaps, AudioFolder, Clotho, WavCaps, features
from aac_datasets.base.errors import AudioError, MissingDataError
from aac_datasets.cache import embed
from aac_datasets.selection.spec import format_spec
from aac_datasets.utils import BasicCollate
from tests.support.archives import decode_samples
from tests.support.corpora import snapshot_mtimes

COMMON = {"audio", "captions", "dataset", "subset", "fname", "index", "sr", "duration"}
CORPORA = {
    "audiocaps": (AudioCaps, "val", 32000, "audiocaps_ids youtube_id start_time"),
    "clotho": (
        *(Clotho, "dev", 44100),
        "keywords sound_id sound_link start_end_samples manufacturer license",
    ),
    "macs": (MACS, "full", 48000, "annotators_ids competences tags identifier scene_label"),
    "wavcaps": (
        WavCaps,
        "soundbible",
        32000,
        "id source author description download_link href tags",
    ),
}


class Corpus:
    def __init__(self, name, publish, root):
        self.name, self.root = name, root
        self.dataset_class, self.subset, self.rate, extra_keys = CORPORA[name]
        self.keys = COMMON | set(extra_keys.split())
        self.published = getattr(publish, name)()
        self.open = partial(self.dataset_class, root, self.subset)
        if name == "audiocaps":  # users usually obtain its audio from another source
            self.open(download=True, download_audio=False)
            directory = root / "AUDIOCAPS/audio_32000Hz/val"
            directory.mkdir(parents=True)
            for file_name, clip in self.published.audio.items():
                (directory / file_name).write_bytes(clip)
        self.open(download=True)


@pytest.fixture(params=CORPORA)
def corpus(request, publish, root):
    return Corpus(request.param, publish, root)


def test_dataset_returns_published_data(corpus):
    dataset = corpus.open()
    assert dataset[:, "fname"] == list(corpus.published.audio)
    for index, item in enumerate(dataset):
        samples = decode_samples(corpus.published.audio[item["fname"]])
        assert item.keys() == corpus.keys
        assert item["audio"].dtype == torch.float32
        assert np.array_equal(item["audio"], samples)
        assert item["captions"] == corpus.published.captions[item["fname"]]
        assert (item["dataset"], item["subset"]) == (corpus.name, corpus.subset)
        assert (item["index"], item["sr"], dataset.sr) == (index, corpus.rate, corpus.rate)
        assert item["duration"] == pytest.approx(samples.shape[1] / corpus.rate)
    assert str(dataset.coverage) == f"{len(dataset)} of {len(dataset)}"


def test_complete_dataset_needs_no_network_or_writes(corpus, mirror, cli):
    before = snapshot_mtimes(corpus.root)
    mirror.requests.clear()
    corpus.open(download=True)[0]
    assert cli("check", "--root", corpus.root).returncode == 0
    assert (mirror.requests, snapshot_mtimes(corpus.root)) == ([], before)


def test_empty_root_error_names_download_command(corpus, tmp_path):
    with pytest.raises(RuntimeError, match=f"aac-datasets-download --root .* {corpus.name}"):
        corpus.dataset_class(tmp_path / "nothing", corpus.subset)


def test_dataset_loads_captions_without_audio(corpus, tmp_path, mirror):
    mirror.requests.clear()
    dataset = corpus.dataset_class(
        tmp_path / "new", corpus.subset, download=True, download_audio=False
    )
    assert dataset[:, "captions"] == list(corpus.published.captions.values())
    assert (
        dataset.coverage.present,
        mirror.get_requests("audio."),
        mirror.get_requests("Zip"),
    ) == (0, [], [])
    with pytest.raises(AudioError, match=r"is missing\. Fetch it with: aac-datasets-download"):
        dataset[0]


def test_dataset_reports_missing_clip(corpus, caplog):
    full_dataset = corpus.open()
    shutil.move(full_dataset[1, "fpath"], corpus.root / "elsewhere")
    if corpus.name == "wavcaps":
        with pytest.raises(MissingDataError, match=full_dataset[1, "fname"]):
            corpus.open()
        return
    dataset = corpus.open()
    assert f"{len(full_dataset) - 1} of {len(full_dataset)} clips are here" in caplog.text
    is_removed = corpus.name == "audiocaps"
    assert len(dataset) == len(full_dataset) - is_removed
    assert (dataset.clip_list_hash != full_dataset.clip_list_hash) == is_removed


def test_dataset_rejects_truncated_clip(corpus):
    dataset = corpus.open()
    with open(dataset[0, "fpath"], "r+b") as file:  # noqa: PTH123
        file.truncate(5000)
    with pytest.raises(RuntimeError, match="truncated"):
        dataset[0]


def test_dataset_resamples_downmixes_and_computes_log_mel(corpus):
    dataset = corpus.open(target_sr=16000, mono=True, log_mel="convnext")
    item = dataset[1]
    mono = decode_samples(corpus.published.audio[item["fname"]]).mean(axis=0)
    assert np.allclose(item["audio"], soxr.resample(mono, corpus.rate, 16000)[None], atol=1e-6)
    assert (item["sr"], dataset.sr) == (16000, 16000)
    assert (dataset[1, "num_channels"], dataset[1, "num_frames"]) == item["audio"].shape
    assert dataset[1, "audio_metadata"].sample_rate == corpus.rate
    at_32k = features.resample(torch.from_numpy(mono), corpus.rate, 32000)
    expected = features.log_mel(at_32k, features.mel_config("convnext"))
    assert item["log_mel"].shape == (len(at_32k) // 320 + 1, 224)
    assert torch.allclose(item["log_mel"], expected, atol=1e-3)


def test_dataset_applies_duration_limits(corpus):
    full_dataset = corpus.open()
    durations = full_dataset[:, "duration"]
    limit = sorted(durations)[1]
    assert (
        corpus.open(max_duration=limit)[:, "fname"]
        == full_dataset[[seconds <= limit for seconds in durations], "fname"]
    )
    assert len(corpus.open(min_duration=11)) == 0


def test_dataset_excludes_listed_ids(corpus, tmp_path):
    full_dataset = corpus.open()
    source, source_id = full_dataset.table.value("source", 0), full_dataset[0, "source_id"]
    (tmp_path / "ids.csv").write_text(f"source,source_id\n{source},{source_id}\n")
    dataset = corpus.open(exclude=[tmp_path / "ids.csv"])
    assert dataset[:, "fname"] == full_dataset[1:, "fname"]
    assert dataset[:, "index"] == list(range(len(full_dataset) - 1))
    assert torch.equal(dataset[0, "audio"], full_dataset[1, "audio"])
    assert dataset.removed["fname"].tolist() == [full_dataset[0, "fname"]]


def test_flat_captions_splits_parallel_columns(corpus):
    full_dataset, flat = corpus.open(), corpus.open(flat_captions=True)
    rows = [
        (clip, index)
        for clip, each in enumerate(full_dataset[:, "captions"])
        for index in range(len(each))
    ]
    assert len(flat) == len(rows)
    parallel = {"captions", "audiocaps_ids", "annotators_ids", "competences"}
    parallel |= {"tags"} if corpus.name == "macs" else set()
    for item, (clip, index) in zip(flat, rows, strict=True):
        expected = {
            k: v[index : index + 1] if k in parallel else v for k, v in full_dataset[clip].items()
        }
        assert torch.equal(item.pop("audio"), expected.pop("audio"))
        assert item == expected


def test_dataset_reads_moved_cache_without_audio(corpus, tmp_path):
    report = embed(f"{corpus.name}:{corpus.subset}", root=corpus.root, encoder="logmel")
    before = corpus.open(embeddings=report.folder)
    assert before[0].keys() == corpus.keys - {"audio"} | {"embedding"}
    assert torch.equal(before[0, "audio"], corpus.open()[0, "audio"])
    expected = before[:]
    moved = shutil.move(report.folder, tmp_path / "moved")
    shutil.rmtree(before[0, "fpath"].rpartition("/")[0])

    again = embed(
        f"{corpus.name}:{corpus.subset}", root=corpus.root, out=moved, encoder="logmel", verify=True
    )
    assert (again.already_cached, again.skipped) == (len(before), [])
    after = corpus.open(embeddings=moved, max_duration=5)[:]
    assert torch.equal(torch.cat(after.pop("embedding")), torch.cat(expected.pop("embedding")))
    assert after == expected


def test_dataset_exports_match_items(corpus):
    dataset = corpus.open(flat_captions=True)
    frame = dataset.to_pandas()
    assert frame["captions"].tolist() == dataset[:, "captions"]
    assert ("fpath" in frame, "audio" in frame) == (True, False)
    exported = dataset.to_hf_dataset(load_online_values=True)
    assert (str(exported.split), exported.info.citation) == (corpus.subset, dataset.citation)
    assert np.array_equal(exported[-1]["audio"], dataset[-1, "audio"])
    assert dataset.to_list()[-1]["fname"] == exported[-1]["fname"]


def test_dataset_pickles_inside_subset(corpus):
    dataset = corpus.open()
    copy = pickle.loads(pickle.dumps(Subset(dataset, [2, 0])))
    (batch,) = DataLoader(copy, batch_size=2, collate_fn=BasicCollate())
    assert batch["fname"] == dataset[[2, 0], "fname"]
    assert torch.equal(batch["audio"][0], dataset[2, "audio"])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataset_loads_in_worker_processes(publish, root, method):
    datasets = [Corpus(name, publish, root).open(log_mel="cnn14") for name in CORPORA]
    loader = DataLoader(
        torch.utils.data.ConcatDataset(datasets),
        batch_size=4,
        num_workers=2,
        collate_fn=BasicCollate(),
        multiprocessing_context=multiprocessing.get_context(method),
    )
    loaded = [frames for batch in loader for frames in batch["log_mel"]]
    expected = [frames for dataset in datasets for frames in dataset[:, "log_mel"]]
    assert torch.allclose(torch.cat(loaded), torch.cat(expected), atol=1e-3)


def test_subset_and_its_dataframe_are_the_same_spec(corpus):
    subset = corpus.open().select([2, 0])
    frame = subset.to_pandas()
    assert format_spec(frame) == format_spec(subset)
    assert torch.equal(AudioFolder(frame)[0, "audio"], subset[0, "audio"])

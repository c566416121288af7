"""MusicCaps through every command: its real CSV, and small lists with audio."""

import json
import logging

import pytest

from aac_datasets import Captioner, MusicCaps, compare, train
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.manifests import load_manifest
from aac_datasets.captioner.trainer import load_recipe
from aac_datasets.captioner.trainer.recipe import scale_token_limits
from aac_datasets.captioner.vocabulary import words
from aac_datasets.corpora.registry import is_audioset_subset
from tests.support.archives import make_noise_clip
from tests.support.caption_corpus import TINY_SETTINGS
from tests.support.corpora import csv_bytes
from tests.support.real_data import read_complete_file
from tests.support.videos import VideoSite, locate_samples, write_fake_ytdlp
from tests.youtube.clips import make_video_ids, write_split

CSV_NAME = "musiccaps-public.csv"
HEADER = [
    *("ytid", "start_s", "end_s", "audioset_positive_labels", "aspect_list", "caption"),
    *("author_id", "is_balanced_subset", "is_audioset_eval"),
]
TRAIN_IDS, EVAL_IDS = make_video_ids(4, "-train"), make_video_ids(2, "Yeval")
CAPTION = "A slow song, with " + "piano and " * 25 + "drums."


def build_csv(**first_row):
    rows = [
        [video, 30, 40, "/m/a,/m/b", "['slow', \"rock 'n' roll\"]", CAPTION, 4, False, is_eval]
        for ids, is_eval in ((TRAIN_IDS, False), (EVAL_IDS, True))
        for video in ids
    ]
    rows[0] = [first_row.get(name, value) for name, value in zip(HEADER, rows[0], strict=True)]
    return csv_bytes([HEADER, *rows])


def write_csv(root, content):
    (root / "MUSICCAPS").mkdir(parents=True)
    (root / "MUSICCAPS" / CSV_NAME).write_bytes(content)


def test_musiccaps_reads_real_csv(shared, real_root):
    write_csv(real_root, read_complete_file(shared / "data", CSV_NAME))
    train_set, eval_set = (MusicCaps(real_root, s, download_audio=False) for s in ("train", "eval"))
    assert (len(train_set), len(eval_set)) == (2663, 2858)
    assert eval_set[0, ["fname", "author_id", "audioset_labels"]] == {
        "fname": "-0Gj8-vB1q4_30.flac",
        "author_id": 4,
        "audioset_labels": ["/m/0140xf", "/m/02cjck", "/m/04rlf"],
    }
    captions = train_set[:, "captions"] + eval_set[:, "captions"]
    longest = max(len(words(caption, ())) for (caption,) in captions)
    assert longest == load_manifest("musiccaps")["max_caption_words"]
    for spec, shared_count in (("wavcaps:audioset", 2447), ("audiocaps", 0)):
        assert len(compare("musiccaps", spec, root=real_root).pairs) == shared_count


def test_download_fetches_musiccaps_without_audioset_lists(
    publish, mirror, ffmpeg, root, cli, tmp_path
):
    publish.hub.add(
        CSV_NAME, build_csv(), "google/MusicCaps", load_manifest("musiccaps")["revision"]
    )
    site = VideoSite(mirror)
    site.script(EVAL_IDS[0], True)
    site.script(EVAL_IDS[1], "Video unavailable. This video has been removed by the uploader")
    arguments = ["--root", root, "musiccaps:eval", "--ytdlp-path", write_fake_ytdlp(tmp_path)]
    assert cli("download", *arguments).stdout == "musiccaps:eval: 1 of 2 clips\n"
    assert (root / "MUSICCAPS/ledger.jsonl").is_file()
    assert not (root / "AUDIOCAPS").exists()
    result = cli("check", "--root", root)
    assert (result.returncode, "1 of 2 clips, 1 gone" in result.stdout) == (0, True)

    mirror.requests.clear()
    (item,) = MusicCaps(root, "eval", download=True)
    assert mirror.requests == []
    assert locate_samples(item["audio"].numpy(), item["sr"]) == pytest.approx((30, 40), abs=0.025)
    assert (item["aspects"], item["captions"]) == (["slow", "rock 'n' roll"], [CAPTION])
    assert "--with-tags is for audiocaps" in cli("download", *arguments, "--with-tags").stderr
    with pytest.raises(UsageError, match="audioset_labels"):
        MusicCaps(root, with_tags=True)


def test_imported_musiccaps_trains_with_long_captions(root, cli, tmp_path, caplog):
    write_csv(root, build_csv())
    (source := tmp_path / "music").mkdir()
    for video in (*TRAIN_IDS, *EVAL_IDS):
        (source / f"{video}.wav").write_bytes(make_noise_clip(video, 0.5))
    result = cli("import", "--root", root, "musiccaps", source, "--sr", 16000)
    assert result.stdout.endswith("train: 4 of 4 clips\neval: 2 of 2 clips\n")
    # AudioCaps has the default layout, which must not hide MusicCaps' 16 kHz files.
    other_clip = root / write_split(root, [("audiocaps00", 0)]).value("path", 0)
    other_clip.parent.mkdir(parents=True)
    other_clip.write_bytes(make_noise_clip("other", 0.5, 32000, format="FLAC"))

    assert cli("embed", "--root", root, "musiccaps", "--encoder", "logmel").returncode == 0
    page = tmp_path / "page.html"
    assert cli("report", "--root", root, "musiccaps:eval", "--out", page).returncode == 0
    assert EVAL_IDS[0] in page.read_text()
    caplog.set_level(logging.INFO, "aac_datasets")
    specs = {"train": "musiccaps:train", "val": "musiccaps:eval", "test": "musiccaps:eval"}
    run = tmp_path / "run"
    train(run, **specs, root=root, encoder="logmel", settings=TINY_SETTINGS | {"epochs": 1})
    assert "up to 137 words, so: data.max_words=137." in caplog.text
    assert "drums" in Captioner.load(run).model.vocabulary.tokens
    assert list(json.loads((run / "scores.json").read_text())) == ["musiccaps:eval"]


def test_scale_token_limits_fits_long_captions_unless_overridden():
    recipe = scale_token_limits(load_recipe("conette"), (), {}, 137)
    assert (recipe.data.max_words, recipe.search.max_tokens) == (137, 138)
    settings = {"max_words": 40}
    assert (
        scale_token_limits(load_recipe("conette", settings), (), settings, 137).data.max_words == 40
    )


def test_is_audioset_subset_excludes_musiccaps_eval():
    assert is_audioset_subset("musiccaps", ["train"])
    assert is_audioset_subset("musiccaps")
    assert not is_audioset_subset("musiccaps", ["eval"])


@pytest.mark.parametrize(
    "cell",
    [
        {"ytid": "../../x"},
        {"ytid": TRAIN_IDS[1]},
        {"start_s": "x"},
        {"aspect_list": "[1"},
        {"aspect_list": "'text'"},
        {"is_audioset_eval": ""},
    ],
)
def test_musiccaps_rejects_invalid_row(root, cell):
    write_csv(root, build_csv(**cell))
    with pytest.raises(DataError, match=f"{CSV_NAME} cannot be used.*aac-datasets-download"):
        MusicCaps(root, download_audio=False)

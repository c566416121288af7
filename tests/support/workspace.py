"""The working directory and the mirror that the manual's examples run against."""

import io
import os
import shutil
import zlib
from functools import cache
from pathlib import Path

import pytest
import soundfile

from aac_datasets.acquire.importing import import_audiocaps
from aac_datasets.cli.main import main
from tests.support.archives import make_7z, make_zip
from tests.support.corpora import CLOTHO_DIRECTORIES, Publisher, build_segment_list, csv_bytes
from tests.support.golden import publish_checkpoint, write_convnext_checkpoint
from tests.support.mirror import Mirror
from tests.support.sounds import make_rain

VIDEOS = {
    subset: tuple(f"{subset}{number}".ljust(11, "_") for number in range(3))
    for subset in ("train", "val", "test")
}
_IN_AUDIOSET = [video for videos in VIDEOS.values() for video in videos]


def make_audio_file(name, rate=44100, seconds=0.7):
    file = io.BytesIO()
    samples = make_rain(zlib.crc32(name.encode()), seconds, rate)
    soundfile.write(file, samples, rate, "PCM_16", format=name.rpartition(".")[2])
    return file.getvalue()


def publish_all(publish, checkpoint):
    """Returns AudioCaps' audio, which no host serves."""
    for subset in CLOTHO_DIRECTORIES:
        names = [f"{subset} {word}.wav" for word in ("rain", "wind", "birds", "bells")]
        publish.clotho(subset, {name: make_audio_file(name) for name in names})
    listing = csv_bytes([["file_name", "manufacturer"], ["test_0001.wav", "someone"]], ";")
    publish.file("clotho", "metadata_test.csv", listing)
    publish.file(
        "clotho", "audio_test.7z", make_7z({"test/test_0001.wav": make_audio_file("test.wav")})
    )
    publish.macs(8)
    publish.wavcaps("soundbible")
    publish.wavcaps("bbc", {"07000001": 0.5, "07000002": 0.6, "07000003": 90})
    publish.wavcaps("freesound", {"100": 0.5, "300": 0.5, "900": 0.5, "901": 0.6})
    publish.wavcaps("audioset", {f"Y{v}.wav": 0.5 for v in (*VIDEOS["test"], "other000001")})
    publish.blacklist("audiocaps", [f"Y{video}.wav" for video in _IN_AUDIOSET])
    publish.blacklist("clotho", [100, 200, 300])
    _publish_lists(publish)
    publish_checkpoint(publish, "convnext", checkpoint)
    audio = {}
    for subset, videos in VIDEOS.items():
        audio |= publish.audiocaps(subset, videos).audio
        captions = [[at, video, 30, f"a sound of {subset}"] for at, video in enumerate(videos)]
        rows = csv_bytes([["audiocap_id", "youtube_id", "start_time", "caption"], *captions])
        publish.file("audiocaps", f"v2/{subset}.csv", rows)
    publish.audiocaps("train_fixed", VIDEOS["train"][:2])
    return audio


def _publish_lists(publish):
    publish.audioset_tags([*_IN_AUDIOSET, "other000001"])
    publish.file("audioset", "/balanced_train_segments.csv", build_segment_list(["other000002"]))
    publish.file("audioset", "eval_segments.csv", build_segment_list(["other000003"]))
    header = ["fname", "labels", "mids", "split"]
    dev = csv_bytes([header, [100, "Rain", "/m/a", "train"], [901, "Dog", "/m/b", "val"]])
    lists = make_zip({"dev.csv": dev, "eval.csv": csv_bytes([header[:3], [7, "Dog", "/m/b"]])})
    publish.file("fsd50k", r"\.csv", lists)


def fill_workspace(directory, publish):
    """Run in `directory`, with the publisher's mirror and manifests in the environment."""
    checkpoint = write_convnext_checkpoint(directory).rename(directory / "convnext.pth")
    raw = publish_all(publish, checkpoint)
    files = {f"home/audiocaps_raw/{name}": content for name, content in raw.items()}
    own = {"rain.wav": "Rain falls", "dog.flac": "A dog barks", "birds.wav": "Birds sing"}
    files |= {f"my_audio/{name}": make_audio_file(name) for name in own} | {
        "clip.wav": make_audio_file("clip.wav")
    }
    captions = [[name, f"{text}.", f"{text} far away."] for name, text in own.items()]
    files["my_audio/captions.csv"] = csv_bytes([["file_name", "caption_1", "caption_2"], *captions])
    predictions = [
        [f"eval {word}.wav", f"{word} says"] for word in ("rain", "wind", "birds", "bells")
    ]
    files["captions.csv"] = csv_bytes([["file_name", "caption_predicted"], *predictions])
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)

    import_audiocaps("home/audiocaps_raw", "data")
    for command in (
        "download clotho --subsets dev val eval dcase_aac_test",
        "download audiocaps --subsets train train_fixed val test",
        "download macs",
        "download wavcaps",
        "download wavcaps --subsets audioset bbc freesound soundbible",
        "embed clotho",
    ):
        assert main([*command.split(), "--root", "data", "--verbose", "0"]) == 0


@cache
def _build_template(base_directory):
    directory = base_directory / "workspace-template"
    directory.mkdir()
    with Mirror() as mirror, pytest.MonkeyPatch.context() as patch:
        publisher = Publisher(mirror, base_directory / "workspace-manifests")
        patch.chdir(directory)
        patch.setenv("AAC_DATASETS_MIRROR", mirror.url)
        patch.setenv("AAC_DATASETS_MANIFESTS", str(publisher.manifests))
        patch.setenv("AAC_DATASETS_CACHE_DIR", str(base_directory / "workspace-cache"))
        fill_workspace(directory, publisher)
    return directory, publisher


def enter_workspace(request):
    """Make a copy of the template the test's working directory, with a separate mirror."""
    names = "publish", "tmp_path", "tmp_path_factory", "monkeypatch"
    publish, tmp_path, tmp_path_factory, monkeypatch = map(request.getfixturevalue, names)
    directory, publisher = _build_template(tmp_path_factory.getbasetemp())

    def copy_file(source, target):
        (os.link if source.endswith(".pth") else shutil.copy2)(source, target)

    shutil.copytree(directory, tmp_path, copy_function=copy_file, dirs_exist_ok=True)
    shutil.copytree(publisher.manifests, publish.manifests, dirs_exist_ok=True)
    publish.mirror.files |= publisher.mirror.files
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", f"{Path.home()}/.cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

"""Write `stored/` and the JSON files. It runs against commit afe6d4c only: see README.md."""

import itertools
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest import mock

import soundfile
import torch

from tests.released.commands import TRAIN_COMMANDS, run_command
from tests.released.observations import OBSERVATIONS
from tests.released.reference import ENTRIES, get_positions, import_name
from tests.support.corpora import Publisher, csv_bytes
from tests.support.feelings import write_feelings
from tests.support.mirror import Mirror
from tests.support.pitches import write_clips
from tests.support.sounds import rain
from tests.support.tones import write_corpus, write_whisper
from tests.support.videos import VideoSite, stand_in

RELEASED = Path(__file__).parent
# Stored files record absolute paths, so the build directory has a fixed, neutral name.
BUILD_DIRECTORY = Path(tempfile.gettempdir(), "aac-datasets-afe6d4c")
INTERRUPTED_UPDATE = {"captioner": 14, "emotion": 6, "transcription": 52}


def download_corpora(mirror, program_directory):
    publisher = Publisher(mirror, Path("manifests"))
    publisher.clotho("dev")
    publisher.clotho("eval", ids=[100, 301, 302, "Not found"])
    publisher.macs(8)
    publisher.wavcaps("soundbible", {"2000": 0.4, "2001": 0.5, "2002": 0.3}, lacking=["2002"])
    videos = ("-dash_00001", "removed0002", "plain000003")
    publisher.audiocaps("val", videos)
    publisher.audioset_tags(videos)
    site = VideoSite(mirror)
    for video in videos[::2]:  # The video ends 1 s after the clip starts.
        site.script(video, {"duration": 31, "url": site.stream(video, seconds=31)})
    site.script(videos[1], "Video unavailable. This video has been removed by the uploader")
    for arguments in (
        "clotho --subsets dev eval --clean-archives",
        "macs",
        "wavcaps --subsets soundbible",
        f"audiocaps --subsets val --ytdlp-path {stand_in(program_directory)}",
    ):
        run_command(f"download {arguments} --root root")


def write_user_audio():
    for name in ("recordings", "excerpts", "tones"):
        Path(name).mkdir()
    names = ["mono.wav", "stereo.flac", "mono.mp3", "mono.ogg", "removed.wav"]
    for seed, name in enumerate(names):
        samples = rain(seed, 3, 16_000)
        channels = samples[:, None] * [1, 0.5] if name.startswith("stereo") else samples
        soundfile.write(f"recordings/{name}", channels, 16_000)
        if name != "removed.wav":
            excerpt_path = f"excerpts/{name.replace('.', '_')}.flac"
            soundfile.write(excerpt_path, samples[8000:], 16_000)
    shutil.copytree(RELEASED / "stored/misdecoded", "misdecoded")
    for name, clip_count in (("train", 8), ("val", 2), ("test", 4)):
        write_clips(Path(f"tones/{name}.csv"), clip_count)
    write_feelings(Path("ratings"), (2, 1, 1), stretches=4)
    write_corpus(Path("words"), (("train", 6), ("val", 3), ("test", 3)))
    write_whisper(Path("whisper"))


def write_caches():
    embed = "embed --root root --encoder logmel"
    run_command(f"{embed} clotho:dev audiocaps:val macs wavcaps:soundbible recordings")
    # A removed file writes a listing; a new CSV and a new mtime write sightings.
    Path("recordings/removed.wav").unlink()
    run_command(f"{embed} recordings")
    rows = [[path.name, f"Rain in {path.name}."] for path in sorted(Path("recordings").iterdir())]
    Path("recordings/captions.csv").write_bytes(csv_bytes([["file_name", "caption"], *rows]))
    Path("recordings/mono.wav").touch()
    run_command(f"{embed} recordings")
    run_command(f"{embed} misdecoded")
    run_command(f"{embed} recordings --storage float16 --out float16_cache")
    run_command("overlap --root root --by audio recordings excerpts misdecoded")


def interrupt_update(update_index):
    """Return a patch that raises KeyboardInterrupt, as Ctrl-C does, before that update."""
    counter, zero_grad = itertools.count(1), torch.optim.Optimizer.zero_grad

    def zero_grad_or_interrupt(*args, **kwargs):
        if next(counter) == update_index:
            raise KeyboardInterrupt
        return zero_grad(*args, **kwargs)

    return mock.patch.object(torch.optim.Optimizer, "zero_grad", zero_grad_or_interrupt)


def write_runs():
    for trainer, command in TRAIN_COMMANDS.items():
        run_command(f"{command} --out finished/{trainer}")
        with interrupt_update(INTERRUPTED_UPDATE[trainer]):
            run_command(f"{command} --out interrupted/{trainer}", expected_status=130)


def write_stored_data(temporary_directory):
    shutil.rmtree(BUILD_DIRECTORY, ignore_errors=True)
    BUILD_DIRECTORY.mkdir()
    with Mirror() as mirror, chdir(BUILD_DIRECTORY):
        os.environ["AAC_DATASETS_MIRROR"] = mirror.url
        download_corpora(mirror, temporary_directory)
        write_user_audio()
        write_caches()
        write_runs()
    shutil.rmtree(RELEASED / "stored", ignore_errors=True)
    shutil.move(BUILD_DIRECTORY, RELEASED / "stored")


def write_expected_values(temporary_directory):
    expected = {}
    with Mirror() as mirror:
        os.environ["AAC_DATASETS_MIRROR"] = mirror.url
        for index, (name, observe) in enumerate(OBSERVATIONS.items()):
            with chdir(shutil.copytree(RELEASED / "stored", temporary_directory / str(index))):
                expected[name] = observe()
    write_json(RELEASED / "expected.json", expected)


def write_positions():
    positions = {
        name: get_positions(import_name(name), shown) for name, shown in ENTRIES.items() if shown
    }
    write_json(RELEASED / "positions.json", positions)


def write_json(path, values):
    """Write a dictionary with one line for each key."""
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    with tempfile.TemporaryDirectory() as name:
        os.environ["AAC_DATASETS_CACHE_DIR"] = f"{name}/user_cache"
        os.environ["AAC_DATASETS_MANIFESTS"] = "manifests"
        if "--keep-stored" not in sys.argv:
            write_stored_data(Path(name))
        write_expected_values(Path(name))
    write_positions()


if __name__ == "__main__":
    main()

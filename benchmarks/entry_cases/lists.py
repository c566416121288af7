"""Work on metadata alone."""

import os
from pathlib import Path

from aac_datasets import AudioCaps, AudioFolder
from benchmarks.entry_cases.inputs import (
    Workload,
    get_caption,
    make_command,
    publish_audiocaps,
    register_case,
    write_caption_table,
    write_files,
    write_table,
)
from tests.support.corpora import Publisher


def _download_audiocaps_metadata(count: int, publisher: Publisher) -> None:
    publish_audiocaps(count, publisher)
    make_command("download audiocaps:train --download-audio false")()


def _write_two_tables(count: int) -> None:
    write_caption_table("a.csv", count)
    write_caption_table("b.csv", count // 10 + 2, first=count - count // 20 - 1)


@register_case("info", 1, "calls", warm_up=1)
def prepare_info(count: int, _: Publisher) -> Workload:
    return lambda: [make_command("info")() for _ in range(count)]


@register_case("AudioCaps(), first time", 50_000, "clips")
def prepare_open_corpus(count: int, publisher: Publisher) -> Workload:
    _download_audiocaps_metadata(count, publisher)
    for index in Path("user-cache").rglob("*.arrow"):
        index.unlink()
    return lambda: AudioCaps(download_audio=False)


@register_case("to_pandas()", 50_000, "clips")
def prepare_export(count: int, publisher: Publisher) -> Workload:
    _download_audiocaps_metadata(count, publisher)
    return AudioCaps(download_audio=False).to_pandas


@register_case("AudioFolder(folder)", 5_000, "files")
def prepare_open_directory(count: int, _: Publisher) -> Workload:
    for number in range(count):
        if number < 50:
            Path(f"clips/{number}").mkdir(parents=True)
        os.close(os.open(f"clips/{number % 50}/{number}.wav", os.O_CREAT))
    return lambda: AudioFolder("clips")


@register_case("AudioFolder(CSV)", 40_000, "rows")
def prepare_open_table(count: int, _: Publisher) -> Workload:
    write_caption_table("a.csv", count)
    return lambda: AudioFolder("a.csv")


@register_case("overlap by id, with --out and --kept", 40_000, "rows")
def prepare_overlap_by_id(count: int, _: Publisher) -> Workload:
    _write_two_tables(count)
    return make_command("overlap a.csv b.csv --out pairs.csv --kept kept.csv")


@register_case("exclude= a list and a pairs file", 40_000, "rows")
def prepare_exclude(count: int, _: Publisher) -> Workload:
    _write_two_tables(count)
    make_command("overlap a.csv b.csv --out pairs.csv")()
    return lambda: AudioFolder("a.csv", exclude=["pairs.csv", "b.csv"])


@register_case("exclude=, with every file of one name", 1_000, "files")
def prepare_exclude_equal_names(count: int, _: Publisher) -> Workload:
    for number in range(count):
        write_files(f"clips/{number}", [("audio.wav", b"%d" % number)])
    header = "file_name_a file_name_b corpus_a subset_a corpus_b subset_b"
    sides = ["folder", Path("clips").resolve()] * 2
    pairs = ([f"{n}/audio.wav", f"{n + 1}/audio.wav", *sides] for n in range(0, count, 4))
    write_table("pairs.csv", header, pairs)
    return lambda: AudioFolder("clips", exclude="pairs.csv")


@register_case("evaluate", 1_045, "clips")
def prepare_evaluate(count: int, _: Publisher) -> Workload:
    write_caption_table("references.csv", count, 5)
    predictions = ([f"{n}.wav", get_caption(5 * n + n % 9)] for n in range(1, count + 1))
    write_table("guesses.csv", "file_name caption_predicted", predictions)
    return make_command("evaluate guesses.csv --references references.csv")

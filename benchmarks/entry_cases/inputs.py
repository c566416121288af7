"""How a case is declared, and the generated inputs that cases share."""

import io
import random
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import soundfile

from aac_datasets.base.tables import write_exact_csv
from aac_datasets.cli.main import main
from tests.support.corpora import Publisher, csv_bytes
from tests.support.sounds import make_rain

Workload = Callable[[], object]
Prepare = Callable[[int, Publisher], Workload]
_WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in ("n", "ck", "rs", "ing", "t")]


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    unit: str
    warm_up: int  # a size that only serves to load the code
    prepare: Prepare


CASES: list[Case] = []


def register_case(
    name: str, size: int, unit: str, warm_up: int = 4
) -> Callable[[Prepare], Prepare]:
    def register(prepare: Prepare) -> Prepare:
        CASES.append(Case(name, size, unit, warm_up, prepare))
        return prepare

    return register


def make_command(line: str) -> Workload:
    def run_command() -> None:
        if main([*shlex.split(line), "--verbose", "0"]):
            raise RuntimeError(f"aac-datasets {line} failed")

    return run_command


@lru_cache(maxsize=1)
def _make_caption_pool() -> list[str]:
    generator = random.Random(0)
    return [
        f"A {' '.join(generator.choices(_WORDS, k=generator.randint(6, 14)))}."
        for _ in range(60_001)
    ]


def get_caption(number: int) -> str:
    return _make_caption_pool()[number % len(_make_caption_pool())]


@lru_cache(maxsize=4)
def _make_rain(seconds: float, rate: int) -> np.ndarray:
    return make_rain(0, 3 * seconds, rate).astype(np.float32)


def make_audio_file(
    seed: int, seconds: float = 10, rate: int = 32000, format: str = "WAV"
) -> bytes:
    """Return an audio file that differs for each seed: an excerpt of rain with random signs."""
    generator, count = np.random.default_rng(seed), round(seconds * rate)
    signs = generator.integers(0, 2, count // 8 + 1, dtype=np.int8).repeat(8)[:count] * 2 - 1
    samples = _make_rain(seconds, rate)[generator.integers(2 * count) :][:count] * signs
    file = io.BytesIO()
    soundfile.write(file, (samples.clip(-1, 1) * 32767).astype(np.int16), rate, format=format)
    return file.getvalue()


def write_files(directory: str, files: Iterable[tuple[str, bytes]]) -> None:
    Path(directory).mkdir(parents=True, exist_ok=True)
    for name, content in files:
        Path(directory, name).write_bytes(content)


def write_table(path: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    write_exact_csv(Path(path), header.split(), rows)


def write_caption_table(path: str, count: int, captions: int = 1, first: int = 0) -> None:
    """Write a table for the files `<number>.wav`, with Freesound source ids."""
    header = " ".join(f"caption_{column + 1}" for column in range(captions))
    write_table(
        path,
        f"file_name {header} source source_id",
        (
            [
                f"{n}.wav",
                *(get_caption(captions * n + column) for column in range(captions)),
                "freesound",
                n,
            ]
            for n in range(first + 1, first + count + 1)
        ),
    )


def publish_audiocaps(count: int, publisher: Publisher) -> None:
    """The captions of `train`, whose videos are `00000000000` and so on."""
    rows = ([number, f"{number:011}", 30, get_caption(number)] for number in range(count))
    header = ["audiocap_id", "youtube_id", "start_time", "caption"]
    publisher.file("audiocaps", "v1/train.csv", csv_bytes([header, *rows]))


def write_captioned_clips(directory: str, count: int, seconds: float = 10, first: int = 0) -> None:
    """Write `count` clips, and their captions in `<directory>/list.csv`."""
    numbers = range(first + 1, first + count + 1)
    write_files(directory, ((f"{n}.wav", make_audio_file(n, seconds)) for n in numbers))
    write_caption_table(f"{directory}/list.csv", count, 5, first)

"""GRID: videos of six-word sentences, in `<root>/GRID/<speaker>/`. A file's name is its text."""

import hashlib
from pathlib import PurePosixPath
from string import ascii_lowercase

import pyarrow as pa

from aac_datasets.base.errors import MissingDataError
from aac_datasets.corpora.download_state import list_archive_clips
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import build_clip_columns

_DIGITS = "zero one two three four five six seven eight nine".split()
# For each position of a sentence, its words by the character that stands for them in a file name.
GRAMMAR = (
    {word[0]: word for word in ("bin", "lay", "place", "set")},
    {word[0]: word for word in ("blue", "green", "red", "white")},
    {word[0]: word for word in ("at", "by", "in", "with")},
    {letter: letter for letter in ascii_lowercase if letter != "w"},
    dict(zip("z123456789", _DIGITS, strict=True)),
    {word[0]: word for word in ("again", "now", "please", "soon")},
)
_HELD_OUT_PARTS = {0: "test", 1: "val"}  # by the remainder of a sentence's hash
_HASH_MODULUS = 20


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`, such as `s1-train`."""
    speaker, _, part = split.subset.partition("-")
    texts = {name: parse_sentence(name) for name in list_archive_clips(split.audio_path, ".mpg")}
    if not any(texts.values()):
        raise MissingDataError(
            f"{split.audio_path} holds no GRID videos. "
            f"Fetch them with: {split.format_download_command()}"
        )
    selected = {name: text for name, text in texts.items() if text and _get_part(text) == part}
    return build_clip_columns(
        "grid",
        split.subset,
        split.audio_directory,
        list(selected),
        captions=[[text] for text in selected.values()],
        extra_columns={"speaker": pa.array([speaker] * len(selected), pa.string())},
    )


def parse_sentence(file_name: str) -> str | None:
    """Return the text of a GRID name: `bbaf2n.mpg` is "bin blue at f two now". Else None."""
    stem = PurePosixPath(file_name).stem
    words = [choices.get(code, "") for code, choices in zip(stem, GRAMMAR, strict=False)]
    return " ".join(words) if len(stem) == len(GRAMMAR) and all(words) else None


def is_sentence(text: str) -> bool:
    """Return whether the normalized `text` fits `GRAMMAR`."""
    words = text.split()
    return len(words) == len(GRAMMAR) and all(
        word in choices.values() for word, choices in zip(words, GRAMMAR, strict=True)
    )


def _get_part(text: str) -> str:
    """Split 90/5/5 by the text alone, so that no other file changes the part of a clip."""
    remainder = int.from_bytes(hashlib.sha256(text.encode()).digest()) % _HASH_MODULUS
    return _HELD_OUT_PARTS.get(remainder, "train")

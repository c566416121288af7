"""LibriSpeech, in its published layout: `<root>/LibriSpeech/<subset>/<speaker>/<chapter>/`."""

import logging
import os
from pathlib import Path

import pyarrow as pa

from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.base.tables import read_text
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import build_clip_columns

log = logging.getLogger(__name__)

_CHAPTER_TABLE = "CHAPTERS.TXT"


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`, in lower case: Whisper tokenizes capitals poorly."""
    directory, subset, repair_command = (
        split.audio_path,
        split.subset,
        split.format_download_command(),
    )
    try:
        texts = read_transcripts(directory)
    except DataError as error:
        raise type(error)(f"{error} Fetch it with: {repair_command}") from None
    if absent := list_absent_chapters(split):
        log.warning(
            "%s lacks %d chapters, so a score on it is not a score on %s. Fetch them with: %s",
            *(directory, len(absent), subset, repair_command),
        )
    utterances = [Path(path).stem for path in texts]
    return build_clip_columns(
        "librispeech",
        subset,
        split.audio_directory,
        list(texts),
        captions=[[text.lower()] for text in texts.values()],
        extra_columns={"speaker": [utterance.partition("-")[0] for utterance in utterances]},
    )


def read_transcripts(directory: Path) -> dict[str, str]:
    """Return the transcripts by path relative to `directory`. Raise if a file has none."""
    texts: dict[str, str] = {}
    for chapter in sorted(filter(Path.is_dir, directory.glob("[0-9]*/[0-9]*"))):
        speaker = chapter.parent.name
        transcript_path = chapter / f"{speaker}-{chapter.name}.trans.txt"
        if not transcript_path.is_file():
            raise MissingDataError(f"{transcript_path} is missing.")
        lines = (line.split() for line in read_text(transcript_path).splitlines())
        chapter_texts = {f"{line[0]}.flac": " ".join(line[1:]) for line in lines if line}
        names = os.listdir(chapter)  # noqa: PTH208
        present = {name for name in names if name.endswith(".flac") and name[0] != "."}
        if untranscribed := sorted(name for name in present if not chapter_texts.get(name)):
            raise DataError(f"{transcript_path} has no text for {untranscribed[0]}.")
        texts |= {f"{speaker}/{chapter.name}/{name}": text for name, text in chapter_texts.items()}
    if not texts:
        raise MissingDataError(f"{directory} holds no utterances.")
    return texts


def list_absent_chapters(split: Split) -> list[Path] | None:
    """Return the chapter directories that are absent; None if no chapter table covers `split`."""
    directory = split.audio_path
    for table_path in filter(
        Path.is_file, (directory / _CHAPTER_TABLE, directory.parent / _CHAPTER_TABLE)
    ):
        lines = table_path.read_bytes().decode("latin-1").splitlines()
        rows = ([cell.strip() for cell in line.split("|")] for line in lines if line[:1] != ";")
        if chapters := [f"{row[1]}/{row[0]}" for row in rows if row[3:4] == [directory.name]]:
            return [
                directory / chapter for chapter in chapters if not (directory / chapter).is_dir()
            ]
    return None

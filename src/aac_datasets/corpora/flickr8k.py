"""Flickr8k: its images, and its spoken captions. Both share one download of text and splits."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa

from aac_datasets.base.errors import DataError, MissingDataError, format_names
from aac_datasets.base.tables import read_text
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import build_clip_columns, set_column


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of the spoken captions of `split`."""
    caption_id_path, speaker_path = (
        split.audio_path.with_name(n) for n in ("wav2capt.txt", "wav2spk.txt")
    )
    for path in (caption_id_path, speaker_path):
        if not path.is_file():
            raise MissingDataError(
                f"{path} is missing. Fetch it with: {split.format_download_command()}"
            )
    text_path = split.get_file("captions").path
    images = set(read_text(split.get_file("images").path).split())
    texts, speakers = _read_mapping(text_path), _read_mapping(speaker_path)
    all_caption_ids = {
        file_name: "".join(caption.split())
        for file_name, caption in sorted(_read_mapping(caption_id_path).items())
    }
    captions = {
        file_name: name
        for file_name, name in all_caption_ids.items()
        if name.partition("#")[0] in images
    }
    if missing_images := images - {name.partition("#")[0] for name in captions.values()}:
        raise DataError(
            f"{caption_id_path} lacks {format_names(sorted(missing_images))}. Unpack it again."
        )
    if missing_texts := [name for name in captions.values() if name not in texts]:
        raise DataError(
            f"{text_path} lacks {format_names(missing_texts)}. Unpack it again.", path=text_path
        )
    columns = build_clip_columns(
        "flickr8k",
        split.subset,
        split.audio_directory,
        list(captions),
        captions=[[texts[name]] for name in captions.values()],
        extra_columns={"speaker": [speakers.get(file_name, "") for file_name in captions]},
    )
    # Keys must not depend on whether the root is the corpus directory or its parent.
    keys = pa.array(
        [f"flickr8k/flickr_audio/wavs/{file_name}" for file_name in captions], pa.string()
    )
    return set_column(columns, "key", keys)


def read_images(split: Split) -> pa.Table:
    """Read the clip columns of the images of `split`, each with its five captions."""
    text_file, list_file = split.get_file("captions"), split.get_file("images")
    names = read_text(list_file.path).split()
    list_file.validate_file_names(names)
    captions = defaultdict(list)
    for caption_id, text in _read_mapping(text_file.path).items():
        captions[caption_id.partition("#")[0]].append(text)
    if missing_names := [name for name in names if name not in captions]:
        raise text_file.make_error(f"it lacks {format_names(missing_names)}")
    columns = build_clip_columns(
        split.corpus,
        split.subset,
        split.audio_directory,
        names,
        captions=[captions[name] for name in names],
    )
    # Keys must not depend on which of its accepted paths the directory has.
    return set_column(columns, "key", pa.array([f"{split.corpus}/{name}" for name in names]))


def _read_mapping(path: Path) -> dict[str, str]:
    """Map the first word of each line of `path` to the remainder of the line."""
    mapping = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        match line.split():
            case [name]:
                raise DataError(
                    f"{path}, line {line_number}, ends after {name!r}. Unpack it again."
                )
            case [name, *words]:
                mapping[name] = " ".join(words)
    return mapping

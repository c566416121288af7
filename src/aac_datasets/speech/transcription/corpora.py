"""Resolve a transcription SPEC to a clip table, whose captions are transcripts. Needs no torch."""

import os
from dataclasses import replace

import pyarrow as pa

from aac_datasets.acquire.download import download_selections
from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.base.tables import Table
from aac_datasets.corpora import CORPORA
from aac_datasets.corpora.table import STRING_LIST, ClipTable, set_column
from aac_datasets.corpora.user_data import build_file_table, read_path
from aac_datasets.selection import build_corpus_selection, read_selection
from aac_datasets.selection.availability import get_on_disk_mask
from aac_datasets.selection.in_memory import ClipSpec
from aac_datasets.selection.spec import Selection, Spec, format_spec, split_spec

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")


def read_speech(spec: Spec, *, root: PathLike | None = None) -> ClipTable:
    """Return the clip table of a SPEC, without reading audio.

    Args:
        spec: `librispeech:SUBSET`, `flickr8k:SUBSET`, a table, an audio file, a directory, a
            Dataset or a DataFrame.
        root: The data root, which holds the two corpora.
    """
    spec = spec if isinstance(spec, os.PathLike) else format_spec(spec)
    if isinstance(spec, ClipSpec):
        return _validate_utterances(spec.clips.table)
    if parts := split_spec(os.fspath(spec)):
        corpus, version, subset = parts
        if subset is not None and CORPORA[corpus].has_transcripts:
            selection = build_corpus_selection(corpus, subset.lower(), version, resolve_root(root))
            return _read_corpus(selection)
    if not os.fspath(spec):
        raise UsageError("A path is empty. Give librispeech:SUBSET, flickr8k:SUBSET or a file.")
    source = Table.parse(spec)
    path = source.path
    if not path.exists():
        raise MissingDataError(
            f"{path} does not exist. Give librispeech:SUBSET, flickr8k:SUBSET, a CSV or audio."
        )
    if path.is_dir() or path.suffix.lower() in _TABLE_SUFFIXES or source != Table(path):
        return read_path(source, is_speech=True)
    return build_file_table(path.parent, [path.name], str(path))  # audio or video, with any suffix


def download_librispeech(*subsets: str, root: PathLike | None = None) -> dict[str, int]:
    """Download or repair LibriSpeech subsets. A complete subset needs no network access.

    Args:
        subsets: Names such as "dev-clean".
        root: The data root.

    Returns:
        The utterance count of each subset.
    """
    if not subsets:
        raise UsageError('Name the subsets, as in download_librispeech("dev-clean", root=...).')
    names = dict.fromkeys(subset.removeprefix("librispeech:") for subset in subsets)
    selections = [
        build_corpus_selection("librispeech", name, None, resolve_root(root)) for name in names
    ]
    report = download_selections(selections, DownloadOptions(clean_archives=True))
    return {name: report.coverage[f"librispeech:{name}"].expected for name in names}


def _validate_utterances(table: ClipTable) -> ClipTable:
    """Require one transcript per clip, and normalize its whitespace, as `read_path` does."""
    captions = [[" ".join(text.split()) for text in texts] for texts in table.values("captions")]
    for row in (row for row, texts in enumerate(captions) if len(texts) > 1):
        raise DataError(
            f"{table.value('fname', row)} of {table.name} has {len(captions[row])} texts, and an "
            "utterance has one. Keep one, or give each row its `start` and `end`."
        )
    columns = table.base_table.take(table.row_indices)
    columns = set_column(columns, "captions", pa.array(captions, STRING_LIST))
    return replace(table, parts=(columns,), rows=None)


def _read_corpus(selection: Selection) -> ClipTable:
    """Raise `MissingDataError` if a transcript that was unpacked with its audio has no file."""
    table = read_selection(selection)
    if selection.splits[0].list_metadata_files():  # the text is a separate download
        return table
    if missing := table.take(~get_on_disk_mask(selection, table)).get_audio_paths():
        command = selection.format_download_command()
        raise MissingDataError(f"{missing[0]} is missing. Fetch it with: {command}")
    return table

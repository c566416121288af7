"""The registry of corpora, and the reading of their splits through an on-disk table cache.

To add a corpus, write a manifest and a reader, and add an entry to `CORPORA`.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa

from aac_datasets.base.environment import disable_gc, get_cache_directory
from aac_datasets.base.errors import DataError, MissingDataError, UsageError, validate_choice
from aac_datasets.base.files import compute_checksum, get_file_signature, write_atomically
from aac_datasets.base.manifests import load_manifest
from aac_datasets.corpora import (
    audiocaps,
    audioset,
    clotho,
    flickr8k,
    grid,
    id_lists,
    librispeech,
    macs,
    musiccaps,
    wavcaps,
)
from aac_datasets.corpora.split import (
    Split,
    is_cut_from_videos,
    reject_misplaced_root,
    uses_audioset_tags,
)
from aac_datasets.corpora.table import ClipTable, MappedColumns

log = logging.getLogger(__name__)

_MIN_CACHED_BYTES = 2**20  # smaller metadata parses in a few milliseconds
_MAX_IDLE_DAYS, _MAX_IDLE_DAYS_IF_SUPERSEDED = 90, 7


@dataclass(frozen=True)
class Corpus:
    """A corpus's reader, and the properties that other packages test in place of its name.

    Attributes:
        name: The name in SPECs, and the stem of the manifest.
        read: Parses the metadata of a split into clip columns.
        uses_table_cache: False if the cache would be no faster than `read`, or if `read` uses
            files that the manifest does not list.
        list_absent_directories: Returns the directories of a split that are missing on disk, or
            None if that is unknown.
        write_list: Writes (path, table, description) in the corpus's published format.
        prefers_path: Whether the bare name means a path, if that path exists.
        is_audioset_subset: Whether its clips are in AudioSet.
        has_transcripts: Whether each clip's one caption is a transcript of its speech.
        source: The source of all its ids, if known without reading the metadata.
        lists_ids_by_corpus: Whether each subset lists the ids of the corpus of that name.
        image_corpus: The corpus of the images that its clips describe, with the same subsets.
    """

    name: str
    read: Callable[[Split], pa.Table]
    uses_table_cache: bool = True
    list_absent_directories: Callable[[Split], list[Path] | None] = lambda split: []
    write_list: Callable[[Path, ClipTable, str], None] | None = None
    prefers_path: bool = False
    is_audioset_subset: bool = False
    has_transcripts: bool = False
    source: str | None = None
    lists_ids_by_corpus: bool = False
    image_corpus: str | None = None

    @property
    def manifest(self) -> Mapping[str, Any]:
        return load_manifest(self.name)

    @property
    def has_layout_options(self) -> bool:
        return is_cut_from_videos(self.manifest)

    @property
    def uses_audioset_tags(self) -> bool:
        return uses_audioset_tags(self.manifest)

    @property
    def directory(self) -> str:
        """The child of the root that holds the audio of a corpus with layout options."""
        split = Split(self.name, self.manifest["default_subsets"][0], "", Path())
        return split.audio_path.parts[0]

    @property
    def versions(self) -> list[str]:
        """[""] for a corpus without versions."""
        return list(self.manifest.get("versions", [""]))

    def resolve_version(self, version: str | None) -> str:
        """Validate and return `version`, or return the default for None."""
        if version is None:
            return str(self.manifest.get("default_version", ""))
        if version and self.versions == [""]:
            raise UsageError(f"{self.manifest['name']} has no versions. Leave {version!r} out.")
        validate_choice(f"{self.manifest['name']} version", version, self.versions)
        return version

    def list_subsets(self, version: str) -> list[str]:
        """Return the published splits of `version`, without the named selections."""
        sections = self.manifest["subsets"].items()
        return [name for name, section in sections if version in section.get("versions", [version])]

    def list_default_subsets(self, version: str) -> list[str]:
        """Return the splits of `version` that the bare corpus name selects."""
        return [
            name for name in self.manifest["default_subsets"] if name in self.list_subsets(version)
        ]


CORPORA = {
    corpus.name: corpus
    for corpus in (
        Corpus("audiocaps", audiocaps.read_clips, is_audioset_subset=True),
        Corpus("clotho", clotho.read_clips),
        Corpus("macs", macs.read_clips),
        Corpus("wavcaps", wavcaps.read_clips),
        Corpus("musiccaps", musiccaps.read_clips, is_audioset_subset=True),
        Corpus(
            "librispeech",
            librispeech.read_clips,
            uses_table_cache=False,
            list_absent_directories=librispeech.list_absent_chapters,
            prefers_path=True,
            has_transcripts=True,
        ),
        Corpus(
            "flickr8k",
            flickr8k.read_clips,
            uses_table_cache=False,
            prefers_path=True,
            has_transcripts=True,
            image_corpus="flickr8k_images",
        ),
        Corpus("flickr8k_images", flickr8k.read_images, uses_table_cache=False),
        Corpus(
            "grid", grid.read_clips, uses_table_cache=False, prefers_path=True, has_transcripts=True
        ),
        Corpus(
            "audioset",
            audioset.read_clips,
            uses_table_cache=False,
            write_list=audioset.write_segment_list,
            source="youtube",
        ),
        Corpus("fsd50k", id_lists.read_fsd50k, write_list=id_lists.write_fsd50k),
        Corpus("blacklist", id_lists.read_blacklist, lists_ids_by_corpus=True),
    )
}


def get_corpus(name: str) -> Corpus:
    """Return the corpus `name`, or raise a UsageError that lists the valid names."""
    validate_choice("corpus", name, CORPORA)
    return CORPORA[name]


def is_audioset_subset(name: str, subsets: Iterable[str | None] = (None,)) -> bool:
    """Return whether any of `subsets` of the corpus `name` is in AudioSet's training set.

    A subset of None is the entire corpus.
    """
    if name not in CORPORA or not CORPORA[name].is_audioset_subset:
        return False
    sections = CORPORA[name].manifest["subsets"]
    return not all(sections.get(subset, {}).get("is_audioset_eval") for subset in set(subsets))


def list_splits(root: Path) -> list[Split]:
    """Return every published split of every corpus and version, whether or not it is on disk."""
    return [
        Split(corpus.name, subset, version, root)
        for corpus in CORPORA.values()
        for version in corpus.versions
        for subset in corpus.list_subsets(version)
    ]


def read_splits(splits: Sequence[Split], name: str, exact: bool = False) -> ClipTable:
    """Read the metadata of `splits` into one table. No audio is opened.

    Args:
        splits: Splits of one corpus under one root.
        name: The table's SPEC, for messages.
        exact: Raise for an edited metadata file, instead of warning.
    """
    try:
        parts = tuple(_read_columns(split, exact) for split in splits)
    except MissingDataError:
        reject_misplaced_root(splits)
        raise
    return ClipTable(splits[0].corpus, name, splits[0].root, parts)


def read_split(split: Split) -> ClipTable:
    """Read the metadata of one `split`."""
    return read_splits([split], f"{split.corpus}:{split.subset}")


def is_listing_complete(split: Split) -> bool:
    """Return whether the files on disk list every clip of a `split` that its archive lists."""
    if CORPORA[split.corpus].list_absent_directories(split) != []:
        return False
    try:
        read_split(split)
    except DataError:
        return False
    return True


@disable_gc()
def _read_columns(split: Split, exact: bool) -> pa.Table | MappedColumns:
    corpus = CORPORA[split.corpus]
    files = [file for file in split.list_metadata_files() if file.role != "licence"]
    for file in files:
        file.validate(exact)
    if not corpus.uses_table_cache:
        return corpus.read(split)
    settings = (split.subset, split.version, split.layout, split.manifest)
    return _read_cached([file.path for file in files], settings, lambda: corpus.read(split))


def _read_cached(
    paths: Sequence[Path], settings: object, parse: Callable[[], pa.Table]
) -> pa.Table | MappedColumns:
    """Return the result of `parse`, memory-mapped from the user's cache directory if it is large.

    The cache key covers the signatures of `paths`, `settings` and the readers' source code.
    """
    signatures = list(map(get_file_signature, paths))
    if sum(signature.size for signature in signatures if signature) < _MIN_CACHED_BYTES:
        return parse()
    table_key = _hash_values([path.resolve() for path in paths], settings, _hash_readers())
    content_key = _hash_values([(each.size, each.timestamp_hash) for each in signatures if each])
    directory = get_cache_directory().absolute() / "tables"
    mapped = MappedColumns(directory / f"{table_key}-{content_key}.arrow")
    with suppress(DataError):
        mapped.load()
        return mapped
    table = parse()
    try:
        _evict_idle_tables(directory, table_key)
        with (
            write_atomically(mapped.path) as temporary_path,
            pa.ipc.new_file(temporary_path, table.schema) as writer,
        ):
            writer.write_table(table)
    except OSError as error:
        log.info("%s will be parsed again next time: %s", paths[0], error)
        return table
    return mapped


def _evict_idle_tables(directory: Path, table_key: str) -> None:
    """Superseded versions of `table_key` stay for a while: a running job may still map them."""
    for path in directory.glob("*.arrow"):
        idle_days = (time.time() - path.stat().st_atime) / 86400
        is_superseded = path.name.startswith(table_key)
        if idle_days > (_MAX_IDLE_DAYS_IF_SUPERSEDED if is_superseded else _MAX_IDLE_DAYS):
            path.unlink(missing_ok=True)


@cache
def _hash_readers() -> str:
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return _hash_values(*(compute_checksum(module, "sha256") for module in modules))


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

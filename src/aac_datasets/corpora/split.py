"""A split of a corpus under a root: its files, their paths, and the command that fetches them."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from shlex import quote
from typing import Any

from aac_datasets.audio.formats import AUDIO_FORMATS
from aac_datasets.base.errors import DataError, MissingDataError, UsageError, validate_choice
from aac_datasets.base.files import compute_checksum, matches_checksum, write_atomically
from aac_datasets.base.manifests import RemoteFile, load_manifest
from aac_datasets.base.tables import Sheet, build_sheet, iter_csv_rows
from aac_datasets.corpora.media import IMAGES

log = logging.getLogger(__name__)

METADATA_ONLY_FLAG = " --download-audio false"
_MAX_SCANNED_ENTRIES = 1000


@dataclass(frozen=True)
class AudioLayout:
    """The options that select the files of a split whose clips are cut from videos.

    Attributes:
        sr: Sample rate of the stored clips, in Hz.
        audio_format: Their file suffix.
        with_tags: Whether the split includes AudioSet's tag files.
    """

    sr: int = 32000
    audio_format: str = "flac"
    with_tags: bool = False

    def __post_init__(self) -> None:
        validate_choice("audio format", self.audio_format, AUDIO_FORMATS)
        if not isinstance(self.sr, int) or not 1000 <= self.sr <= 384_000:
            raise UsageError(f"sr is {self.sr!r}. Give an integer from 1,000 to 384,000 Hz.")


@dataclass(frozen=True)
class CorpusFile:
    """One file of a manifest, resolved to a local path.

    Attributes:
        role: What the file holds, such as "captions" or "audio".
        member: If `remote` is a zip archive, the member that is this file.
        repair_command: The command that downloads it.
        min_revision_size: If set, earlier revisions of at least this many bytes are valid too,
            although their checksums are unknown.
        requires_final_newline: False if the reader itself detects truncation.
    """

    role: str
    remote: RemoteFile
    path: Path
    encoding: str = "utf-8"
    delimiter: str = ","
    member: str | None = None
    repair_command: str = field(default="", compare=False)
    min_revision_size: int | None = None
    requires_final_newline: bool = True

    @property
    def checksum(self) -> str | None:
        """The manifest's checksum if it applies, else the one recorded at download, else None."""
        if self.remote.checksum and not self.member and not self._is_other_revision():
            return self.remote.checksum
        if self._checksum_path.is_file():
            return f"sha256:{self._checksum_path.read_bytes()[:64].decode('latin-1')}"
        return None

    def record_checksum(self, downloaded_path: Path) -> None:
        """Store the SHA-256 of `downloaded_path`, unless the manifest's checksum always applies."""
        if self.member or not self.remote.checksum or self.min_revision_size is not None:
            checksum = compute_checksum(downloaded_path, "sha256")
            with write_atomically(self._checksum_path) as temporary_path:
                temporary_path.write_text(checksum.removeprefix("sha256:"))

    def validate(self, exact: bool = False) -> None:
        """Raise if the file is missing or truncated. An edit raises if `exact`, else warns."""
        if not self.path.is_file():
            raise MissingDataError(
                f"{self.path} is missing. Fetch it with: {self.repair_command}", path=self.path
            )
        # Truncated JSON fails to parse, so its 150 MB need not be hashed on every read.
        is_json = self.path.suffix == ".json"
        checksum = None if is_json and not exact else self.checksum
        if checksum and matches_checksum(self.path, checksum):
            return
        if self.requires_final_newline and not (is_json or self._has_final_newline()):
            raise self.make_error("it ends in the middle of a line")
        if checksum and exact:
            raise self.make_error("it is cut short or edited, as its checksum shows")
        if checksum:
            log.warning(
                "%s is not the published file. To restore it: %s", self.path, self.repair_command
            )

    def validate_file_names(self, names: Sequence[str]) -> None:
        """Raise unless `names`, which become paths, are unique and have no directory part."""
        if not names or len(set(names)) < len(names):
            raise self.make_error("it lists a clip twice" if names else "it lists no clips")
        if unsafe := re.search(r"^(\.{0,2}|.*[/\\\0].*)$", "\n".join(names), re.M):
            raise self.make_error(f"{unsafe[0]!r} is not a plain file name")

    def make_error(self, reason: str) -> DataError:
        """Return an error that names the file, `reason` and the repair command."""
        return DataError(
            f"{self.path} cannot be used: {reason}. Restore it with: {self.repair_command}",
            path=self.path,
        )

    def read_text(self) -> str:
        data = self.path.read_bytes()
        try:
            return data.decode("utf-8-sig" if self.encoding == "utf-8" else self.encoding)
        except UnicodeDecodeError as error:
            line_number = data.count(b"\n", 0, error.start) + 1
            raise self.make_error(f"line {line_number} is not {self.encoding}") from None

    def read_rows(self, *required_columns: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
        """Return the header, and the line number and cells of every other row."""
        rows = list(iter_csv_rows(self.path, self.read_text(), self.delimiter))
        header = rows[0][1] if rows else []
        if missing := [name for name in required_columns if name not in header]:
            raise self.make_error(f"it has no column {missing[0]!r}")
        return header, rows[1:]

    def read_csv(self, *required_columns: str) -> Sheet:
        return build_sheet(self.path, *self.read_rows(*required_columns))

    @property
    def _checksum_path(self) -> Path:
        return self.path.with_name(f".{self.path.name}.sha256")

    def _is_other_revision(self) -> bool:
        if self.min_revision_size is None or not (self.remote.checksum and self.path.is_file()):
            return False
        is_plausible = (
            self._checksum_path.is_file() or self.path.stat().st_size >= self.min_revision_size
        )
        return is_plausible and not matches_checksum(self.path, self.remote.checksum)

    def _has_final_newline(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - 1))
            return file.read() in (b"\n", b"\r")


@dataclass(frozen=True)
class Split:
    """One published subset of one version of a corpus, under `root`.

    If `needs_audio` is set, the repair commands of its metadata files download the audio too.
    """

    corpus: str
    subset: str
    version: str
    root: Path
    layout: AudioLayout = AudioLayout()
    needs_audio: bool = field(default=False, compare=False)

    @cached_property
    def manifest(self) -> Mapping[str, Any]:
        return load_manifest(self.corpus)

    @property
    def subset_manifest(self) -> Mapping[str, Any]:
        """The manifest's section for this subset."""
        section: Mapping[str, Any] = self.manifest["subsets"][self.subset]
        return section

    @property
    def audio_directory(self) -> str | None:
        """POSIX path relative to the root. None for a subset without audio."""
        template = self.subset_manifest.get("audio_folder", self.manifest.get("audio_folder"))
        if not template:
            return None
        default = self._format_template(template)
        if alternatives := self.manifest.get("audio_also_at"):
            # The directory that a tar archive extracts to is the parent of the clips' directory.
            markers = {
                c: Path(c).parent if self.archive_directory else c for c in (default, *alternatives)
            }
            return next((c for c, path in markers.items() if (self.root / path).is_dir()), default)
        return default

    @property
    def audio_path(self) -> Path:
        """`root / audio_directory`."""
        return self.root / (self.audio_directory or "")

    @property
    def archive_directory(self) -> str | None:
        """The directory in a tar archive that holds the clips and their listing, if any."""
        template = self.manifest.get("archive_directory")
        return self._format_template(template) if template else None

    @property
    def is_listed_by_archive(self) -> bool:
        """Whether it has no metadata, so that only its archive names its clips."""
        return any(each.get("listed_by_archive") for each in (self.subset_manifest, self.manifest))

    @property
    def has_images(self) -> bool:
        """Whether its clips are images."""
        return self.manifest.get("media") == IMAGES.name

    @property
    def sample_rate(self) -> int:
        return int(self.manifest.get("sample_rate", self.layout.sr))

    @property
    def allows_missing(self) -> bool:
        """Whether clips may be missing after a complete download."""
        return bool(self.manifest.get("may_lack"))

    @property
    def allows_only_unpublished_missing(self) -> bool:
        """Whether the only clips that may be missing are those in no published archive."""
        return self.manifest.get("may_lack") == "clips absent upstream"

    @property
    def has_layout_options(self) -> bool:
        return is_cut_from_videos(self.manifest)

    @property
    def is_audioset_eval(self) -> bool:
        """Whether its clips are from AudioSet's evaluation set, on which no encoder is trained."""
        return bool(self.subset_manifest.get("is_audioset_eval"))

    def list_metadata_files(self) -> list[CorpusFile]:
        files = [file for file in self._list_files() if file.role != "audio"]
        if self.layout.with_tags and uses_audioset_tags(self.manifest):
            files += self.get_tag_split().list_metadata_files()
        return files

    def list_archive_files(self) -> list[CorpusFile]:
        return [file for file in self._list_files() if file.role == "audio"]

    def get_file(self, role: str) -> CorpusFile:
        """Return the file with this `role`; the last one if there are several."""
        return {file.role: file for file in self._list_files()}[role]

    def has_file(self, role: str) -> bool:
        return any(file.role == role for file in self._list_files())

    def get_tag_split(self) -> "Split":
        """Return the AudioSet segment list that holds the tags of this split's clips."""
        return Split("audioset", "unbalanced_train", "", self.root, self.layout)

    def format_download_command(self, subset: str | None = None) -> str:
        """Return the shell command that downloads `subset`, by default this split."""
        arguments = ["aac-datasets-download", "--root", quote(str(self.root)), self.corpus]
        arguments += ["--subsets", subset or self.subset]
        if self.version != self.manifest.get("default_version", ""):
            arguments += ["--version", self.version]
        arguments += self.format_layout_flags()
        entries = self.manifest.get("files", ())
        if self.layout.with_tags and any(entry.get("only_for_tags") for entry in entries):
            arguments += ["--with-tags", "true"]
        return " ".join(arguments)

    def format_layout_flags(self) -> list[str]:
        """Return the command-line flags for a sample rate or format that is not the default."""
        layout = self.layout
        if not self.has_layout_options or replace(layout, with_tags=False) == AudioLayout():
            return []
        return ["--sr", str(layout.sr), "--audio-format", layout.audio_format]

    def _list_files(self) -> list[CorpusFile]:
        entries = list(self.manifest.get("files", ()))
        if other_corpus := self.manifest.get("metadata_from"):
            entries += [e for e in load_manifest(other_corpus)["files"] if e["role"] != "audio"]
        if "url" in self.subset_manifest:  # the subset is a single archive
            path = self.manifest["archive_path"]
            entries.append({"role": "audio", "path": path, **self.subset_manifest})
        return [
            self._resolve_file(entry)
            for entry in entries
            if self.subset in entry.get("subsets", [self.subset])
            and self.version in entry.get("versions", [self.version])
            and (self.layout.with_tags or not entry.get("only_for_tags"))
        ]

    def _resolve_file(self, entry: Mapping[str, Any]) -> CorpusFile:
        # A file at one of its legacy paths takes priority, as in aac-datasets 0.7.
        legacy_paths = (self.root / path for path in entry.get("also_at", ()))
        default_path = self.root / self._format_template(entry["path"])
        is_metadata_only = bool(self.audio_directory) and not self.needs_audio
        return CorpusFile(
            role=entry["role"],
            remote=RemoteFile.from_entry({**entry, "url": self._format_template(entry["url"])}),
            path=next(filter(Path.is_file, legacy_paths), default_path),
            encoding=entry.get("encoding", "utf-8"),
            delimiter=entry.get("delimiter", ","),
            member=entry.get("member"),
            repair_command=self.format_download_command() + METADATA_ONLY_FLAG * is_metadata_only,
            min_revision_size=entry.get("min_revision_size"),
            requires_final_newline=entry.get("requires_final_newline", True),
        )

    def _format_template(self, template: str) -> str:
        revision = self.manifest.get("revision")
        return template.format(
            version=self.version,
            subset=self.subset,
            sr=self.layout.sr,
            revision=revision,
            speaker=self.subset_manifest.get("speaker"),
        )


def is_cut_from_videos(manifest: Mapping[str, Any]) -> bool:
    """Return whether the clips of `manifest` are cut from videos, so `AudioLayout` applies."""
    return manifest.get("audio_from") == "videos"


def uses_audioset_tags(manifest: Mapping[str, Any]) -> bool:
    """Return whether `AudioLayout.with_tags` adds AudioSet's lists to the files of `manifest`."""
    return is_cut_from_videos(manifest) and not manifest.get("has_own_labels")


# Detection of a root that is one level above or below the data


def reject_misplaced_root(splits: Sequence[Split], audio_only: bool = False) -> None:
    """Raise the message of `describe_misplaced_root`, if any, as a MissingDataError."""
    if message := describe_misplaced_root(splits, audio_only):
        raise MissingDataError(message) from None


def warn_if_root_misplaced(splits: Sequence[Split]) -> None:
    """Log the message of `describe_misplaced_root`: a download may intend a second root."""
    if message := describe_misplaced_root(splits):
        log.warning("%s Otherwise it is fetched again.", message)


def describe_misplaced_root(splits: Sequence[Split], audio_only: bool = False) -> str | None:
    """Return a message that names the parent or child of the root that holds `splits`.

    Args:
        splits: Splits under one root.
        audio_only: Search for their audio directories only, and ignore their metadata.

    Returns:
        None if the root itself holds any of them, or if no such directory does.
    """
    if not splits or (nearby_root := _find_nearby_root(splits, audio_only)) is None:
        return None
    return (
        f"The data is under {nearby_root}, not under the root {splits[0].root}. Pass "
        f"--root {quote(str(nearby_root))}, or root={str(nearby_root)!r} in Python."
    )


def _find_nearby_root(splits: Sequence[Split], audio_only: bool) -> Path | None:
    root = splits[0].root
    relative_paths = {path for split in splits for path in _list_relative_paths(split, audio_only)}

    def has_data(directory: Path) -> bool:
        # Unlike Path.exists, this does not raise for an unreadable directory.
        return any(os.path.exists(directory / path) for path in relative_paths)  # noqa: PTH110

    if has_data(root):
        return None
    corpus_directories = {path.parts[0] for path in relative_paths}
    return next(filter(has_data, _iter_candidate_roots(root, corpus_directories)), None)


def _list_relative_paths(split: Split, audio_only: bool) -> list[Path]:
    paths = [] if audio_only else [file.path for file in split.list_metadata_files()]
    paths += [split.audio_path] if split.audio_directory else []
    return [path.relative_to(split.root) for path in paths if path.is_relative_to(split.root)]


def _iter_candidate_roots(root: Path, corpus_directories: set[str]) -> Iterator[Path]:
    absolute_root = Path(os.path.abspath(root))  # noqa: PTH100 (resolve would follow links)
    yield absolute_root.parent
    yield from (path.parent for path in absolute_root.parents if path.name in corpus_directories)
    with suppress(OSError), os.scandir(root) as entries:
        names = [entry.name for entry in islice(entries, _MAX_SCANNED_ENTRIES) if entry.is_dir()]
        yield from (root / name for name in sorted(names))

"""Parse a SPEC (`clotho:dev`, `audiocaps@v2:train`, `wavcaps:clean` or a path) to a Selection."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from shlex import join
from typing import Any

from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.errors import UsageError, validate_choice
from aac_datasets.base.tables import Table
from aac_datasets.corpora import CORPORA, AudioLayout, ClipTable, Corpus, Split, get_corpus
from aac_datasets.corpora.media import IMAGES, Media
from aac_datasets.selection.in_memory import (
    GENERATED_NAME_PATTERN,
    ClipSpec,
    Indexable,
    Usage,
    convert_to_specs,
    is_in_memory,
)

Spec = PathLike | Indexable  # a SPEC's text or path, a Dataset or a DataFrame
Specs = Spec | Iterable[Spec]

log = logging.getLogger(__name__)

Layouts = AudioLayout | Mapping[str, AudioLayout]  # for every corpus, or by corpus name

_CORPUS_SPEC = re.compile(r"(?P<corpus>\w+)(?:@(?P<version>[^:/\\]*))?(?::(?P<subset>[^/\\]*))?")


@dataclass(frozen=True, init=False)
class Criteria:
    """The filters of a selection.

    Args:
        exclude: SPECs or pairs files whose clips are removed.
        min_duration: Inclusive lower limit, in seconds.
        max_duration: Inclusive upper limit, in seconds.
    """

    exclude: tuple[str, ...]
    min_duration: float | None
    max_duration: float | None

    def __init__(
        self,
        exclude: Specs | None = (),
        min_duration: float | None = None,
        max_duration: float | None = None,
    ) -> None:
        specs = [] if exclude is None else format_specs(exclude, "ids")
        for name, limit in (("min_duration", min_duration), ("max_duration", max_duration)):
            if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
                raise UsageError(f"{name} is {limit!r}. Give a number of seconds, 0 or more.")
            object.__setattr__(self, name, limit)
        object.__setattr__(self, "exclude", tuple(dict.fromkeys(specs)))
        if self.limits[0] > self.limits[1]:
            raise UsageError(f"No clip lasts at least {min_duration} and at most {max_duration} s.")

    @property
    def limits(self) -> tuple[float, float]:
        """The duration limits in seconds, with 0 and infinity for those that are unset."""
        return self.min_duration or 0, math.inf if self.max_duration is None else self.max_duration

    @property
    def has_duration_limits(self) -> bool:
        return self.limits != (0, math.inf)

    def to_flags(self) -> list[str]:
        """Return the equivalent command-line arguments. In-memory exclusions have none."""
        specs = [spec for spec in self.exclude if not isinstance(spec, ClipSpec)]
        arguments = ["--exclude", *specs] if specs else []
        for prefix, limit in (("min", self.min_duration), ("max", self.max_duration)):
            arguments += [] if limit is None else [f"--{prefix}-duration", str(limit)]
        return arguments


@dataclass(frozen=True)
class Selection:
    """A parsed SPEC with its filters: splits of one corpus, a path, or clips in memory.

    Attributes:
        name: The SPEC.
        root: The directory that holds the corpora.
        splits: Empty for a path.
        path: The user's directory or file. None for a corpus.
        subset: None for a bare corpus name and for a path.
        table: `path` with the options for reading it.
        clips: The clips of a Dataset or a DataFrame, which replace those of `splits`.
    """

    name: str
    root: Path
    splits: tuple[Split, ...] = ()
    path: Path | None = None
    subset: str | None = None
    criteria: Criteria = field(default_factory=Criteria)
    table: Table | None = None
    clips: ClipTable | None = None

    @property
    def allows_missing(self) -> bool:
        """Whether clips of its corpus may be missing after a complete download."""
        return bool(self.splits) and self.splits[0].allows_missing

    def format_download_command(self) -> str:
        """Return the shell command that downloads this selection of a corpus."""
        subsets = " ".join(split.subset for split in self.splits)
        subsets = self.subset if self.subset and self.clips is None else subsets
        command = self.splits[0].format_download_command(subsets)
        return f"{command} {join(self.criteria.to_flags())}".strip()


def parse_spec(
    spec: str, root: Path, criteria: Criteria | None = None, layout: Layouts | None = None
) -> Selection:
    """Parse a SPEC without reading any data.

    Args:
        spec: `CORPUS[@VERSION][:SUBSET]` or an existing path, with any `::` table options. A bare
            corpus name selects its default splits.
        root: The directory that holds the corpora.
        criteria: The filters to attach.
        layout: The sample rate and format of clips that are cut from videos, or those by corpus.
    """
    if isinstance(spec, ClipSpec):
        splits = spec.clips.splits
        return Selection(
            str(spec),
            splits[0].root if splits else root,
            splits,
            subset="+".join(split.subset for split in splits) or None,
            criteria=criteria or Criteria(),
            clips=spec.clips.table,
        )
    if GENERATED_NAME_PATTERN.search(spec) and not os.path.lexists(spec):
        raise UsageError(
            f"{spec!r} names clips that were selected in Python. Pass that Dataset or DataFrame "
            "to the Python function, or give the file from dataset.to_pandas().to_csv(PATH)."
        )
    if parts := split_spec(spec):
        corpus, version, subset = parts
        return build_corpus_selection(corpus, subset, version, root, criteria, layout)
    table = Table.parse(spec)
    if not spec or not os.path.exists(table.path):  # noqa: PTH110 (Path's raises on a long name)
        raise UsageError(
            f"{spec!r} is neither a file, a directory nor a corpus. A SPEC is a path, or looks "
            f"like clotho:dev or audiocaps@v2:train. The corpora are: {', '.join(CORPORA)}."
        )
    return Selection(spec, root, path=table.path, criteria=criteria or Criteria(), table=table)


def build_corpus_selection(
    corpus_name: str,
    subset: str | None,
    version: str | None,
    root: Path,
    criteria: Criteria | None = None,
    layout: Layouts | None = None,
) -> Selection:
    """Build the selection of a corpus from the parts of a SPEC.

    Args:
        corpus_name: A key of `CORPORA`.
        subset: A split, or a named selection of the manifest. None for the default splits.
        version: None for the default version.
        root: The directory that holds the corpora.
        criteria: Its limits override those of a named selection; its exclusions are added.
        layout: The sample rate and format of clips that are cut from videos, or those by corpus.
    """
    corpus = get_corpus(corpus_name)
    version = corpus.resolve_version(version)
    criteria = criteria or Criteria()
    presets = corpus.manifest.get("selections", {})
    if subset is None:
        subsets = corpus.list_default_subsets(version)
    else:
        subset = _resolve_subset(corpus, subset, version)
        subsets = presets[subset]["subsets"] if subset in presets else [subset]
    if preset := presets.get(subset):
        criteria = Criteria(
            (*_resolve_preset_exclusions(preset, root), *criteria.exclude),
            preset.get("min_duration") if criteria.min_duration is None else criteria.min_duration,
            preset.get("max_duration") if criteria.max_duration is None else criteria.max_duration,
        )
    layout = (layout.get(corpus.name) if isinstance(layout, Mapping) else layout) or AudioLayout()
    splits = tuple(Split(corpus.name, name, version, root, layout) for name in subsets)
    version_suffix = "" if version == corpus.resolve_version(None) else f"@{version}"
    name = f"{corpus.name}{version_suffix}" + (f":{subset}" if subset else "")
    return Selection(name, root, splits, subset=subset, criteria=criteria)


def select_media(selection: Selection, media: Media) -> Selection:
    """Return `selection`, or the same subset of the corpus that has its `media`.

    For example, `flickr8k:test` has spoken captions, and `flickr8k_images:test` their images.
    """
    if not selection.splits or selection.splits[0].has_images == (media == IMAGES):
        return selection
    corpus_name = CORPORA[selection.splits[0].corpus].image_corpus
    if corpus_name is None:
        raise UsageError(f"{selection.name} has no {media.name}. Give another corpus or a path.")
    return build_corpus_selection(
        corpus_name, selection.subset, None, selection.root, selection.criteria
    )


def split_spec(spec: str) -> tuple[str, str | None, str | None] | None:
    """Return (corpus, version, subset) of `spec`, or None for a path such as `./clotho`."""
    match = _CORPUS_SPEC.fullmatch(spec.strip())
    if match is None or match["corpus"].lower() not in CORPORA or "::" in spec:
        return None
    if CORPORA[match["corpus"].lower()].prefers_path and os.path.lexists(spec):
        return None
    return match["corpus"].lower(), match["version"], match["subset"]


def format_spec(spec: Spec, usage: Usage = "audio") -> str:
    """Return `spec` as a string. A Path that is named like a corpus gets the prefix `./`.

    Args:
        spec: For a Dataset or a DataFrame, the result is a `ClipSpec`.
        usage: What the caller reads of the clips. A Dataset that alters it is rejected.
    """
    if is_in_memory(spec):
        first, *others = convert_to_specs(spec, usage, prefers_one=True)
        if others:
            raise UsageError(
                f"{first} and {others[0]} cannot form one set: they differ in corpus, directory or "
                "columns, or share clips. Give them separately, or concatenate their to_pandas()."
            )
        return first
    if not isinstance(spec, str | os.PathLike):
        raise UsageError(
            f"{spec!r:.200} is not a SPEC. Give a string such as 'clotho:eval', a path, a Dataset "
            "or a DataFrame."
        )
    text = os.fspath(spec)
    return text if isinstance(spec, str) or split_spec(text) is None else f"./{text}"


def format_specs(specs: Specs, usage: Usage = "audio") -> list[str]:
    """Apply `format_spec` to one or several `specs`. A mix of corpora gives a string for each."""
    is_single = isinstance(specs, str) or is_in_memory(specs) or not isinstance(specs, Iterable)
    values: Any = [specs] if is_single else specs
    return [
        text
        for spec in values
        for text in (convert_to_specs(spec, usage) if is_in_memory(spec) else [format_spec(spec)])
    ]


def index_clip_specs(specs: Iterable[object]) -> dict[str, ClipSpec]:
    """Return the in-memory SPECs among `specs` by name. Raise if a name has two meanings."""
    index: dict[str, ClipSpec] = {}
    for spec in specs:
        if isinstance(spec, ClipSpec) and (other := index.setdefault(spec, spec)) is not spec:
            table, other_table = spec.clips.table, other.clips.table
            if table.root.resolve() != other_table.root.resolve():
                raise UsageError(
                    f"Two sets are named {spec}, under {other_table.root} and {table.root}. Give "
                    "one of them as a table file."
                )
    return index


def resolve_spec_root(root: PathLike | None, specs: Iterable[object]) -> Path:
    """As `resolve_root`, but default to the root of the first corpus's Dataset among `specs`."""
    splits = [split for spec in specs if isinstance(spec, ClipSpec) for split in spec.clips.splits]
    return splits[0].root if root is None and splits else resolve_root(root)


def resolve_default_download(spec: str) -> str:
    """Append the manifest's `default_download` to a bare corpus name, for jobs that need audio.

    For example, `wavcaps` becomes `wavcaps:clean`. Any other `spec` is returned unchanged.
    """
    parts = split_spec(spec)
    if parts is None or parts[2] is not None or isinstance(spec, ClipSpec):
        return spec
    subset = CORPORA[parts[0]].manifest.get("default_download")
    return f"{spec.strip()}:{subset}" if subset else spec


def separate_splits(selection: Selection) -> list[Selection]:
    """Return one selection per split of `selection`, each with the same criteria."""
    if len(selection.splits) < 2 or selection.clips is not None:
        return [selection]
    template = f"{selection.name} ({{}})" if selection.subset else f"{selection.name}:{{}}"
    return [
        replace(selection, name=template.format(split.subset), splits=(split,), subset=split.subset)
        for split in selection.splits
    ]


def describe_captioned_subsets(table: ClipTable) -> str:
    """Return a sentence that lists the captioned subsets, if `table` is another subset; else ""."""
    parts = split_spec(table.name)
    if table.corpus not in CORPORA or parts is None:
        return ""
    corpus = CORPORA[table.corpus]
    return _format_captioned_subsets(corpus, corpus.resolve_version(parts[1]), parts[2])


def _format_captioned_subsets(corpus: Corpus, version: str, subset: str | None) -> str:
    subsets = corpus.list_default_subsets(version)
    if subset in (None, *subsets):
        return ""
    specs = ", ".join(f"{corpus.name}:{name}" for name in subsets)
    hint = f" Papers report scores on {corpus.name}:eval." if "eval" in subsets else ""
    return f" Captions are published for {specs}.{hint}"


def _resolve_preset_exclusions(preset: Mapping[str, Any], root: Path) -> list[str]:
    """Return the preset's `exclude`, or its equivalent `same_ids_in` if only that is on disk."""

    def has_metadata(spec: str) -> bool:
        splits = parse_spec(spec, root).splits
        return all(file.path.is_file() for split in splits for file in split.list_metadata_files())

    specs, equivalent = list(preset.get("exclude", ())), preset.get("same_ids_in")
    if equivalent and has_metadata(equivalent) and not has_metadata(specs[0]):
        return [equivalent]
    return specs


def _resolve_subset(corpus: Corpus, subset: str, version: str) -> str:
    """Validate `subset`, and return its current name.

    The manifest's `subset_aliases` are accepted. Its `former_names` are errors, because they
    suggest other clips: Clotho's "test" is not the split on which scores are reported.
    """
    manifest = corpus.manifest
    if isinstance(subset, str) and (new_name := manifest.get("subset_aliases", {}).get(subset)):
        log.warning("The %s subset %r is replaced by %r.", manifest["name"], subset, new_name)
        subset = new_name
    if isinstance(subset, str) and (new_name := manifest.get("former_names", {}).get(subset)):
        raise UsageError(
            f"The {manifest['name']} subset {subset!r} is now named {new_name!r}."
            + _format_captioned_subsets(corpus, version, new_name)
        )
    choices = [*corpus.list_subsets(version), *manifest.get("selections", {})]
    validate_choice(f"{manifest['name']} {version}".strip() + " subset", subset, choices)
    return subset

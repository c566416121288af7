"""Parse the feature and head names that the command line and `run.json` share.

`--help` imports this module, so it imports neither NumPy nor torch.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from aac_datasets.base.environment import expand_path
from aac_datasets.base.errors import UsageError

CONTROL = "speaking"  # voice activity: the baseline that every text feature must beat
DEFAULT_HEADS = ("linear", "gru32", "gru64", "gru128")
DEFAULT_TARGETS = ("arousal", "valence")
FEATURE_SYNTAX = (
    "speaking, tfidf, tfidf:own, lexicon:FILE, fasttext:FILE, text:MODEL, logmel, hf:MODEL, "
    "and the fusions A+B, outer:A+B and coattention:A+B"
)
FILE_KINDS = ("lexicon", "fasttext")
_MODEL_KINDS = ("text", "hf")
_BUILT_IN_SOURCES = (CONTROL, "tfidf", "tfidf:own", "logmel")
_FUSION_NAMES = ("concat", "outer", "coattention")
_KIND_PATTERN = "|".join((*_BUILT_IN_SOURCES, *FILE_KINDS, *_MODEL_KINDS))
_MAX_HIDDEN_SIZE = 2048


@dataclass(frozen=True)
class FeatureSource:
    """One feature extractor, written `kind:argument`. A path in `argument` is absolute."""

    kind: str
    argument: str = ""

    def __str__(self) -> str:
        return f"{self.kind}:{self.argument}".removesuffix(":")

    @property
    def is_audio(self) -> bool:
        return self.kind in ("logmel", "hf")

    @property
    def label(self) -> str:
        """`str(self)` with a path reduced to its last component."""
        path = Path(self.argument)
        return f"{self.kind}:{path.name}" if path.is_absolute() else str(self)


@dataclass(frozen=True)
class FeatureSpec:
    """The input of a head: one source, or a fusion of several."""

    sources: tuple[FeatureSource, ...]
    fusion: str = "concat"

    def __str__(self) -> str:
        return self._join_names([str(source) for source in self.sources])

    @property
    def label(self) -> str:
        """`str(self)` with each path reduced to its last component."""
        return self._join_names([source.label for source in self.sources])

    def _join_names(self, names: list[str]) -> str:
        return f"{self.fusion}:{'+'.join(names)}".removeprefix("concat:")


SHARED_TFIDF = FeatureSource("tfidf")  # uses the IDF of the training split, unlike `tfidf:own`


def parse_feature(name: str) -> FeatureSpec:
    """Parse a `name` such as `outer:logmel+lexicon:words.csv`. See `FEATURE_SYNTAX`."""
    fusion, _, source_names = name.strip().partition(":")
    if fusion not in _FUSION_NAMES:
        fusion, source_names = "concat", name.strip()
    # A file name may contain "+", so split only where a source kind follows.
    sources = tuple(map(_parse_source, re.split(rf"\+(?=(?:{_KIND_PATTERN})\b)", source_names)))
    if fusion != "concat" and len(sources) != 2:
        raise UsageError(f"{name!r} must fuse two features, as in {fusion}:logmel+tfidf.")
    return FeatureSpec(sources, fusion)


def parse_hidden_size(head: str) -> int:
    """Return the GRU hidden size of a `head` such as "gru64", or 0 for "linear"."""
    match = re.fullmatch(r"linear|gru([1-9]\d{0,3})", head)
    if not match or int(match[1] or 0) > _MAX_HIDDEN_SIZE:
        raise UsageError(
            f"Unknown head {head!r}. Choose linear, or gru with a hidden size of 1 to "
            f"{_MAX_HIDDEN_SIZE}, such as gru64."
        )
    return int(match[1] or 0)


def _parse_source(name: str) -> FeatureSource:
    kind, _, argument = name.partition(":")
    if name not in _BUILT_IN_SOURCES and not (kind in FILE_KINDS + _MODEL_KINDS and argument):
        raise UsageError(f"Unknown feature {name!r}. Choose from: {FEATURE_SYNTAX}.")
    if kind in FILE_KINDS or (kind in _MODEL_KINDS and expand_path(argument).is_dir()):
        argument = str(expand_path(argument).absolute())
    return FeatureSource(kind, argument)

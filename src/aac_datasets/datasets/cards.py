"""The dataset cards of aac-datasets 0.7: constants of each corpus, as class attributes.

A value that a manifest holds is read from it on access, so it follows `AAC_DATASETS_MANIFESTS`.
"""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from aac_datasets.corpora import Corpus, Split, get_corpus
from aac_datasets.datasets.export import build_dataset_info

if TYPE_CHECKING:
    import datasets

_Value = TypeVar("_Value")


class _CorpusAttribute(Generic[_Value]):
    """A descriptor whose value is `read(corpus)`, on a card class and on its instances."""

    def __init__(self, read: Callable[[Corpus], _Value]) -> None:
        self._read = read

    def __get__(self, instance: object, owner: "type[DatasetCard]") -> _Value:
        return self._read(get_corpus(owner.NAME))


def _manifest_text(key: str) -> _CorpusAttribute[str]:
    return _CorpusAttribute(lambda corpus: str(corpus.manifest[key]))


def _list_card_subsets(corpus: Corpus) -> tuple[str, ...]:
    """Omit `default_download`: it repeats the other subsets' clips, and callers loop over all."""
    names = (*corpus.manifest["subsets"], *corpus.manifest.get("selections", ()))
    return tuple(name for name in names if name != corpus.manifest.get("default_download"))


def _list_sources(corpus: Corpus) -> tuple[str, ...]:
    sections = corpus.manifest["subsets"].values()
    return tuple(PurePosixPath(section["audio_folder"]).name for section in sections)


def _get_sample_rate(corpus: Corpus) -> int:
    return Split(corpus.name, corpus.manifest["default_subsets"][0], "", Path()).sample_rate


class DatasetCard:
    """The attributes that every card has. `CITATION` is plain text."""

    NAME: ClassVar[str]
    DEFAULT_SUBSET: ClassVar[str]
    SIZE_CATEGORIES: ClassVar[tuple[str, ...]] = ("1K<n<10K",)
    ANNOTATIONS_CREATORS: ClassVar[tuple[str, ...]] = ("crowdsourced",)
    LANGUAGE = ("en",)
    LANGUAGE_DETAILS = ("en-US",)
    TASK_CATEGORIES = ("audio-to-text", "text-to-audio")
    PRETTY_NAME = DESCRIPTION = _manifest_text("name")
    CITATION = _manifest_text("citation")
    HOMEPAGE = _manifest_text("homepage")
    SUBSETS = _CorpusAttribute(_list_card_subsets)
    SAMPLE_RATE = _CorpusAttribute(_get_sample_rate)

    def to_dataset_info(self) -> "datasets.DatasetInfo":
        """Return the card as a Hugging Face `DatasetInfo`. Needs the extra `hf`."""
        return build_dataset_info(self.NAME)


class _VersionedCard(DatasetCard):
    VERSIONS = _CorpusAttribute(lambda corpus: tuple(corpus.versions))
    DEFAULT_VERSION = _manifest_text("default_version")


class AudioCapsCard(_VersionedCard):
    NAME, DEFAULT_SUBSET = "audiocaps", "train"
    SIZE_CATEGORIES = ("10K<n<100K",)
    CAPTIONS_PER_AUDIO: ClassVar = {"train": 1, "val": 5, "test": 5, "train_fixed": 1}


class ClothoCard(_VersionedCard):
    NAME, DEFAULT_SUBSET = "clotho", "dev"
    N_CHANNELS = 1
    CAPTIONS_PER_AUDIO: ClassVar = {
        **dict.fromkeys(("dev", "val", "eval"), 5),
        **dict.fromkeys(("dcase_aac_test", "dcase_aac_analysis", "dcase_t2a_audio"), 0),
        "dcase_t2a_captions": 1,
    }


class MACSCard(DatasetCard):
    NAME, DEFAULT_SUBSET = "macs", "full"
    N_CHANNELS = 2
    MIN_CAPTIONS_PER_AUDIO: ClassVar = {"full": 2}
    MAX_CAPTIONS_PER_AUDIO: ClassVar = {"full": 5}


class _SingleCaptionCard(DatasetCard):
    CAPTIONS_PER_AUDIO = _CorpusAttribute(lambda each: dict.fromkeys(_list_card_subsets(each), 1))


class MusicCapsCard(_SingleCaptionCard):
    NAME, DEFAULT_SUBSET = "musiccaps", "train"
    ANNOTATIONS_CREATORS = ("expert-generated",)


class WavCapsCard(_SingleCaptionCard):
    NAME, DEFAULT_SUBSET = "wavcaps", "audioset_no_audiocaps_v1"
    ANNOTATIONS_CREATORS = ("machine-generated",)
    SIZE_CATEGORIES = ("100K<n<1M",)
    REPO_ID = _CorpusAttribute(lambda each: "/".join(each.manifest["homepage"].split("/")[-2:]))
    DEFAULT_REVISION = _manifest_text("revision")
    SOURCES = _CorpusAttribute(_list_sources)
    # The number of files in the published archives of each source.
    EXPECTED_SIZES: ClassVar = {
        "AudioSet_SL": 108_317,
        "BBC_Sound_Effects": 31_201,
        "FreeSound": 262_300,
        "SoundBible": 1_320,
    }

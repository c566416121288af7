"""Download AudioCaps or read its metadata, without a Dataset. See `common` for the parameters."""

from collections.abc import Iterable
from typing import Any

from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.acquire.youtube import VideoOptions
from aac_datasets.base.environment import PathLike
from aac_datasets.corpora import AudioLayout
from aac_datasets.datasets.audiocaps import AudioCaps, AudioCapsCard
from aac_datasets.datasets.functional.common import Columns, download_subsets, read_metadata_columns

__all__ = [
    "AudioCapsCard",
    "download_audiocaps_dataset",
    "download_audiocaps_datasets",
    "load_audiocaps_dataset",
]


def download_audiocaps_datasets(
    root: PathLike | None = None,
    subsets: str | Iterable[str] = AudioCapsCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    verify_files: bool = False,
    *,
    download_audio: bool = True,
    with_tags: bool = False,
    version: str = "v1",
    **video_options: Any,
) -> None:
    """Download `subsets`. See `AudioCaps` for the options, and `VideoOptions` for the others."""
    videos = VideoOptions(**video_options)
    options = DownloadOptions(download_audio, force, verify_files, videos=videos)
    layout = AudioLayout(videos.sr, videos.audio_format, with_tags)
    download_subsets(AudioCapsCard.NAME, root, subsets, verbose, options, version, layout)


def download_audiocaps_dataset(
    root: PathLike | None = None,
    subset: str = AudioCapsCard.DEFAULT_SUBSET,
    force: bool = False,
    verbose: int = 0,
    verify_files: bool = False,
    **options: Any,
) -> None:
    """Download one `subset`. `options` are those of `download_audiocaps_datasets`."""
    download_audiocaps_datasets(
        root, [subset], force, verbose, verify_files=verify_files, **options
    )


def load_audiocaps_dataset(
    root: PathLike | None = None,
    subset: str = AudioCapsCard.DEFAULT_SUBSET,
    verbose: int = 0,
    *,
    audio_format: str = "flac",
    exclude_removed_audio: bool = True,
    sr: int = 32000,
    with_tags: bool = False,
    version: str = "v1",
) -> tuple[Columns, dict[int, str]]:
    """Return the metadata of `subset` as a dict of lists, and the name of each tag index."""
    dataset = AudioCaps(
        root,
        subset,
        verbose=verbose,
        audio_format=audio_format,
        exclude_removed_audio=exclude_removed_audio,
        sr=sr,
        with_tags=with_tags,
        version=version,
    )
    return read_metadata_columns(dataset, "is_on_disk", "tags"), dataset.index_to_name

"""The base class of the Datasets whose clips are cut from YouTube videos."""

from collections.abc import Sequence
from typing import Unpack

from aac_datasets.acquire.plan import DownloadOptions
from aac_datasets.acquire.youtube import VideoOptions
from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import UsageError
from aac_datasets.corpora import AudioLayout, ClipTable, get_corpus
from aac_datasets.datasets.base import Transform
from aac_datasets.datasets.builder import DatasetConfig, DatasetOptions
from aac_datasets.datasets.corpus import CorpusDataset
from aac_datasets.selection import Selection
from aac_datasets.selection.availability import get_on_disk_mask


class VideoCorpusDataset(CorpusDataset):
    """One subset of a corpus of YouTube clips.

    Videos get deleted, so some clips have no audio; `coverage` counts those that do. See
    `CorpusDataset` for the common parameters, and `VideoOptions` for those of the download.

    Args:
        version: None for the corpus's default version.
        with_tags: Add `tags`, the AudioSet class indices (AudioCaps only).
        exclude_removed_audio: If False, keep the clips without audio, with an empty `audio`.
        sr: The sample rate of the files on disk, in Hz. `target_sr` resamples on reading.
        audio_format: The suffix of the files on disk.
        ytdl_path: The former name of `ytdlp_path`.
    """

    def __init__(
        self,
        root: PathLike | None = None,
        subset: str = "train",
        download: bool = False,
        transform: Transform | None = None,
        verbose: int | None = None,
        force_download: bool = False,
        verify_files: bool = False,
        *,
        version: str | None = None,
        with_tags: bool = False,
        exclude_removed_audio: bool = True,
        sr: int = 32000,
        audio_format: str = "flac",
        download_audio: bool = True,
        audio_duration: float = 10.0,
        audio_n_channels: int = 1,
        max_workers: int | None = 1,
        num_dl_attempts: int = 2,
        clip_timeout: float = VideoOptions.clip_timeout,
        pause: float | None = None,
        retry_unavailable: bool = False,
        ffmpeg_path: PathLike | None = None,
        ytdlp_path: PathLike | None = None,
        ytdl_path: PathLike | None = None,
        ytdlp_opts: Sequence[str] = (),
        **options: Unpack[DatasetOptions],
    ) -> None:
        if with_tags and not get_corpus(self.CARD.NAME).uses_audioset_tags:
            raise UsageError(f"{self.CARD.PRETTY_NAME} has no with_tags. Read audioset_labels.")
        layout = AudioLayout(sr, audio_format, with_tags)
        videos = VideoOptions(
            sr=sr,
            audio_format=audio_format,
            audio_duration=audio_duration,
            audio_n_channels=audio_n_channels,
            max_workers=max_workers,
            num_dl_attempts=num_dl_attempts,
            clip_timeout=clip_timeout,
            pause=pause,
            retry_unavailable=retry_unavailable,
            ffmpeg_path=ffmpeg_path,
            ytdlp_path=ytdlp_path or ytdl_path,
            ytdlp_opts=ytdlp_opts,
        )
        download_options = DownloadOptions(
            download_audio, force_download, verify_files, videos=videos
        )
        self._exclude_removed_audio = exclude_removed_audio
        self._open(
            root, subset, download, transform, verbose, download_options, options, version, layout
        )
        if not with_tags:
            self.column_names = [name for name in self.column_names if name != "tags"]

    @property
    def exclude_removed_audio(self) -> bool:
        return self._exclude_removed_audio

    def _get_missing_policy(
        self, selection: Selection, table: ClipTable, download_audio: bool, config: DatasetConfig
    ) -> dict[str, bool]:
        if not self._exclude_removed_audio:
            return {"keep_missing": True, "missing_is_empty": True}
        # `download_audio=False` also serves users who fill the directory with another tool.
        is_metadata_only = not download_audio and config.embeddings is None
        return {"keep_missing": is_metadata_only and not get_on_disk_mask(selection, table).any()}

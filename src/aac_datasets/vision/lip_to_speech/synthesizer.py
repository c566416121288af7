"""Speech for a video, from a trained run."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import soundfile
import torch
from torch import Tensor

from aac_datasets.audio import Samples
from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import resolve_device
from aac_datasets.base.config import apply_overrides
from aac_datasets.base.environment import PathLike, expand_path, resolve_root
from aac_datasets.base.errors import AudioError, DataError, UsageError, validate_choice
from aac_datasets.base.files import check_output_path, write_atomically
from aac_datasets.corpora import ClipTable
from aac_datasets.features.resampling import iter_windows
from aac_datasets.selection.spec import Spec
from aac_datasets.training import RunFolder
from aac_datasets.training.checkpoints import load_trainable_state, read_weights
from aac_datasets.training.trainer import fork_seeded_rng
from aac_datasets.video import VIDEO_OUTPUT_SUFFIXES, Frame, probe_video, replace_soundtrack
from aac_datasets.vision.lip_to_speech.data import (
    find_speaker_index,
    get_speakers,
    get_video_clips,
    list_file_stems,
    read_videos,
)
from aac_datasets.vision.lip_to_speech.mouth import (
    MIN_SIMILARITY,
    VideoClip,
    iter_crops,
    make_no_face_error,
    match_window,
    measure_similarity,
    track_face,
)
from aac_datasets.vision.lip_to_speech.networks import NETWORKS
from aac_datasets.vision.lip_to_speech.recipe import RUN_KIND, ModelConfig
from aac_datasets.vision.lip_to_speech.spectrogram import (
    MEL_PERIOD,
    PERIOD,
    SAMPLE_RATE,
    VIDEO_PERIOD,
    invert_spectrogram,
)

log = logging.getLogger(__name__)

_WINDOW_PERIODS, _CONTEXT_PERIODS = 12, 4  # of 0.2 s each
WINDOW_SECONDS = 3.2  # their sum: the longest clip that the network reads at once
_MIN_SIMILARITY_AT_KNOWN_SIZE = 0.4
_OUTPUT_GAIN = 0.5  # the targets peak at 1, which an inverted spectrogram may exceed
_OUTPUT_SUFFIXES = (".wav", *VIDEO_OUTPUT_SUFFIXES)


class Synthesizer:
    """The trained network of a run.

    Attributes:
        run: The run.
        speakers: The names that `speaker` accepts. Empty for a model without speaker identity.
        sample_rate: Of the speech, in Hz.
    """

    sample_rate = SAMPLE_RATE

    def __init__(self, run: RunFolder, device: torch.device) -> None:
        self._config = config = apply_overrides(ModelConfig(), run.settings["model"], str(run.path))
        self.run, self.speakers, self._device = run, list(run.facts["speakers"]), device
        with fork_seeded_rng(0):
            self._network = NETWORKS[config.network](config.channels, len(self.speakers))
        load_trainable_state(self._network, read_weights(run.weights_path)[0], run.weights_path)
        self._template = self._network.mean_crop.round().byte().numpy()
        self._network.to(device).eval()

    @classmethod
    def load(cls, run: PathLike, device: str | torch.device = "auto") -> Self:
        """Load the finished `run` onto `device`: "auto" or a torch device."""
        return cls(RunFolder.open(run, RUN_KIND), resolve_device(device))

    def synthesize(
        self,
        video: PathLike,
        *,
        start: float = 0.0,
        duration: float | None = None,
        speaker: str = "",
        cropped: bool | None = None,
    ) -> Samples:
        """Return the (samples,) of speech at 16 kHz, as long as the video. Its audio is not read.

        Args:
            video: A video file, at any frame rate.
            start: Start of a segment, in seconds.
            duration: Maximum length of the segment, in seconds.
            speaker: One of `speakers`. A model without speaker identity ignores it.
            cropped: Whether the video shows only the mouth. None detects it.
        """
        clip = VideoClip(expand_path(video), start, duration)
        return np.concatenate(list(self.iter_speech(clip, speaker, cropped)))

    def iter_speech(
        self, clip: VideoClip, speaker: str = "", cropped: bool | None = None
    ) -> Iterator[Samples]:
        """Yield the result of `synthesize` in blocks, in constant memory."""
        speaker_index = find_speaker_index(self.speakers, speaker, clip)
        frames = self._predict_frames(self._read_crops(clip, cropped), speaker_index)
        return ((_OUTPUT_GAIN * block).clip(-1, 1) for block in invert_spectrogram(frames))

    def _read_crops(self, clip: VideoClip, cropped: bool | None) -> Iterator[Frame]:
        """Crop `clip` as the training clips were, or raise `AudioError` if that is impossible."""
        track, window = track_face(clip, cropped), self._network.window
        if track and self._config.cropped:
            window, similarity = match_window(clip, track, self._template)
            if similarity < MIN_SIMILARITY:
                raise AudioError(
                    f"{self.run.path} was trained on cropped clips, and no part of the face in "
                    f"{clip} is like them (correlation {similarity:.2f}, below {MIN_SIMILARITY}). "
                    "Crop the video as they were, and add --cropped.",
                    "not cropped",
                )
        elif not (track or cropped or self._resembles_training_crops(clip)):
            raise make_no_face_error(
                clip,
                " Nor is it like the mouth crops that the model was trained on; if it is such a "
                "crop, add --cropped.",
            )
        return iter_crops(clip, track, window, self._network.crop_size)

    def _resembles_training_crops(self, clip: VideoClip) -> bool:
        has_known_size = list(probe_video(clip.path).size) in self.run.facts["cropped_sizes"]
        minimum = _MIN_SIMILARITY_AT_KNOWN_SIZE if has_known_size else MIN_SIMILARITY
        return measure_similarity(clip, self._template) >= minimum

    def _predict_frames(self, crops: Iterator[Frame], speaker_index: int) -> Iterator[Tensor]:
        """Yield (frames, 80) blocks on the CPU, from overlapping windows of `crops`."""
        blocks = (torch.tensor(crop)[None] for crop in crops)
        speakers = torch.tensor([speaker_index], device=self._device)
        for window, kept in iter_windows(
            blocks, period=PERIOD, window=_WINDOW_PERIODS, context=_CONTEXT_PERIODS
        ):
            inputs = stack_crops([window]).to(self._device)
            with torch.no_grad(), fork_seeded_rng(0):  # the published decoder is stochastic
                predict_start = partial(self._network, inputs[:, :VIDEO_PERIOD], speakers)
                check_against_cpu(predict_start, self._network, self._device, "synthesis")
                frames = self._network(inputs, speakers)
            yield frames[0, : count_mel_frames(len(window))][kept].cpu()


def synthesize(
    model: PathLike | Synthesizer,
    spec: Spec,
    out: PathLike,
    *,
    speaker: str = "",
    cropped: bool | None = None,
    force: bool = False,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
) -> list[Path]:
    """Write speech for each video of `spec`, and return the files.

    Args:
        model: A run, or a `Synthesizer`.
        spec: A video file, or a SPEC of several. Their audio is not read.
        out: For one video, a `.wav` file; or a `.mp4`, `.mov`, `.mkv` or `.webm` file, for the
            video with its new sound. A name without a suffix is a directory of WAV files.
        speaker: The voice of a model with speaker identity. Default: the column `speaker`.
        cropped: Whether the videos show only the mouth. None detects it.
        force: Replace existing files.
        root: The data root.
        device: Where to load `model`, unless it is a `Synthesizer`.

    Raises:
        DataError: A video cannot be used. The files of the others are written first.
    """
    table = read_videos(spec, resolve_root(root))
    clips, output_paths = get_video_clips(table), _list_output_paths(table, expand_path(out))
    for clip, path in zip(clips, output_paths, strict=True):
        check_output_path(path, force, inputs=[Path(clip.path)])
    synthesizer = model if isinstance(model, Synthesizer) else Synthesizer.load(model, device)
    if speaker and not synthesizer.speakers:
        raise UsageError(f"{synthesizer.run.path} has no speaker identity. Omit --speaker.")
    speakers, failed_clips = [speaker or own for own in get_speakers(table)], []
    for clip, clip_speaker in zip(clips, speakers, strict=True):
        find_speaker_index(synthesizer.speakers, clip_speaker, clip)  # raises before any output
    for clip, clip_speaker, path in zip(clips, speakers, output_paths, strict=True):
        try:
            blocks = synthesizer.iter_speech(clip, clip_speaker, cropped)
            if path.suffix.lower() == ".wav":
                write_speech(path, blocks)
            else:
                replace_soundtrack(clip.path, path, blocks, SAMPLE_RATE)
        except AudioError as error:
            if len(output_paths) == 1:
                raise
            log.warning("%s", error)
            failed_clips.append(clip)
    if failed_clips:
        raise DataError(
            f"{len(failed_clips):,} of {len(output_paths):,} videos cannot be used, such as "
            f"{failed_clips[0]}. The speech of the others is in {out}."
        )
    return output_paths


def write_speech(path: Path, blocks: Iterable[Samples]) -> None:
    """Write consecutive mono 16 kHz `blocks` atomically, as a 16-bit WAV file."""
    with (
        write_atomically(path) as temporary_path,
        soundfile.SoundFile(temporary_path, "w", SAMPLE_RATE, 1, format="WAV") as file,
    ):
        for block in blocks:
            file.write(block)


def stack_crops(clips: Sequence[Tensor]) -> Tensor:
    """Stack (frames, height, width) `clips`, repeating last frames up to a common multiple of 5."""
    indices = torch.arange(-(-max(map(len, clips)) // VIDEO_PERIOD) * VIDEO_PERIOD)
    return torch.stack([clip[indices.clamp(max=len(clip) - 1)] for clip in clips]).float()


def count_mel_frames(video_frame_count: int) -> int:
    """Return the number of Mel frames that last as long as `video_frame_count` frames."""
    return round(video_frame_count * MEL_PERIOD / VIDEO_PERIOD)


def _list_output_paths(table: ClipTable, out: Path) -> list[Path]:
    suffix = out.suffix.lower()
    if not suffix or out.is_dir():
        return [out / f"{stem}.wav" for stem in list_file_stems(table)]
    validate_choice("suffix of --out", suffix, _OUTPUT_SUFFIXES)
    clip, *others = get_video_clips(table)
    if others:
        raise UsageError(f"{table.name} has {len(table):,} clips. Give a directory as --out.")
    if suffix != ".wav" and (clip.start or clip.duration):
        raise UsageError(f"{table.name} is a segment of a video. Give a .wav file as --out.")
    return [out]

"""Transformed excerpts of real clips, made by ffmpeg."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from aac_datasets.audio import read_audio
from benchmarks.overlap_real import RealClip

EXCERPT_SECONDS = 5.0
# Most ESC-10 clips last just 5 s. They lose up to this much, which shifts every analysis frame.
_TRIM_SECONDS = 0.05
_MP3 = "-c:a libmp3lame -b:a 64k"
# File suffix and ffmpeg options. The input is stereo, with the clip as its channels' mean.
TRANSFORMS = {
    "excerpt": ("wav", ""),
    "downmix": ("wav", "-ac 1"),
    "48 kHz": ("wav", "-ar 48000"),
    "16 kHz": ("wav", "-ar 16000"),
    "8 kHz": ("wav", "-ar 8000"),
    "+6 dB, clipping": ("wav", "-af volume=6dB"),
    "-20 dB": ("wav", "-af volume=-20dB"),
    "-40 dB": ("wav", "-af volume=-40dB"),
    "-80 dB, float": ("wav", "-af volume=-80dB -c:a pcm_f32le"),
    "MP3, stereo": ("mp3", _MP3),
    "downmix, 32 kHz, -12 dB, MP3": ("mp3", f"-ac 1 -ar 32000 -af volume=-12dB {_MP3}"),
    "downmix, 16 kHz, -20 dB, MP3": ("mp3", f"-ac 1 -ar 16000 -af volume=-20dB {_MP3}"),
    "downmix, 8 kHz, -6 dB, MP3": ("mp3", f"-ac 1 -ar 8000 -af volume=-6dB {_MP3}"),
}


@dataclass(frozen=True)
class Copy:
    path: Path
    original: RealClip
    start: float
    transform: str


def make_copies(clips: list[RealClip], directory: Path, ffmpeg: str = "ffmpeg") -> list[Copy]:
    """Every transform of a random excerpt of each clip of 5 s or more: one for each 10 s."""
    directory.mkdir(parents=True, exist_ok=True)
    random, copies = np.random.default_rng(0), []
    for clip in clips:
        samples, info = read_audio(clip.path)
        if info.duration < EXCERPT_SECONDS:
            continue
        rate, max_start_seconds = (
            info.sample_rate,
            max(info.duration - EXCERPT_SECONDS, _TRIM_SECONDS),
        )
        for start_frame in random.integers(
            1, int(max_start_seconds * rate), max(1, round(info.duration / 10))
        ):
            mid = samples[0, start_frame : start_frame + int(EXCERPT_SECONDS * rate)]
            side = 0.5 * np.roll(mid, rate // 100)
            source = directory / "stereo.wav"
            soundfile.write(source, np.c_[mid + side, mid - side], rate, "FLOAT")
            command = [ffmpeg, "-nostdin", "-v", "error", "-i", str(source)]
            for name, (suffix, options) in TRANSFORMS.items():
                copies.append(
                    Copy(directory / f"{len(copies)}.{suffix}", clip, start_frame / rate, name)
                )
                command += [*options.split(), str(copies[-1].path)]
            subprocess.run(command, check=True)
            source.unlink()
    return copies

"""The 224-band log-Mel spectrogram of real Clotho audio, against librosa. Both on one core."""

from pathlib import Path

import librosa
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from aac_datasets.audio import read_audio
from aac_datasets.corpora.user_data import read_path
from aac_datasets.features import log_mel, mel_config, resample
from benchmarks.harness import Result, get_real_data_directory, measure_interleaved, measure_seconds

CONFIG = mel_config("convnext")


def run(scratch: Path) -> Result:
    decoded = map(
        read_audio, read_path(get_real_data_directory() / "clotho" / "audio").get_audio_paths()
    )
    clips = [
        resample(torch.from_numpy(samples[0]), info.sample_rate, CONFIG.sample_rate)
        for samples, info in decoded
    ]
    # Once, as a careful user would: `librosa.feature.melspectrogram` makes them on every call.
    filters = librosa.filters.mel(
        sr=CONFIG.sample_rate,
        n_fft=CONFIG.n_fft,
        n_mels=CONFIG.n_mels,
        fmin=CONFIG.f_min,
        fmax=CONFIG.f_max,
    )

    def compute_ours(clip: torch.Tensor) -> np.ndarray:
        return log_mel(clip, CONFIG).numpy()

    def compute_peer(clip: torch.Tensor) -> np.ndarray:
        spectrum = librosa.stft(
            clip.numpy(), n_fft=CONFIG.n_fft, hop_length=CONFIG.hop_length, pad_mode="reflect"
        )
        return librosa.power_to_db(filters @ np.abs(spectrum) ** 2, top_db=None).T

    def measure_milliseconds(side) -> float:
        return 1000 * measure_seconds(lambda: [side(clip).shape for clip in clips]) / len(clips)

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        with threadpool_limits(1):
            difference = max(
                float(np.abs(compute_ours(clip) - compute_peer(clip)).max()) for clip in clips
            )
            medians = measure_interleaved(
                lambda: measure_milliseconds(compute_ours),
                lambda: measure_milliseconds(compute_peer),
                rounds=7,
            )
    finally:
        torch.set_num_threads(threads)
    details = {"clips": len(clips), "largest_difference_db": round(difference, 4)}
    return Result(*medians, "ms per clip", details=details)

"""Long recordings concatenated from EmoDB utterances, with arousal constructed from their labels.

These are not human ratings. The value is constant in an utterance, and linear across a pause.
"""

from itertools import pairwise

import numpy as np
import soundfile

from aac_datasets.base.tables import write_csv

CONSTRUCTED_AROUSAL = {"W": 0.8, "F": 0.5, "N": -0.1, "T": -0.6}  # anger, joy, neutral, sadness
SPEAKERS = {"train": "03 08 09 10 11", "val": "12 13", "test": "14 15 16"}  # in id order
_SAMPLE_RATE = 16_000


def write_emodb_corpus(emodb_directory, output_directory, orders=3, splits=tuple(SPEAKERS)):
    """Write `orders` recordings per speaker, each a permutation of all their utterances."""
    (output_directory / "audio").mkdir(parents=True)
    split_rows = []
    for split in splits:
        for speaker in SPEAKERS[split].split():
            utterances = sorted((emodb_directory / "wav").glob(f"{speaker}*.flac"))
            for order in range(orders):
                name, rng = f"{speaker}-{order}", np.random.default_rng([int(speaker), order])
                _write_recording(
                    emodb_directory, rng.permutation(utterances), rng, output_directory, name
                )
                split_rows.append((name, split, speaker))
    write_csv(output_directory / "splits.csv", ("name", "split", "speaker"), split_rows)
    return output_directory


def _write_recording(emodb_directory, utterances, rng, output_directory, name):
    chunks, segments, knots = [], [], []
    for path in utterances:
        # Low-level noise: digital silence would make the pauses trivial to detect.
        chunks.append(rng.normal(0, 1e-3, int(rng.uniform(0.3, 1.2) * _SAMPLE_RATE)))
        start = sum(map(len, chunks)) / _SAMPLE_RATE
        chunks.append(soundfile.read(path)[0])
        end, value = sum(map(len, chunks)) / _SAMPLE_RATE, CONSTRUCTED_AROUSAL[path.stem[5]]
        knots += [(start, value), (end, value)]
        utterance_segments = _read_segments(emodb_directory / "silb" / f"{path.stem}.silb")
        segments += [
            (start + first, start + last, text) for first, last, text in utterance_segments
        ]
    soundfile.write(
        output_directory / "audio" / f"{name}.wav", np.concatenate(chunks), _SAMPLE_RATE
    )
    write_csv(output_directory / "transcripts" / f"{name}.csv", ("start", "end", "text"), segments)
    times = np.arange(0, end, 0.04).round(2)
    ratings = np.column_stack([times, np.interp(times, *zip(*knots, strict=True)).round(4)])
    write_csv(output_directory / "ratings" / f"{name}.csv", ("time", "arousal"), ratings.tolist())


def _read_segments(path):
    """Merge adjacent syllables. A label without letters starts a pause or ends the sentence."""
    labels = [line.split() for line in path.read_text("latin-1").splitlines() if line.strip()]
    segments = []
    for (start, syllable, *_), (end, *_) in pairwise(labels):
        if not any(map(str.isalpha, syllable)):
            continue
        if segments and segments[-1][1] == float(start):
            segments[-1][1:] = float(end), f"{segments[-1][2]} {syllable}"
        else:
            segments.append([float(start), float(end), syllable])
    return segments

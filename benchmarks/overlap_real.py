"""The real clips, split by source recording, and functions that fingerprint them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aac_datasets.audio import AUDIO_SUFFIXES, Audio, AudioInfo, downmix, read_audio, resample
from aac_datasets.corpora.table import USER_CORPUS, ClipTable, build_clip_columns
from aac_datasets.overlap.fingerprint import fingerprint_audio
from aac_datasets.overlap.pipeline import Fingerprints, fingerprint_clips
from aac_datasets.overlap.settings import Fingerprint
from aac_datasets.overlap.store import FingerprintStore
from tests.support.sounds import SAMPLE_RATE

# From a file's path: its recording, its class or speaker, and the group that is held out.
_LAYOUTS = {
    "esc10": lambda p: (p.stem.split("-")[1], p.parent.name, p.stem[0]),
    "clotho": lambda p: (p.stem, "", p.parent.name),
    "librispeech": lambda p: (p.stem, p.stem.split("-")[0], p.stem.split("-")[0]),
    "emodb": lambda p: (p.stem, p.stem[:2], p.stem[:2]),
    "fsdd": lambda p: (p.stem, p.stem.split("_")[1], p.stem.split("_")[1]),
}


@dataclass(frozen=True)
class RealClip:
    path: Path
    corpus: str
    recording: str  # takes of one recording may truly overlap
    kind: str  # an ESC-10 class or a speaker
    held_out: bool  # no setting or threshold was chosen on these


def list_real_clips(data: Path) -> list[RealClip]:
    """Held out: ESC-10 folds 3 and 4, Clotho's validation clips, and every second speaker."""
    clips = []
    for corpus, layout in _LAYOUTS.items():
        paths = sorted(p for p in (data / corpus).rglob("*") if p.suffix in AUDIO_SUFFIXES)
        units = sorted({layout(path)[2] for path in paths})
        held_out = units[2:] if corpus == "esc10" else units[1::2]
        for path in paths:
            recording, kind, unit = layout(path)
            clips.append(RealClip(path, corpus, recording, kind, unit in held_out))
    return clips


def read_mono(path: Path) -> np.ndarray:
    samples, info = read_audio(path)
    return resample(downmix(samples), info.sample_rate, SAMPLE_RATE)[0]


def fingerprint_files(paths: Iterable[Path], store: Path, workers=None) -> Fingerprints:
    columns = build_clip_columns(USER_CORPUS, USER_CORPUS, "", [str(path) for path in paths])
    return fingerprint_clips(ClipTable(USER_CORPUS, "clips", Path(), (columns,)), store, workers)


def fingerprint_samples(samples: np.ndarray) -> Fingerprint:
    """Return the fingerprint of `samples` after rounding them to 16 bits."""
    rounded = (np.rint(samples * 2**15) / 2**15).astype(np.float32)
    return fingerprint_audio(
        [Audio(rounded[None], AudioInfo(SAMPLE_RATE, len(samples), 1, 16, "PCM_S"))]
    )


def store_by_index(fingerprints: Iterable[Fingerprint], directory: Path) -> Fingerprints:
    store, count = FingerprintStore(directory), 0
    for count, fingerprint in enumerate(fingerprints, 1):
        store.add(str(count - 1), fingerprint)
    store.flush()
    return load_by_index(directory, count)


def load_by_index(directory: Path, count: int) -> Fingerprints:
    store = FingerprintStore(directory)
    return Fingerprints({row: store.get_entry(str(row)) for row in range(count)})

"""Find the clips of a table whose files are missing or corrupt."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aac_datasets.audio import verify_audio
from aac_datasets.base.environment import get_cache_directory, get_cpu_count
from aac_datasets.base.errors import AudioError
from aac_datasets.base.files import get_file_signature, write_atomically
from aac_datasets.base.parallel import map_parallel
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.media import IMAGES

_MIN_FILES_TO_CACHE = 1000  # fewer are validated in a fraction of a second
_MIN_FILES_FOR_PROGRESS_BAR = 5000


def find_invalid_clips(
    table: ClipTable,
    *,
    thorough: bool,
    num_workers: int | None = None,
    sample_rate: int | None = None,
) -> dict[int, AudioError]:
    """Return the error of each missing or invalid clip, by ascending row index.

    Args:
        table: The clips to validate.
        thorough: If True, decode every sample. If False, decode the header and the last frame, and
            skip the files that are unchanged since they last passed.
        num_workers: Number of threads. The default is one for each core.
        sample_rate: The expected rate in Hz. None accepts any rate.
    """
    paths = table.get_audio_paths()
    signatures = map(get_file_signature, paths)
    hashes = np.array([(hash(s) or 1) if s else 0 for s in signatures], np.int64)  # 0 if missing
    errors = {
        int(row): AudioError(f"{paths[row]} is missing.", "missing")
        for row in np.flatnonzero(hashes == 0)
    }
    cache_path = _get_cache_path(paths[0]) if len(paths) >= _MIN_FILES_TO_CACHE else None
    valid_hashes = _read_valid_hashes(cache_path)
    needs_decoding = (hashes != 0) if thorough else (hashes != 0) & ~np.isin(hashes, valid_hashes)
    rows = np.flatnonzero(needs_decoding).tolist()
    is_downloaded = not table.is_user_data

    def validate_row(row: int) -> None:
        try:
            if IMAGES.matches(paths[row]):
                from aac_datasets.images import read_image

                read_image(paths[row], min_size=1)
                return
            info = verify_audio(paths[row], thorough=thorough, must_be_finalized=is_downloaded)
            if sample_rate and info.sample_rate != sample_rate:
                errors[row] = make_sample_rate_error(paths[row], info.sample_rate, sample_rate)
        except AudioError as error:
            errors[row] = error.with_traceback(None)

    show_progress = bool(rows) and (thorough or len(rows) >= _MIN_FILES_FOR_PROGRESS_BAR)
    description = f"Checking {table.name}" if show_progress else None
    map_parallel(validate_row, rows, num_workers or get_cpu_count(), description)
    if cache_path and rows:
        with suppress(OSError), write_atomically(cache_path) as temporary:
            valid_hashes = np.setdiff1d(np.union1d(valid_hashes, hashes), hashes[list(errors)])
            temporary.write_bytes(valid_hashes.tobytes())
    return dict(sorted(errors.items()))


def make_sample_rate_error(path: str, actual: int, expected: int) -> AudioError:
    """Return the error for a clip at `actual` Hz in a corpus at `expected` Hz."""
    return AudioError(
        f"{path} is at {actual} Hz, but the dataset is at {expected} Hz. Pass "
        f"target_sr={expected} to resample it, or run aac-datasets-check with --repair.",
        "wrong rate",
    )


def _get_cache_path(audio_path: str) -> Path:
    """Return the file of signature hashes of valid clips, for the directory of `audio_path`.

    Without it, each `download=True` would open up to 400,000 files.
    """
    directory = os.fsencode(Path(audio_path).parent.resolve())
    return get_cache_directory() / "whole-files" / hashlib.sha256(directory).hexdigest()[:32]


def _read_valid_hashes(cache_path: Path | None) -> NDArray[np.int64]:
    if cache_path:
        with suppress(OSError, ValueError):
            return np.frombuffer(cache_path.read_bytes(), dtype=np.int64)
    return np.empty(0, dtype=np.int64)

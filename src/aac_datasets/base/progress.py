"""Progress bars and log output. Both go to stderr, and the log level controls both."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from aac_datasets.base.terminal import escape_field, escape_text

_PACKAGE_LOGGER = logging.getLogger("aac_datasets")


def create_progress_bar(
    description: str, total: float | None, unit: str = "clip", show: bool = True
) -> "tqdm[Any]":
    """Return a tqdm bar, which is disabled unless `show` is True and INFO logging is enabled.

    `total` is None if unknown. The `unit` "B" gets SI prefixes.
    """
    return tqdm(
        desc=escape_field(description),
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        disable=not (show and _PACKAGE_LOGGER.isEnabledFor(logging.INFO)),
        mininterval=0.1 if sys.stderr.isatty() else 30,  # seconds; keeps log files short
        maxinterval=60,
        dynamic_ncols=True,
    )


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with a decimal prefix, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 1000:
            return f"{byte_count:.{0 if unit == 'B' else 1}f} {unit}"
        byte_count /= 1000
    return f"{byte_count:.2f} TB"


class _TqdmHandler(logging.Handler):
    """Writes log records above the progress bars, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(escape_text(self.format(record)), file=sys.stderr)


@contextmanager
def set_verbosity(verbose: int) -> Iterator[None]:
    """Log progress (`verbose` 1) or debug messages (2) in the block. 0 changes nothing."""
    if verbose <= 0:
        yield
        return
    previous_level, handler = _PACKAGE_LOGGER.level, _TqdmHandler()
    _PACKAGE_LOGGER.setLevel(logging.INFO if verbose == 1 else logging.DEBUG)
    if not _PACKAGE_LOGGER.hasHandlers():
        _PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.removeHandler(handler)
        _PACKAGE_LOGGER.setLevel(previous_level)

"""Clotho's real captions, with noise of each clip's real length in place of its embedding."""

from pathlib import Path

import torch

from aac_datasets.selection import parse_spec, read_selection
from benchmarks.harness import get_real_data_directory
from tests.support.real_data import copy_metadata


def read_clotho_shapes(scratch: Path, subset: str) -> tuple[list[int], list[list[str]], list[str]]:
    """Return frame counts and captions of the clips of known duration, and all captions."""
    table = read_selection(
        parse_spec(f"clotho:{subset}", copy_metadata(get_real_data_directory(), scratch))
    )
    captions = table.values("captions")
    durations = {row: seconds for row, seconds in enumerate(table.values("duration")) if seconds}
    lengths = [(int(seconds * 100) + 9) // 32 for seconds in durations.values()]
    return (
        lengths,
        [captions[row] for row in durations],
        [text for clip_captions in captions for text in clip_captions],
    )


def make_noise_frames(lengths: list[int]) -> list[torch.Tensor]:
    """Return (length, 768) noise. Each clip has a different mean, so that captions differ."""
    return [torch.randn(length, 768) + 2 * torch.randn(768) for length in lengths]

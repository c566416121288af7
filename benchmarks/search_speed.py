"""Seconds to answer a query among 400,000 indexed clips, with the default retrieval model.

The clips are empty files, and their stored vectors are random: neither affects the time of a
search. The target is the baseline.
"""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from aac_datasets import Retriever, train
from aac_datasets.retrieval import index as index_module
from aac_datasets.retrieval.vectors import ClipVectors
from benchmarks.harness import Result, measure_seconds
from tests.support.retrieval import get_training_options

CLIP_COUNT, CLIPS_PER_DIRECTORY = 400_000, 1000
TARGET_SECONDS = 1.0
QUERIES = [f"{sound} is heard in the distance" for sound in ("rain", "a dog", "a bell", "music")]
IMPORTS = "import os, torch; os._exit(0)"


def write_index(retriever: Retriever, directory: Path) -> None:
    for first in range(0, CLIP_COUNT, CLIPS_PER_DIRECTORY):
        (directory / str(first)).mkdir(parents=True)
        for number in range(first, first + CLIPS_PER_DIRECTORY):
            open(f"{directory}/{first}/{number}.wav", "wb").close()  # noqa: PTH123

    def create_vectors(clips: list[torch.Tensor]) -> ClipVectors:
        vectors = torch.nn.functional.normalize(torch.rand(len(clips), retriever.model.dim))
        return ClipVectors(vectors, torch.rand(len(clips)))

    frames = ((row, [0]) for row in range(CLIP_COUNT))
    with (
        mock.patch.object(index_module, "iter_clip_frames", return_value=frames),
        mock.patch.object(retriever.model, "embed_clips", create_vectors),
    ):
        retriever.index(directory)


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def run(scratch: Path) -> Result:
    run_directory, clips, indexes = scratch / "run", scratch / "clips", scratch / "indexes"
    train(run_directory, **get_training_options(scratch) | {"settings": {"epochs": 1}})
    retriever = Retriever.load(run_directory, device="cpu", index_directory=indexes)
    write_index(retriever, clips)
    start = time.perf_counter()
    index = retriever.index(clips)
    details = {"clips": len(index), "checking_files": time.perf_counter() - start}
    details["first_query"], *seconds = (
        measure_seconds(partial(index.search, q)) for q in QUERIES * 2
    )
    retriever.index(few_clips := scratch / "test")
    command = "-m", "aac_datasets", "search", "--model", run_directory, "--index", indexes
    for name, spec in {"command": clips, "command_for_15_clips": few_clips}.items():
        details[name] = measure_seconds(partial(run_python, *command, spec, "--query", QUERIES[0]))
    details["torch_import"] = measure_seconds(partial(run_python, "-c", IMPORTS))
    return Result(statistics.median(seconds), TARGET_SECONDS, "s", False, details, has_peer=False)

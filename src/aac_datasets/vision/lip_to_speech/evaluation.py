"""Score a model's own speech against the videos' recordings."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aac_datasets.base.environment import PathLike, check_extra_installed, expand_path, resolve_root
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import check_output_directory
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.base.tables import write_csv
from aac_datasets.corpora import ClipTable
from aac_datasets.corpora.grid import is_sentence
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.metrics.bootstrap import PooledScore, compute_intervals
from aac_datasets.metrics.speech_quality import (
    MCD_FORMULA,
    PESQ_VARIANT,
    SPEECH_QUALITY_METRICS,
    score_speech,
)
from aac_datasets.metrics.wer import count_word_errors, normalize_text
from aac_datasets.overlap.leakage import ClipList
from aac_datasets.recipes.caveats import find_run_overlap
from aac_datasets.selection.spec import Spec
from aac_datasets.video import read_soundtrack
from aac_datasets.vision.lip_to_speech.data import (
    get_speakers,
    get_texts,
    get_video_clips,
    list_file_stems,
    read_videos,
    split_long_clips,
)
from aac_datasets.vision.lip_to_speech.recognizer import RECOGNIZER_NAME, GridRecognizer
from aac_datasets.vision.lip_to_speech.spectrogram import SAMPLE_RATE
from aac_datasets.vision.lip_to_speech.synthesizer import Synthesizer, write_speech

MAX_SCORED_SECONDS = 10  # PESQ is designed for single utterances

_METRICS = (*SPEECH_QUALITY_METRICS, "wer", "recordings_wer")
_COLUMNS = (
    *("file_name", "video", "audio_reference", "audio_predicted", "reference", "transcription"),
    *(*_METRICS, "errors", "words"),
)
_METHODS = {"pesq": PESQ_VARIANT, "mcd": MCD_FORMULA, "wer": RECOGNIZER_NAME}


@dataclass(frozen=True)
class Evaluation:
    """The scores of a model on one set.

    Attributes:
        rows: For each clip, its name, texts and scores. An undefined score is NaN.
        scores: The mean of each metric, `intervals` (95%, by bootstrap), `methods` and `clips`.
        caveats: Why a score may be too optimistic, or omits clips.
    """

    rows: list[dict[str, Any]]
    scores: dict[str, Any]
    caveats: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the scores and the caveats, as `--json` prints them."""
        return self.scores | {"caveats": self.caveats}

    def write_per_clip(self, path: Path) -> None:
        """Write `rows` as a CSV file, in which an undefined score is an empty cell."""
        cells = ([row.get(name, "") for name in _COLUMNS] for row in self.rows)
        write_csv(path, _COLUMNS, (["" if c != c else c for c in row] for row in cells))


def evaluate(
    model: PathLike | Synthesizer,
    spec: Spec,
    *,
    out: PathLike | None = None,
    cropped: bool | None = None,
    shuffle_videos: bool = False,
    root: PathLike | None = None,
    device: str | torch.device = "auto",
) -> Evaluation:
    """Synthesize each video of `spec`, and compare the speech with the video's own audio.

    Args:
        model: A run, or a `Synthesizer`.
        spec: Videos with sound. WER covers those whose text is a GRID sentence.
        out: A new directory for `results.csv`, and each clip's speech and recording.
        cropped: Whether the videos show only the mouth. None detects it.
        shuffle_videos: Compare each recording with the speech of another video: the scores that
            the model earns without reading the lips.
        root: The data root.
        device: Where to load `model`, unless it is a `Synthesizer`.
    """
    check_scorers_installed()
    output_directory = None if out is None else expand_path(out)
    if output_directory:
        check_output_directory(output_directory, "a new directory")
    root = resolve_root(root)
    table = split_long_clips(read_videos(spec, root), MAX_SCORED_SECONDS)
    synthesizer = model if isinstance(model, Synthesizer) else Synthesizer.load(model, device)
    audio_directory = output_directory and output_directory / "audio"
    try:
        evaluation = evaluate_videos(synthesizer, table, audio_directory, cropped, shuffle_videos)
    except BaseException:
        if audio_directory:  # this call created it, and it would block the next one
            shutil.rmtree(audio_directory, ignore_errors=True)
        raise
    if output_directory:
        evaluation.write_per_clip(output_directory / "results.csv")
    overlap = find_run_overlap(synthesizer.run, ClipList.from_table(table, root).attach_hashes())
    return replace(evaluation, caveats=overlap.list_caveats() + evaluation.caveats)


def check_scorers_installed() -> None:
    """Raise an error that names the extra to install if a metric's package is missing."""
    check_extra_installed("vision", "Scoring speech", "pystoi", "pesq", "pocketsphinx", "jiwer")


def evaluate_videos(
    synthesizer: Synthesizer,
    table: ClipTable,
    audio_directory: Path | None,
    cropped: bool | None,
    shuffle_videos: bool = False,
) -> Evaluation:
    """As `evaluate`, without the leakage check. Paths are relative to `audio_directory.parent`."""
    clips, speakers, texts = get_video_clips(table), get_speakers(table), get_texts(table)
    sources = _draw_derangement(len(clips)) if shuffle_videos else range(len(clips))
    names, stems = get_clip_names(table), list_file_stems(table)
    recognizer, rows = GridRecognizer(), []
    with create_progress_bar(f"Scoring {table.name}", len(clips), "clip") as bar:
        for index, (clip, source) in enumerate(zip(clips, sources, strict=True)):
            recording = read_soundtrack(clip.path, SAMPLE_RATE, clip.start, clip.duration)
            blocks = synthesizer.iter_speech(clips[source], speakers[index], cropped)
            speech = np.concatenate(list(blocks))
            row: dict[str, Any] = dict.fromkeys(_METRICS, math.nan) | score_speech(
                recording, speech
            )
            row |= {"file_name": names[index], "reference": texts[index], "errors": 0, "words": 0}
            row["video"] = str(Path(clips[source].path).absolute())
            if is_sentence(sentence := normalize_text(texts[index])):
                transcriptions = list(map(recognizer.transcribe, (speech, recording)))
                errors, words = count_word_errors([sentence] * 2, transcriptions).T
                row |= {
                    "transcription": transcriptions[0],
                    "errors": int(errors[0]),
                    "words": int(words[0]),
                }
                row["wer"], row["recordings_wer"] = (100 * errors / words).tolist()
            for role, samples in {"reference": recording, "predicted": speech}.items():
                if audio_directory:
                    file_name = f"{stems[index]}.{role}.wav"
                    write_speech(audio_directory / file_name, [samples])
                    row[f"audio_{role}"] = f"{audio_directory.name}/{file_name}"
            rows.append(row)
            bar.update()
    scores, caveats = _average_scores(rows)
    if shuffle_videos:
        caveats.insert(0, "A control: each recording is compared with another video's speech.")
    return Evaluation(rows, scores | {"clip_list_hash": table.compute_clip_list_hash()}, caveats)


def _draw_derangement(count: int) -> Sequence[int]:
    """Return a fixed random permutation in which no index keeps its position."""
    if count < 2:
        raise UsageError("--shuffle-videos needs two or more clips.")
    order = np.random.default_rng(0).permutation(count)
    return list(np.roll(order, 1)[order.argsort()])


def _average_scores(rows: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """Every GRID sentence has six words, so the mean of `wer` is the pooled rate."""
    pooled, caveats = {}, []
    for name in _METRICS:
        values = np.array([row[name] for row in rows])
        if (is_defined := ~np.isnan(values)).any():
            pooled[name] = PooledScore.mean(values[is_defined])
        if not is_defined.all() and name != "recordings_wer":
            cause = (
                "text is no GRID sentence" if name == "wer" else "recording has too little speech"
            )
            caveats.append(
                f"{name.upper()} omits {(~is_defined).sum():,} of {len(rows):,} clips, "
                f"whose {cause}."
            )
    scores: dict[str, Any] = {name: score.total for name, score in pooled.items()}
    scores["intervals"] = {
        name: list(compute_intervals({name: score})[name]) for name, score in pooled.items()
    }
    methods = {name: text for name, text in _METHODS.items() if name in pooled}
    return scores | {"methods": methods, "clips": len(rows)}, caveats

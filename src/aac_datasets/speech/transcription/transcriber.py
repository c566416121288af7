"""Transcribe audio of any length, and evaluate a model's word error rate on a test set."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np
import torch
from numpy.typing import NDArray

from aac_datasets.audio import Samples
from aac_datasets.backends.device import resolve_device
from aac_datasets.base.config import apply_overrides
from aac_datasets.base.environment import PathLike, check_extra_installed, expand_path
from aac_datasets.base.errors import AudioError, UsageError
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.base.tables import write_csv
from aac_datasets.metrics.bootstrap import PooledScore, compute_intervals
from aac_datasets.metrics.tokenization import describe_splitting, detect_unspaced_scripts
from aac_datasets.metrics.wer import compute_pooled_wer, count_word_errors
from aac_datasets.overlap.leakage import ClipList, find_seen_clips
from aac_datasets.speech.transcription.config import TranscriptionConfig
from aac_datasets.speech.transcription.data import AudioClip, UtteranceSet
from aac_datasets.speech.transcription.decoding import WhisperGenerator, check_whisper_device
from aac_datasets.speech.transcription.model import SAMPLE_RATE, PretrainedWhisper
from aac_datasets.training import Ranks
from aac_datasets.training.results import read_training_clips
from aac_datasets.training.run_directory import RunFolder, is_run_directory

log = logging.getLogger(__name__)

RUN_KIND = "transcription"
MODEL_DIRECTORY = "model"  # in a run: the final model, in transformers' format
_BATCH_SIZE = 16
_PER_CLIP_COLUMNS = "file_name audio start end reference transcription errors words wer".split()


class TranscriptionResult(NamedTuple):
    texts: list[str]
    language_counts: Counter[str]  # number of clips decoded in each language


class Transcriber:
    """Converts audio files to text. Create one with `load`.

    Args:
        whisper: The model, on its device.
        language: A Whisper language code, or None to detect each clip's language.
        beam: The beam size.
    """

    def __init__(self, whisper: PretrainedWhisper, language: str | None, beam: int) -> None:
        if language is not None:
            whisper.build_prompt(language)  # validates it
        self.whisper, self.language = whisper, language
        self.beam = apply_overrides(TranscriptionConfig(), {"beam": beam}, "Transcriber").beam

    @classmethod
    def load(
        cls,
        model: PathLike,
        *,
        language: str | None = None,
        beam: int | None = None,
        device: str | torch.device = "auto",
    ) -> Self:
        """Load a model for inference.

        Args:
            model: A run, a Whisper model's Hub id, or a directory in transformers' format.
            language: A Whisper language code. The default is the language of the run or of a
                fine-tuned model. Without one, it is detected for each clip.
            beam: The beam size. The default is the run's, else 5.
            device: "auto" or a torch device.
        """
        name, device = os.fspath(model), resolve_device(device)
        default_beam = TranscriptionConfig.beam
        if is_run_directory(expand_path(name)) or any(expand_path(name).glob("*/run.json")):
            run = RunFolder.open(name, RUN_KIND)
            name = _get_model_name(run)
            language, default_beam = language or run.settings["language"], run.settings["beam"]
        whisper = PretrainedWhisper(name)
        whisper.model.to(device)
        language = language or whisper.default_language
        return cls(whisper, language, default_beam if beam is None else beam)

    @overload
    def transcribe(self, files: PathLike) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def transcribe(self, files: Iterable[PathLike]) -> list[str]: ...
    def transcribe(self, files: PathLike | Iterable[PathLike]) -> str | list[str]:
        """Return the text of one audio file, or a list of texts if `files` is an iterable."""
        if isinstance(files, str | os.PathLike):
            return self.transcribe([files])[0]
        return self.transcribe_clips([AudioClip(str(expand_path(file))) for file in files]).texts

    def transcribe_clips(
        self,
        clips: Sequence[AudioClip],
        errors: dict[int, str] | None = None,
        show_progress: bool = True,
    ) -> TranscriptionResult:
        """Transcribe each clip in chunks of up to the model's window.

        Args:
            clips: Files or segments.
            errors: If given, an unreadable clip adds its message by index instead of raising.
            show_progress: Whether to show a progress bar.
        """
        chunk_texts: list[list[str]] = [[] for _ in clips]
        clip_languages: dict[int, str] = {}  # detected on a clip's first chunk
        whisper, chunks = self.whisper, self._iter_chunks(clips, errors)
        whisper.model.eval()
        check_whisper_device(whisper)
        with (
            torch.no_grad(),
            create_progress_bar("Transcribing", len(clips), show=show_progress) as bar,
        ):
            while batch := list(islice(chunks, _BATCH_SIZE)):
                indices, waveforms = zip(*batch, strict=True)
                encoder_states = whisper.encode(whisper.compute_features(waveforms))
                generator = WhisperGenerator(whisper, encoder_states)
                languages = [
                    clip_languages.setdefault(index, self.language or detected)
                    for index, detected in zip(indices, generator.detect_languages(), strict=True)
                ]
                durations = [len(waveform) / SAMPLE_RATE for waveform in waveforms]
                texts = generator.generate(languages, durations, self.beam)
                for index, text in zip(indices, texts, strict=True):
                    chunk_texts[index].append(text)
                bar.update(indices[-1] + 1 - bar.n)
        texts = [" ".join(filter(None, parts)) for parts in chunk_texts]
        return TranscriptionResult(texts, Counter(clip_languages.values()))

    def _iter_chunks(
        self, clips: Sequence[AudioClip], errors: dict[int, str] | None
    ) -> Iterator[tuple[int, Samples]]:
        for index, clip in enumerate(clips):
            try:
                for chunk in clip.iter_chunks(self.whisper.window_seconds):
                    if chunk.any():  # Whisper hallucinates on digital silence
                        yield index, chunk
            except (AudioError, UsageError) as error:
                if errors is None:
                    raise
                log.warning("Skipped: %s", error)
                errors[index] = str(error)


@dataclass(frozen=True)
class Evaluation:
    """A model's transcriptions of a test set, and their errors.

    Attributes:
        counts: (clips, 2): word errors and reference words.
        caveats: Why the score may be too optimistic.
    """

    utterances: UtteranceSet
    transcriptions: list[str]
    counts: NDArray[np.int64]
    caveats: Sequence[str] = ()

    @property
    def wer(self) -> float:
        """The word error rate, in percent."""
        return compute_pooled_wer(self.counts)

    def to_dict(self) -> dict[str, Any]:
        """Return the scores, as `--json` prints them."""
        errors, words = self.counts.T
        scripts = detect_unspaced_scripts(self.utterances.texts)
        return {
            "wer": self.wer,
            "intervals": compute_intervals({"wer": PooledScore.ratio(100 * errors, words)}),
            "errors": int(errors.sum()),
            "words": int(words.sum()),
            "clips": len(errors),
            **({"tokenization": describe_splitting(scripts)} if scripts else {}),
            **({"caveats": list(self.caveats)} if self.caveats else {}),
        }

    def write_per_clip(self, path: Path) -> None:
        """Write a CSV with each clip's reference, transcription and errors to `path`."""
        names, items = self.utterances.table.values("fname"), self.utterances.items
        rows = []
        for name, item, text, (errors, words) in zip(
            names, items, self.transcriptions, self.counts.tolist(), strict=True
        ):
            audio, start = Path(item.clip.path).absolute(), item.clip.start
            end, wer = round(start + item.duration, 6), 100 * errors / words if words else ""
            rows.append([name, audio, start, end, item.text, text, errors, words, wer])
        write_csv(path, _PER_CLIP_COLUMNS, rows)


def evaluate(
    model: PathLike | Transcriber,
    spec: PathLike,
    *,
    root: PathLike | None = None,
    language: str | None = None,
    beam: int | None = None,
    device: str | torch.device = "auto",
) -> Evaluation:
    """Transcribe a set, and score the result against its transcripts.

    If a run's model was trained on any of the clips, the result has a caveat.

    Args:
        model: A `Transcriber`, or anything that `Transcriber.load` accepts.
        spec: `librispeech:SUBSET`, `flickr8k:SUBSET`, or a CSV with transcripts.
        root: The data root.
        language: Overrides the model's language.
        beam: Overrides the model's beam size.
        device: Where to load `model`, unless it is a `Transcriber`.
    """
    check_extra_installed("speech", "Transcription", "transformers", "jiwer")
    utterances = UtteranceSet.read(spec, root)
    if not isinstance(model, Transcriber):
        model = Transcriber.load(model, language=language, beam=beam, device=device)
    beam = model.beam if beam is None else beam
    transcriber = Transcriber(model.whisper, language or model.language, beam)
    name = model.whisper.name
    caveats = get_model_caveats(name, read_model_clips(name, utterances.root), utterances)
    return replace(evaluate_utterances(transcriber, utterances, Ranks()), caveats=caveats)


def evaluate_utterances(
    transcriber: Transcriber, utterances: UtteranceSet, ranks: Ranks
) -> Evaluation:
    """Transcribe a slice of `utterances` on each of `ranks`, and score all of them."""
    items = utterances.items
    clips = [item.clip for item in items[ranks.get_rank_slice(len(items))]]
    results = ranks.gather(transcriber.transcribe_clips(clips, show_progress=ranks.is_rank_zero))
    texts = [text for result in results for text in result.texts]
    counts = sum((result.language_counts for result in results), Counter[str]())
    language = transcriber.language or max(sorted(counts), key=counts.__getitem__, default="en")
    return Evaluation(utterances, texts, count_word_errors(utterances.texts, texts, language))


def read_model_clips(model_name: str, root: Path) -> list[ClipList]:
    """Return the training clips of `model_name` if it is a run's model directory, else []."""
    run = _find_source_run(model_name)
    return read_training_clips(run.path, root) if run else []


def get_model_caveats(
    model_name: str, model_clips: Sequence[ClipList], test_set: UtteranceSet
) -> list[str]:
    """Return caveats on scoring `test_set` with a model that was trained on `model_clips`."""
    run = _find_source_run(model_name)
    if run is None:
        return []
    lists = (replace(each, name=f"{each.name} (--model)") for each in model_clips)
    is_seen, caveats = find_seen_clips(test_set.clip_list, lists)
    digests = {test_set.digest, test_set.size_digest}  # older runs have no clip lists
    is_seen |= not digests.isdisjoint(run.facts["train_clips"])
    if seen_count := is_seen.sum():
        caveats.insert(0, f"--model was trained on {seen_count} of these clips, or their sources.")
    if not digests.isdisjoint(run.facts["val_clips"]):
        caveats.append("This is the validation set that selected the checkpoints of --model.")
    return caveats


def _find_source_run(model_name: str) -> RunFolder | None:
    directory = expand_path(model_name).resolve()
    is_in_run = directory.name == MODEL_DIRECTORY and is_run_directory(directory.parent)
    return RunFolder.open(directory.parent, RUN_KIND) if is_in_run else None


def _get_model_name(run: RunFolder) -> str:
    if not run.facts["trainable_parameters"]:  # the `pretrained` row of `transfer_table`
        return str(run.settings["model"])
    directory = run.weights_path.with_name(MODEL_DIRECTORY)
    if not directory.is_dir():
        raise UsageError(f"{directory} is missing. Run the training command again.")
    return str(directory)

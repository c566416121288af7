"""`Captioner`, the inference API: it captions files, waveforms, SPECs and embeddings."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, overload

import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from aac_datasets.backends.device import resolve_device
from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.errors import UsageError
from aac_datasets.cache import ClipEmbeddings
from aac_datasets.captioner.embedding import ErrorCallback, compute_window_spans
from aac_datasets.captioner.generation import Candidate, CaptionGenerator
from aac_datasets.captioner.inputs import prepare_waveform, resolve_audio_file
from aac_datasets.captioner.job import Caption, CaptionJob, ClipCandidates, is_clip_list
from aac_datasets.captioner.loading import load_ensemble
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.reranking import list_term_names
from aac_datasets.captioner.search import override_search
from aac_datasets.captioner.similarity import DualEncoder
from aac_datasets.encoders import Encoder, reload_encoder
from aac_datasets.selection.spec import Spec

AudioInput = PathLike | Tensor | NDArray[Any]


class Captioner:
    """A captioning model, or an ensemble, with its audio encoder. Create one with `Captioner.load`.

    Args:
        model: The network and its vocabulary. Its decoding settings apply to the ensemble.
        load_encoder: Returns the encoder. It is called once, when audio is first embedded.
        root: The data directory, for corpora and their embedding cache.
        other_models: The other members of an ensemble.
        similarity: Adds audio-text similarity to the scores of `rerank`.
    """

    def __init__(
        self,
        model: Model,
        load_encoder: Callable[[], Encoder],
        root: Path,
        other_models: Sequence[Model] = (),
        similarity: DualEncoder | None = None,
    ) -> None:
        self.model, self._get_encoder, self._root = model, cache(load_encoder), root
        self._other_models, self._similarity = other_models, similarity

    @classmethod
    def load(
        cls,
        name_or_dir: PathLike | Sequence[PathLike],
        *,
        root: PathLike | None = None,
        device: str | torch.device = "auto",
        encoder: str | Encoder | None = None,
        weights: PathLike | None = None,
        search: Mapping[str, Any] | None = None,
        similarity: DualEncoder | None = None,
    ) -> Self:
        """Load a trained or a published model, or an ensemble.

        Args:
            name_or_dir: A run directory, an export, `conette`, `dcase2024`, or the Hub id of an
                export: `[hf:]user/name[@revision]`. An existing path takes precedence over an id.
                A list of these, or a directory of seeds, is an ensemble.
            root: The data directory. Default: `$AAC_DATASETS_ROOT`, else the working directory.
            device: Device of the network and the encoder. `auto` prefers a GPU.
            encoder: The model's encoder or its current name, if the run cannot locate it.
                Any other encoder is rejected.
            weights: A local checkpoint of that encoder.
            search: Overrides of the model's `Search` settings, such as `{"beam": 5}`.
            similarity: A `Retriever`, whose audio-text similarity joins the scores of `rerank`.
                It makes `rerank` the default decoding.
        """
        if isinstance(similarity, str | os.PathLike):
            raise UsageError(f"similarity is a name. Give Retriever.load({str(similarity)!r}).")
        device = resolve_device(device)
        loaded, *others = load_ensemble(name_or_dir, root, weights)
        other_models = [other.model for other in others]
        term_names = list_term_names([loaded.model, *other_models], similarity is not None)
        defaults = {} if similarity is None else {"decoding": "rerank"}
        settings = override_search(loaded.model.search, {**defaults, **(search or {})}, term_names)
        if similarity is not None and settings.decoding != "rerank":
            raise UsageError(
                f"similarity has no effect with the decoding {settings.decoding}. Leave one out."
            )
        model = replace(loaded.model, search=settings)
        for member in (model, *other_models):
            member.move_to(device)
        create = partial(
            cls, model, root=resolve_root(root), other_models=other_models, similarity=similarity
        )
        if encoder is None and weights is None:
            return create(partial(loaded.load_encoder, device))
        instance = reload_encoder(
            model.encoder, encoder=encoder, weights=weights, root=loaded.root, device=device
        )
        return create(lambda: instance)

    @property
    def models(self) -> tuple[Model, ...]:
        """The members of the ensemble, of which `model` is the first."""
        return (self.model, *self._other_models)

    @property
    def tasks(self) -> tuple[str, ...]:
        """The caption styles that all of `models` were trained on."""
        return CaptionGenerator(self.models, self.model.search).tasks

    @property
    def encoder(self) -> Encoder:
        """The audio encoder, which is loaded on first access."""
        return self._get_encoder()

    @overload
    def caption(
        self, audio: AudioInput, sample_rate: int | None = None, *, task: str | None = None
    ) -> str: ...

    @overload
    def caption(
        self,
        audio: list[AudioInput] | tuple[AudioInput, ...] | Dataset[Any] | pd.DataFrame,
        sample_rate: int | None = None,
        *,
        task: str | None = None,
    ) -> list[str]: ...

    def caption(
        self, audio: Any, sample_rate: int | None = None, *, task: str | None = None
    ) -> str | list[str]:
        """Return the caption of one clip, or a list of captions for a list of clips.

        Args:
            audio: A path, a float waveform of shape (samples,) or (channels, samples), or a list
                of these. A clip lasts at most an hour. A Dataset or a DataFrame whose rows are
                distinct clips gives a caption per row.
            sample_rate: Sample rate of the waveforms, in Hz.
            task: One of `tasks`. Default: the model's default task.
        """
        results = self._create_job(task).generate_for_audio(audio, sample_rate)
        texts = [best.text for best, *_ in results]
        return texts if is_clip_list(audio) else texts[0]

    __call__ = caption

    def generate_candidates(
        self,
        audio: Any,
        sample_rate: int | None = None,
        *,
        num_candidates: int,
        task: str | None = None,
    ) -> list[Candidate] | list[list[Candidate]]:
        """As `caption`, with up to `num_candidates` captions for each clip, best first."""
        results = self._create_job(task, num_candidates).generate_for_audio(audio, sample_rate)
        return results if is_clip_list(audio) else results[0]

    def caption_windows(
        self,
        audio: AudioInput,
        window: float,
        sample_rate: int | None = None,
        *,
        task: str | None = None,
    ) -> list[Caption]:
        """Split one recording into consecutive windows, and caption each independently.

        Args:
            audio: A path, or a float waveform of shape (samples,) or (channels, samples).
            window: Window length in seconds, from 0.25 to 3600.
            sample_rate: Sample rate of the waveform, in Hz.
            task: One of `tasks`. Default: the model's default task.
        """
        job = self._create_job(task)
        job.validate_window(window)
        if isinstance(audio, str | os.PathLike):
            files = [resolve_audio_file(audio)]
            results = job.generate_for_windows(files, window)
            return [result.get_best() for result in results]
        samples, rate = prepare_waveform(audio, sample_rate)
        spans = compute_window_spans(samples.shape[-1] / rate, window)
        windows = tuple(
            samples[..., round(start * rate) : round(end * rate)] for start, end in spans
        )
        texts = self.caption(windows, rate, task=task)
        return [Caption("", text, *span) for text, span in zip(texts, spans, strict=True)]

    def caption_clips(
        self,
        *specs: Spec,
        task: str | None = None,
        window: float | None = None,
        embeddings: PathLike | None = None,
        on_error: ErrorCallback | None = None,
    ) -> list[Caption]:
        """Caption files, directories, CSVs and corpora, as the `caption` command does.

        Args:
            *specs: Paths, SPECs such as `clotho:eval`, Datasets or DataFrames.
            task: One of `tasks`. Default: the task of each clip's corpus or CSV row if the model
                has it, else the model's default task.
            window: If given, caption each window of this many seconds.
            embeddings: A cache directory to read embeddings from. Default: the float32 cache of
                the model's encoder under the root. Clips that it lacks are embedded in memory.
            on_error: Receives the message for each unreadable file, which is then skipped.
                By default such a file raises DataError.
        """
        results = self._create_job(task).generate_for_specs(specs, window, embeddings, on_error)
        return [result.get_best() for result in results]

    def generate_clip_candidates(
        self,
        *specs: Spec,
        num_candidates: int,
        task: str | None = None,
        window: float | None = None,
        embeddings: PathLike | None = None,
        on_error: ErrorCallback | None = None,
    ) -> list[ClipCandidates]:
        """As `caption_clips`, with up to `num_candidates` captions for each clip or window."""
        job = self._create_job(task, num_candidates)
        return job.generate_for_specs(specs, window, embeddings, on_error)

    def caption_embeddings(
        self,
        embeddings: ClipEmbeddings | Iterable[Tensor],
        lengths: Iterable[int] | Tensor | None = None,
        *,
        task: str | None = None,
    ) -> list[str]:
        """Return a caption for each clip, without reading audio.

        Args:
            embeddings: A cache's clips, (frames, dim) tensors, or a padded batch of shape
                (clips, frames, dim). The encoder is validated only for a cache.
            lengths: The number of frames of each clip, as in `batch["embedding_lengths"]`.
                A padded batch is refused without it.
            task: One of `tasks`. Default: the task of a cached clip's corpus, else the model's.
        """
        results = self._create_job(task).generate_for_embeddings(embeddings, lengths)
        return [best.text for best, *_ in results]

    def _create_job(self, task: str | None, candidate_count: int = 1) -> CaptionJob:
        return CaptionJob(
            self.models, self._get_encoder, self._similarity, self._root, task, candidate_count
        )

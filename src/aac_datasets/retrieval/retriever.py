"""`Retriever`: find clips by text, with a trained run or a CLAP model."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import resolve_device
from aac_datasets.base.environment import PathLike, expand_path, get_cache_directory, resolve_root
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.cache import EmbeddingCache
from aac_datasets.cache.fusion import open_cache
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.corpora.table import ClipTable
from aac_datasets.encoders import Encoder, EncoderIdentity
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.encoders.pretraining import check_pretraining_overlap
from aac_datasets.metrics.bootstrap import DEFAULT_RESAMPLES, validate_resampling
from aac_datasets.overlap.leakage import ClipList
from aac_datasets.recipes.caveats import find_run_overlap
from aac_datasets.recipes.data import ClipSet
from aac_datasets.recipes.encoder import find_float32_cache, resolve_weights_root, validate_identity
from aac_datasets.retrieval.evaluation import Ranking
from aac_datasets.retrieval.index import (
    CacheGetter,
    ErrorCallback,
    Hit,
    SearchIndex,
    update_index,
    validate_query,
)
from aac_datasets.retrieval.model import RUN_KIND, ClapModel, RetrievalModel, TrainedModel
from aac_datasets.retrieval.queries import Queries, read_queries
from aac_datasets.retrieval.vectors import OVERFLOW_MESSAGE
from aac_datasets.selection import parse_spec, read_selection
from aac_datasets.selection.availability import detect_layouts, select_audio_clips
from aac_datasets.selection.filters import Durations
from aac_datasets.selection.spec import Spec, format_spec, resolve_default_download
from aac_datasets.training import RunFolder

log = logging.getLogger(__name__)


class Retriever:
    """A text-audio dual encoder. Create it with `load`.

    Attributes:
        model: The network behind it.
        run: The run that trained it. None for CLAP.
    """

    def __init__(
        self, model: RetrievalModel, run: RunFolder | None, root: Path, index_directory: Path
    ) -> None:
        self.model, self.run, self._root, self._index_directory = model, run, root, index_directory

    @classmethod
    def load(
        cls,
        model: PathLike,
        *,
        root: PathLike | None = None,
        device: str | torch.device = "auto",
        encoder: str | Encoder | None = None,
        index_directory: PathLike | None = None,
    ) -> Self:
        """Load a model. A run's audio encoder is loaded only once a clip needs it.

        Args:
            model: A run of the recipe `retrieval`, or `hf:` and a CLAP model's id or directory.
            root: The data root, under which corpora and embedding caches are found.
            device: A torch device, or `auto`.
            encoder: The run's audio encoder, if it is your own or has moved.
            index_directory: Where indexes are stored. Default: `search` in the cache directory.
        """
        directory = expand_path(index_directory or get_cache_directory() / "search")
        if is_clap_name(model):
            if encoder is not None:
                raise UsageError(f"{model} has its own audio encoder. Remove `encoder`.")
            clap = ClapModel(str(model).removeprefix(HUB_PREFIX), resolve_device(device))
            return cls(clap, None, resolve_root(root), directory)
        run = RunFolder.open(model, RUN_KIND)
        trained = TrainedModel.from_run(
            run, resolve_weights_root(run, root), resolve_device(device)
        )
        if encoder is not None:
            trained.reference = trained.reference._replace(encoder=encoder)
        return cls(trained, run, resolve_root(root), directory)

    @property
    def encoder_identity(self) -> EncoderIdentity:
        """Identity of the audio encoder, whose frames `embed_frames` takes."""
        return self.model.identity

    @property
    def encoder(self) -> Encoder:
        """The audio encoder."""
        return self.model.encoder

    def embed_frames(self, clips: Iterable[Any]) -> Tensor:
        """Map the encoder's (frames, channels) tensors to (clips, dim) unit vectors on the CPU."""
        tensors, channel_count = list(map(torch.as_tensor, clips)), self.encoder_identity.dim
        for clip in tensors:
            if clip.shape[1:] != (channel_count,) or not len(clip):
                raise UsageError(
                    f"A clip has the shape {tuple(clip.shape)}. Give a list of tensors of the "
                    f"shape (frames, {channel_count})."
                )
        if not tensors:
            return torch.empty(0, self.model.dim)
        embedded = self.model.embed_stream(tensors)
        if (has_overflow := embedded.find_overflows()).any():
            raise DataError(f"The clip at index {has_overflow.argmax()} {OVERFLOW_MESSAGE}")
        return embedded.vectors

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Map `texts` to (texts, dim) unit vectors on the CPU."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise UsageError(f"texts is {texts!r:.80}. Give a list of strings.")
        return self.model.embed_texts(list(texts)) if len(texts) else torch.empty(0, self.model.dim)

    def search(self, spec: Spec, query: str, top_k: int = 10, **options: Any) -> list[Hit]:
        """Return the `top_k` clips of `spec` for `query`. `options` are those of `index`."""
        validate_query(query, top_k)
        return self.index(spec, **options).search(query, top_k)

    def index(
        self,
        spec: Spec,
        *,
        embeddings: PathLike | None = None,
        on_error: ErrorCallback | None = None,
    ) -> SearchIndex:
        """Bring the stored index of `spec` up to date with its files, and return it.

        Args:
            spec: A directory, a table, a corpus's SPEC, a Dataset or a DataFrame.
            embeddings: An embedding cache to read frames from. Default: the root's, if it has one.
            on_error: Receives the message for each clip that cannot be read, and that the index
                omits. By default such a clip raises `DataError`, once the others are stored.
        """
        get_cache = cache(partial(self._open_cache, embeddings))
        return self._index_table(self._read_table(spec, get_cache), get_cache, on_error)

    def evaluate(
        self,
        spec: Spec,
        queries: PathLike | None = None,
        *,
        embeddings: PathLike | None = None,
        resamples: int = DEFAULT_RESAMPLES,
        seed: int = 0,
    ) -> Ranking:
        """Rank the clips of `spec` for each query.

        Args:
            spec: The clips. Each must be readable.
            queries: A table of queries, with or without their relevant clips. By default each
                caption of `spec` is a query, to which its own clip is relevant.
            embeddings: As for `index`.
            resamples: Number of bootstrap resamples of the intervals.
            seed: Seed of the resampling.
        """
        validate_resampling(resamples, seed)
        get_cache = cache(partial(self._open_cache, embeddings))
        table = self._read_table(spec, get_cache)
        if queries is not None:
            query_set = read_queries(queries, get_clip_names(table), table.name)
        elif not (query_set := Queries.from_captions(table.values("captions"))).texts:
            raise DataError(f"{table.name} has no captions to use as queries. Give --queries.")
        clips = self._index_table(table, get_cache, None).clips
        caveats = check_pretraining_overlap(self.encoder_identity, table).caveats
        caveats += self._find_leakage_caveats(table, get_cache) if query_set.relevant else []
        query_vectors = self.embed_texts(query_set.texts)
        return Ranking(table, clips, query_set, query_vectors, caveats, resamples, seed)

    def _open_cache(self, directory: PathLike | None) -> EmbeddingCache | None:
        if directory is None:
            return find_float32_cache(self._root, self.encoder_identity)
        embedding_cache = open_cache(directory)
        validate_identity(self.encoder_identity, embedding_cache.encoder)
        return embedding_cache

    def _read_table(self, spec: Spec, get_cache: CacheGetter) -> ClipTable:
        name = resolve_default_download(format_spec(spec))
        selection = parse_spec(name, self._root, None, detect_layouts(self._root))
        table = read_selection(selection, needs_audio=True)
        if selection.splits or not table.has_audio:  # a user's files have no filters to apply

            def get_cached_durations(table: ClipTable) -> Durations:
                embedding_cache = get_cache()
                if embedding_cache is None:
                    return np.full(len(table), np.nan)
                return embedding_cache.bind(table).durations

            return select_audio_clips(selection, table, cached=get_cached_durations).table
        return table

    def _index_table(
        self, table: ClipTable, get_cache: CacheGetter, on_error: ErrorCallback | None
    ) -> SearchIndex:
        errors: list[str] = []
        index = update_index(
            self.model, table, self._index_directory, get_cache, on_error or errors.append
        )
        if errors:
            raise DataError(
                f"{len(errors):,} clip(s) of {table.name} cannot be read. {errors[0]} "
                "Replace or remove them."
            )
        return index

    def _find_leakage_caveats(self, table: ClipTable, get_cache: CacheGetter) -> list[str]:
        """Compare `table` with the clips on which the run was trained and validated."""
        if self.run is None:
            return []
        embeddings = embedding_cache.bind(table) if (embedding_cache := get_cache()) else None
        if embeddings and all(embeddings.try_read(row) is not None for row in range(len(table))):
            clip_list = ClipSet.from_embeddings(table.name, embeddings, self._root).clip_list
        else:  # the cache lacks the hashes of the current files
            clip_list = ClipList.from_table(table, self._root).attach_hashes()
        return find_run_overlap(self.run, clip_list).list_caveats()


def is_clap_name(model: object) -> bool:
    """Return whether `model` names a Hugging Face model, as opposed to a run."""
    return isinstance(model, str) and model.startswith(HUB_PREFIX)

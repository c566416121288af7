"""A run's captions: tokenized once and, while the sentence model is frozen, also encoded once."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.device import copy_to_device
from aac_datasets.base.progress import create_progress_bar
from aac_datasets.encoders.sentence import SentenceEncoder
from aac_datasets.recipes.frames import Indices
from aac_datasets.retrieval.network import DualEncoder, TextFeatures

TEXTS_PER_BATCH = 2048


class TextStore:
    """The distinct `texts`, for networks whose sentence model starts as the frozen `encoder`."""

    def __init__(self, texts: Iterable[str], encoder: SentenceEncoder) -> None:
        self._rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        self._encoder, self._token_ids = encoder, encoder.tokenize(list(self._rows))

    def find_rows(self, texts: Iterable[str]) -> Indices:
        """Return the row of each of `texts`."""
        return np.array([self._rows[text] for text in texts], np.int64)

    def compute_features(self, network: DualEncoder, rows: Indices) -> TextFeatures:
        """Return the input of the text heads of `network` for one batch of `rows`."""
        token_ids, sentences = [self._token_ids[row] for row in rows], None
        if not network.architecture.tuned_layers:
            sentences = copy_to_device(self._sentences[rows], network.device)
        return network.compute_text_features(token_ids, sentences)

    def embed_rows(self, network: DualEncoder, rows: Indices) -> Tensor:
        """Return the (rows, dim) unit vectors of `network`, on its device."""
        batches = (rows[start:][:TEXTS_PER_BATCH] for start in range(0, len(rows), TEXTS_PER_BATCH))
        vectors = [network.embed_text(self.compute_features(network, batch)) for batch in batches]
        return torch.cat([torch.empty(0, network.dim, device=network.device), *vectors])

    @cached_property
    def _sentences(self) -> Tensor:
        """(texts, dim) unit vectors of the frozen model, on the CPU."""
        texts, vectors = list(self._rows), []
        with create_progress_bar("Encoding captions", len(texts), "caption") as bar:
            for start in range(0, len(texts), TEXTS_PER_BATCH):
                vectors.append(
                    self._encoder.embed_texts(texts[start : start + TEXTS_PER_BATCH]).cpu()
                )
                bar.update(len(vectors[-1]))
        return torch.cat(vectors)

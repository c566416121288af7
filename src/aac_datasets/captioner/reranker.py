"""The reranker's network, which predicts from audio what a reference caption will contain."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.linear import FastLinear
from aac_datasets.base.errors import DataError
from aac_datasets.captioner.network import clamp_channel_deviations
from aac_datasets.captioner.ngrams import NgramTable, NgramWeights
from aac_datasets.encoders.checkpoints import validate_state_dict
from aac_datasets.metrics.bootstrap import FloatArray
from aac_datasets.nn.transformer import Dropout
from aac_datasets.training.checkpoints import read_weights, write_weights

FORMAT_VERSION = 1
RERANKER_FILE = "reranker.safetensors"
RERANKER_SECTION = "reranker"  # of the settings; a run has it only if its model has a reranker

_HIDDEN_DIM, _BOTTLENECK_DIM = 1024, 128
_INPUT_DROPOUT, _HIDDEN_DROPOUT = 0.1, 0.4
LENGTH_COUNT = 256  # a longer caption counts as the last length


class ReferencePrediction(NamedTuple):
    """The expectation of one clip's reference caption."""

    ngram_weights: FloatArray  # (table size,) see `compute_expected_cider`
    length_probabilities: FloatArray  # (LENGTH_COUNT,)


class Reranker(nn.Module):
    """An MLP from the mean and deviation of a clip's frames to its caption's n-grams and length.

    Args:
        table: The n-grams to predict.
        tasks: The caption styles, each of which has an embedding.
        input_dim: Dimension of the encoder's frames.
        word_vectors: (words of `table`, dim). The sum over a caption's words approximates the
            direction of a sentence model's vector, so that model is needed only in training.
            With dim 0, there is no audio-text similarity.
    """

    input_mean: Tensor
    input_std: Tensor

    def __init__(
        self, table: NgramTable, tasks: Sequence[str], input_dim: int, word_vectors: Tensor
    ) -> None:
        super().__init__()
        self.table, self.tasks, self.word_vectors = table, tuple(tasks), word_vectors  # on the CPU
        self.input_dropout, self.hidden_dropout = Dropout(_INPUT_DROPOUT), Dropout(_HIDDEN_DROPOUT)
        self.hidden = FastLinear(nn.Linear(2 * input_dim, _HIDDEN_DIM))
        self.task_embeddings = nn.Parameter(torch.zeros(1 + len(tasks), _HIDDEN_DIM))  # 0: none
        self.bottleneck = FastLinear(nn.Linear(_HIDDEN_DIM, _BOTTLENECK_DIM))
        self.ngram_output = FastLinear(nn.Linear(_BOTTLENECK_DIM, len(table)))
        self.length_output = FastLinear(nn.Linear(_HIDDEN_DIM, LENGTH_COUNT))
        self.register_buffer("input_mean", torch.zeros(input_dim))
        self.register_buffer("input_std", torch.ones(input_dim))

    @property
    def parameter_count(self) -> int:
        """The number of values in the layers and the word vectors."""
        return sum(tensor.numel() for tensor in (*self.parameters(), self.word_vectors))

    def forward(
        self, frames: Tensor, lengths: Tensor, tasks: Sequence[str | None]
    ) -> tuple[Tensor, Tensor]:
        """Return the (clips, table size) n-gram logits and the (clips, LENGTH_COUNT) length logits.

        Args:
            frames: (total frames, dim), the clips concatenated.
            lengths: (clips,) frame count of each clip.
            tasks: Task of each clip.
        """
        device = self.input_mean.device
        task_ids = torch.tensor([self.get_task_id(task) for task in tasks])
        hidden = self.hidden(self.input_dropout(self._pool_frames(frames, lengths.cpu())))
        embeddings = nn.functional.embedding(copy_to_device(task_ids, device), self.task_embeddings)
        hidden = self.hidden_dropout(nn.functional.gelu(hidden + embeddings))
        return self.ngram_output(self.bottleneck(hidden)), self.length_output(hidden)

    def get_task_id(self, task: str | None) -> int:
        """Return the row of `task` in `task_embeddings`."""
        return 1 + self.tasks.index(task) if task in self.tasks else 0

    def standardize_input(self, mean: Tensor, std: Tensor) -> None:
        """Store the (dim,) `mean` and `std` with which all later frames are standardized."""
        self.input_mean.copy_(mean)
        self.input_std.copy_(clamp_channel_deviations(std))

    def _pool_frames(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """Return the (clips, 2 * dim) mean and standard deviation of the standardized frames."""
        device = self.input_mean.device
        frames = copy_to_device(frames.detach().float(), device)
        frames = (frames - self.input_mean) / self.input_std
        offsets = copy_to_device(lengths.cumsum(0) - lengths, device)
        rows, moments = torch.arange(len(frames), device=device), torch.cat([frames, frames**2], 1)
        mean, mean_square = nn.functional.embedding_bag(rows, moments, offsets).chunk(2, 1)
        return torch.cat([mean, (mean_square - mean**2).clamp(min=0).sqrt()], 1)

    def predict_references(
        self, frames: Tensor, lengths: Tensor, tasks: Sequence[str | None]
    ) -> list[ReferencePrediction]:
        """Return the prediction for each clip. See `forward` for the arguments."""
        ngram_logits, length_logits = self(frames, lengths, tasks)
        outputs = ngram_logits.sigmoid().cpu().numpy(), length_logits.softmax(1).cpu().numpy()
        return list(map(ReferencePrediction, *outputs))

    def compute_similarities(
        self, sentences: NgramWeights, ngram_weights: FloatArray
    ) -> FloatArray:
        """Return the (sentences,) cosines to the vector of a reference with `ngram_weights`."""
        word_count, word_vectors = len(self.table.words), self.word_vectors.numpy()
        # Dividing by the IDF leaves each word's expected count over the norm of the caption.
        expected_counts = ngram_weights[:word_count] / self.table.idf[:word_count]
        expected = expected_counts.astype(np.float32) @ word_vectors
        vectors = self.table.count_words(sentences) @ word_vectors
        norms = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected)
        return np.asarray(vectors @ expected / np.where(norms > 0, norms, 1), float)

    def save(self, path: Path) -> None:
        """Write the weights, the n-grams and the tasks to the safetensors file `path`."""
        metadata = {
            "format_version": FORMAT_VERSION,
            "ngrams": self.table.ngrams,
            "idf": self.table.idf.tolist(),
            "default_idf": self.table.default_idf,
            "tasks": self.tasks,
        }
        write_weights(path, self.state_dict() | {"word_vectors": self.word_vectors}, metadata)

    @classmethod
    def load(cls, path: Path, input_dim: int) -> Self:
        """Read a file of `save` onto the CPU, in evaluation mode, or raise `DataError`."""
        state, metadata = read_weights(path)
        advice = "Restore all of the model's files from one copy."
        try:
            if (version := metadata["format_version"]) != FORMAT_VERSION:
                raise DataError(
                    f"{path} has format {version!r}, and this version reads format "
                    f"{FORMAT_VERSION}. Upgrade aac_datasets."
                )
            ngrams = map(tuple, metadata["ngrams"])
            table = NgramTable(ngrams, metadata["idf"], float(metadata["default_idf"]))
            word_vectors = state.pop("word_vectors").float()
            if word_vectors.ndim != 2 or len(word_vectors) != len(table.words):
                raise ValueError("word_vectors does not have a row per word")
            with torch.device("meta"):  # skips initialization, which would draw random numbers
                reranker = cls(table, metadata["tasks"], input_dim, word_vectors)
        except DataError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"{path} is not a reranker ({error}). {advice}") from None
        validate_state_dict(state, reranker.state_dict(), f"{path} does not fit its model", advice)
        reranker.load_state_dict({name: t.float() for name, t in state.items()}, assign=True)
        return reranker.eval()

"""The vectors of clips, and their scores for queries."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aac_datasets.backends.device import exact_float32

_SCORES_PER_BLOCK = 2**24
_NORM_TOLERANCE = 1e-3

OVERFLOW_MESSAGE = (
    "has features so large that the model overflows float32. Give features on the scale of the "
    "training data."
)


class ClipVectors(NamedTuple):
    """A clip's score for a query is the dot product of their vectors, minus the clip's offset.

    Attributes:
        vectors: (clips, dim) float32 unit vectors, on the CPU.
        offsets: (clips,) each clip's soft maximum of similarity to a bank of typical queries.
    """

    vectors: Tensor
    offsets: Tensor

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Join one or more `parts`, in order."""
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def take(self, rows: NDArray[np.intp]) -> Self:
        """Return a copy of the clips at the indices `rows`."""
        return type(self)(self.vectors[rows], self.offsets[rows])

    def find_overflows(self) -> NDArray[np.bool_]:
        """Return the (clips,) mask of the vectors that an overflow has made NaN or too short."""
        norms: NDArray[np.float32] = self.vectors.norm(dim=1).numpy()
        return ~(np.abs(norms - 1) < _NORM_TOLERANCE)

    def iter_scores(self, query_vectors: Tensor) -> Iterator[NDArray[np.float32]]:
        """Yield the (clips,) scores for each of the (queries, dim) `query_vectors`."""
        for block in torch.split(query_vectors, max(1, _SCORES_PER_BLOCK // len(self.offsets))):
            with exact_float32(block.device):
                scores = block @ self.vectors.T - self.offsets
            yield from scores.numpy()


def select_top(scores: NDArray[np.float32], count: int, last: Sequence[int] = ()) -> list[int]:
    """Return the indices of the `count` highest `scores`, best first, in linear time.

    Among equal scores, the indices in `last` follow the others. Then the lower index is first.
    NaN is the lowest score.
    """
    count, scores = min(count, len(scores)), np.where(np.isnan(scores), -np.inf, scores)
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    order = np.lexsort((np.isin(candidates, last), -scores[candidates]))
    return list(candidates[order[:count]].tolist())

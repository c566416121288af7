"""Top-k and sorting of vocabulary-sized rows, for which torch's CPU kernels are slow."""

import numpy as np
import torch
from torch import Tensor

_TOP_K_BLOCK_SIZE = 64


def select_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and indices of the (at most) `k` largest of each row of 2-D `scores`."""
    row_count, size = scores.shape
    if not scores.is_cpu or size < 4 * k * _TOP_K_BLOCK_SIZE:
        return scores.topk(min(k, size))
    # On a CPU `topk` is slow and `amax` fast, and the top k values are in the top k blocks.
    tail_start = size - size % _TOP_K_BLOCK_SIZE
    block_maxima = scores[:, :tail_start].view(row_count, -1, _TOP_K_BLOCK_SIZE).amax(2)
    block_starts = block_maxima.topk(k).indices * _TOP_K_BLOCK_SIZE
    block_indices = (block_starts[..., None] + torch.arange(_TOP_K_BLOCK_SIZE)).flatten(1)
    tail_indices = torch.arange(tail_start, size).expand(row_count, -1)
    candidates = torch.cat([block_indices, tail_indices], 1)
    values, columns = scores.gather(1, candidates).topk(k)
    return values, candidates.gather(1, columns)


class SortedRows:
    """The rows of a matrix in ascending order, and the columns that the values came from.

    On a CPU, NumPy's vectorized sort is many times faster than torch's, but gives no indices.
    So only the columns that are asked for are found, by value.

    Args:
        matrix: (rows, columns), without NaN.

    Attributes:
        values: (rows, columns), each row sorted.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._matrix, self._columns = matrix, None
        if matrix.is_cpu:
            self.values = torch.from_numpy(np.sort(matrix.numpy()))
        else:
            self.values, self._columns = matrix.sort()

    def get_columns(self, rows: Tensor, ranks: Tensor) -> Tensor:
        """Return the matrix's column of each `values[rows, ranks]`. Ties have any fixed order."""
        if self._columns is not None:
            return self._columns[rows, ranks]
        size = self.values.shape[1]
        flat_indices, inverse = np.unique((rows * size + ranks).numpy(), return_inverse=True)
        values = self.values.numpy().ravel()[flat_indices]
        matches = np.flatnonzero(self._matrix.numpy()[flat_indices // size] == values[:, None])
        counts = np.bincount(matches // size)
        # Equal values have consecutive ranks, so the remainder gives each a different match.
        columns = matches[counts.cumsum() - counts + flat_indices % counts] % size
        return torch.from_numpy(columns[inverse]).view(ranks.shape)

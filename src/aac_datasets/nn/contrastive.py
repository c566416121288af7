"""The InfoNCE loss between two sets of vectors, such as those of clips and of captions."""

import torch
from torch import Tensor


def compute_info_nce(logits: Tensor, is_positive: Tensor | None = None) -> Tensor:
    """Return the symmetric InfoNCE loss of a batch of pairs, summed over the pairs.

    A pair's loss is the mean of its row's and its column's cross-entropy. The target of a row or
    a column is uniform over its positives.

    Args:
        logits: (pairs, pairs) similarities, already divided by the temperature.
        is_positive: (pairs, pairs) booleans with a true diagonal, such as the result of
            `match_labels`. The default is the identity.
    """
    if is_positive is None:
        is_positive = torch.eye(len(logits), dtype=torch.bool, device=logits.device)
    logits, weights = logits.float(), is_positive.float()
    row_loss, column_loss = (
        -(logits.log_softmax(dim) * weights / weights.sum(dim, keepdim=True)).sum()
        for dim in (1, 0)
    )
    return (row_loss + column_loss) / 2


def match_labels(*labels: Tensor) -> Tensor:
    """Return the (pairs, pairs) mask of the pairs that agree in any of the (pairs,) `labels`."""
    return torch.stack([values[:, None] == values for values in labels]).any(0)

"""The emotion model (input normalization, fusion, an optional GRU, Linear-Tanh) and its metrics.

Module and buffer names are the keys of a run's `model.safetensors`.

A fusion is always followed by a linear layer. Given that layer's `weight`, it returns the product
with it, which it can compute once per token instead of once per step.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from aac_datasets.backends.gru import run_gru
from aac_datasets.speech.emotion.alignment import SILENCE_INDEX, AlignedFeatures, Float64Array
from aac_datasets.speech.emotion.feature_spec import FeatureSpec, parse_hidden_size

_OUTER_PRODUCT_DIM = 15
_ATTENTION_DIM = 32
_ATTENTION_RADIUS = 20  # steps, or 2 s
# Buffer names in stored checkpoints
_OUTPUT_OFFSET_KEY, _OUTPUT_SCALE_KEY, _MEAN_KEY = "middle", "reach", "centre"


class EmotionModel(nn.Module):
    """Predicts one target at every step of a recording.

    Args:
        feature: The sources and their fusion.
        dims: The dimension of each source.
        head: "linear", or "gru" and a hidden size.
    """

    def __init__(self, feature: FeatureSpec, dims: Sequence[int], head: str) -> None:
        super().__init__()
        # Only audio is centered: text must be zero in silence, and nonzero in speech.
        normalizers = [
            InputNormalizer(dim, center=source.is_audio)
            for source, dim in zip(feature.sources, dims, strict=True)
        ]
        self.fusion = _FUSIONS[feature.fusion](normalizers)
        self._normalizers = normalizers
        hidden_size = parse_hidden_size(head)
        self.gru = nn.GRU(self.fusion.dim, hidden_size) if hidden_size else None
        self.output = nn.Linear(hidden_size or self.fusion.dim, 1)
        if not hidden_size:  # Adam needs many epochs to undo random weights of the wrong sign
            nn.init.zeros_(self.output.weight)
            nn.init.zeros_(self.output.bias)
        self.register_buffer(_OUTPUT_OFFSET_KEY, torch.zeros(()))
        self.register_buffer(_OUTPUT_SCALE_KEY, torch.ones(()))

    @property
    def output_offset(self) -> Tensor:
        return self.get_buffer(_OUTPUT_OFFSET_KEY)

    @property
    def output_scale(self) -> Tensor:
        return self.get_buffer(_OUTPUT_SCALE_KEY)

    def forward(self, features: Sequence[AlignedFeatures]) -> Tensor:
        """Map one recording's `features`, one item per source, to (steps,) predictions."""
        hidden = self.fusion(features)
        if self.gru is not None:
            hidden, _ = self.gru(hidden)
        return self._apply_activation(self.output(hidden))

    def forward_fast(self, features: Sequence[AlignedFeatures]) -> Tensor:
        """Compute `forward` with the first linear layer applied per token, and a faster GRU."""
        if self.gru is None:
            outputs = self.fusion(features, self.output.weight) + self.output.bias
        else:
            outputs = self.output(run_gru(self.gru, partial(self.fusion, features)))
        return self._apply_activation(outputs)

    def fit_statistics(
        self, features: Sequence[Sequence[AlignedFeatures]], ratings: Sequence[Float64Array]
    ) -> None:
        """Fit the input normalization, and the output range if ratings exceed that of tanh.

        Args:
            features: For each training recording, one item per source.
            ratings: For each training recording, (steps,), with NaN at unrated steps.
        """
        for index, normalizer in enumerate(self._normalizers):
            normalizer.fit([each[index] for each in features])
        low, high = np.nanquantile(np.concatenate(ratings), [0, 1])
        if low < -1 or high > 1:
            self.output_offset.fill_((high + low) / 2)
            self.output_scale.fill_((high - low) / 2)

    def _apply_activation(self, outputs: Tensor) -> Tensor:
        return self.output_offset + self.output_scale * torch.tanh(outputs[:, 0])


class InputNormalizer(nn.Module):
    """Normalizes one source's vectors, and expands them to steps, with zeros in silence.

    Args:
        dim: The dimension of the source.
        center: Subtract the mean before scaling to unit root mean square.
    """

    scale: Tensor

    def __init__(self, dim: int, *, center: bool) -> None:
        super().__init__()
        self.dim, self.center = dim, center
        self.register_buffer(_MEAN_KEY, torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))

    @property
    def mean(self) -> Tensor:
        return self.get_buffer(_MEAN_KEY)

    def fit(self, features: Sequence[AlignedFeatures]) -> None:
        """Compute `mean` and `scale` over the vectors of all `features`."""
        count = max(1, sum(len(each.vectors) for each in features))
        mean = np.zeros(self.dim)
        if self.center:
            mean += sum(each.vectors.sum(0, np.float64) for each in features) / count
        std = np.sqrt(sum(np.square(each.vectors - mean).sum(0) for each in features) / count)
        self.mean.copy_(torch.from_numpy(mean).float())
        self.scale.copy_(torch.from_numpy(1 / np.where(std > 1e-4, std, 1)).float())

    def forward(self, features: AlignedFeatures, weight: Tensor | None = None) -> Tensor:
        """Return (steps, dim), or (steps, outputs) given a `weight` of (outputs, dim)."""
        vectors, indices = (torch.as_tensor(array, device=self.scale.device) for array in features)
        if weight is None:
            tokens = (vectors - self.mean) * self.scale
        else:  # scaling the weight instead avoids a copy of the vectors
            weight = weight * self.scale
            tokens = linear(vectors, weight, -(weight @ self.mean))
        return pad(tokens, (0, 0, 1, 0)).index_select(0, indices - SILENCE_INDEX)


class ConcatFusion(nn.Module):
    """Concatenates any number of sources."""

    def __init__(self, inputs: Sequence[InputNormalizer]) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(inputs)
        self._dims = [normalizer.dim for normalizer in inputs]
        self.dim = sum(self._dims)

    def forward(self, features: Sequence[AlignedFeatures], weight: Tensor | None = None) -> Tensor:
        """Return (steps, dim), or (steps, outputs) given a `weight` of (outputs, dim)."""
        if weight is None:
            pairs = zip(self.inputs, features, strict=True)
            return torch.cat([normalizer(each) for normalizer, each in pairs], 1)
        parts = zip(self.inputs, features, torch.split(weight, self._dims, 1), strict=True)
        first, *others = (normalizer(each, columns) for normalizer, each, columns in parts)
        total: Tensor = sum(others, first)
        return total


class _PairFusion(nn.Module):
    """Projects two sources to `projection_dim` first: 3,072 by 768 products would be too many."""

    def __init__(self, inputs: Sequence[InputNormalizer], projection_dim: int) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(inputs)
        self.maps = nn.ModuleList(nn.Linear(each.dim, projection_dim) for each in inputs)

    def forward(self, features: Sequence[AlignedFeatures], weight: Tensor | None = None) -> Tensor:
        """Return (steps, dim), or (steps, outputs) given a `weight` of (outputs, dim)."""
        projected = (
            torch.tanh(normalizer(each, projection.weight) + projection.bias)
            for normalizer, each, projection in zip(self.inputs, features, self.maps, strict=True)
        )
        fused = self.fuse(*projected)
        return fused if weight is None else linear(fused, weight)

    def fuse(self, first: Tensor, second: Tensor) -> Tensor:
        """Map two (steps, projection_dim) tensors to (steps, dim)."""
        raise NotImplementedError


class OuterProductFusion(_PairFusion):
    """The outer product. A constant 1 is appended to each input, to keep the unimodal terms."""

    dim = (_OUTER_PRODUCT_DIM + 1) ** 2

    def __init__(self, inputs: Sequence[InputNormalizer]) -> None:
        super().__init__(inputs, _OUTER_PRODUCT_DIM)

    def fuse(self, first: Tensor, second: Tensor) -> Tensor:
        first, second = (pad(each, (0, 1), value=1) for each in (first, second))
        return (first[:, :, None] * second[:, None]).flatten(1)


class CoAttentionFusion(_PairFusion):
    """Both inputs and their attention to each other, which is local to keep the cost linear."""

    dim = 4 * _ATTENTION_DIM

    def __init__(self, inputs: Sequence[InputNormalizer]) -> None:
        super().__init__(inputs, _ATTENTION_DIM)
        self.affinity = nn.Parameter(torch.eye(_ATTENTION_DIM))

    def fuse(self, first: Tensor, second: Tensor) -> Tensor:
        first_context = compute_local_attention(first @ self.affinity, second)
        second_context = compute_local_attention(second @ self.affinity.T, first)
        return torch.cat([first, second, first_context, second_context], 1)


_Fusion = ConcatFusion | OuterProductFusion | CoAttentionFusion
_FUSIONS: dict[str, Callable[[Sequence[InputNormalizer]], _Fusion]] = {
    "concat": ConcatFusion,
    "outer": OuterProductFusion,
    "coattention": CoAttentionFusion,
}


def compute_local_attention(
    queries: Tensor, values: Tensor, radius: int = _ATTENTION_RADIUS
) -> Tensor:
    """Scaled dot-product attention in a sliding window, computed in blocks of `radius` queries.

    Args:
        queries: (steps, dim), the shape of the result.
        values: (steps, dim). They are also the keys.
        radius: The maximum distance between a query and a key, in steps.
    """
    step_count, dim = queries.shape
    padding, device = -step_count % radius, queries.device
    blocks = pad(queries, (0, 0, 0, padding)).view(-1, radius, dim)
    windows = pad(values, (0, 0, radius, radius + padding)).unfold(0, 3 * radius, radius)
    query_steps = torch.arange(step_count + padding, device=device).view(-1, radius, 1)
    key_steps = query_steps[:, :1] + torch.arange(-radius, 2 * radius, device=device)
    mask = ((key_steps - query_steps).abs() > radius) | (key_steps < 0) | (key_steps >= step_count)
    weights = (blocks @ windows * dim**-0.5).masked_fill(mask, -torch.inf).softmax(-1)
    return torch.bmm(weights, windows.transpose(1, 2)).flatten(0, 1)[:step_count]


def compute_ccc(predictions: Tensor, ratings: Tensor) -> Tensor:
    """Lin's concordance correlation coefficient of two (steps,) tensors, with population moments.

    It is 0 if either is constant. The training loss is 1 - CCC.
    """
    x, y = predictions - predictions.mean(), ratings - ratings.mean()
    squared_bias = (predictions.mean() - ratings.mean()).square()
    denominator = x.square().mean() + y.square().mean() + squared_bias
    return 2 * (x * y).mean() / denominator.clamp(min=torch.finfo(denominator.dtype).tiny ** 0.5)


def compute_metrics(predictions: Tensor, ratings: Tensor) -> dict[str, float]:
    """Return "ccc" and "rmse" of two (steps,) tensors, computed in float64."""
    predictions, ratings = predictions.cpu().double(), ratings.cpu().double()  # MPS lacks float64
    return {
        "ccc": compute_ccc(predictions, ratings).item(),
        "rmse": (predictions - ratings).square().mean().sqrt().item(),
    }

"""A post-norm Transformer decoder over packed sequences, with a key/value cache for generation.

It computes the same function as `nn.TransformerDecoder` with GELU, and has the same parameter
names and initialization. Activations are packed as (rows, width), so that only attention computes
on padding.
"""

import copy
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from aac_datasets.backends.cpu import compute_attention, dropout
from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.linear import FastLinear, linear
from aac_datasets.backends.workload import should_interleave_heads
from aac_datasets.nn.key_value_cache import KeyValueCache, KeyValues
from aac_datasets.nn.packing import Packing, split_heads


class TransformerDecoder(nn.Module):
    """Token embedding, sinusoidal positions, decoder layers and the output classifier.

    All layers start from the same initial values, as in `nn.TransformerDecoder`.

    Args:
        vocabulary_size: Number of tokens.
        padding_id: Token whose embedding is zero and receives no gradient.
        layer: The layer to copy.
        layer_count: Number of copies.
    """

    def __init__(
        self, vocabulary_size: int, padding_id: int, layer: "DecoderLayer", layer_count: int
    ) -> None:
        super().__init__()
        width = layer.linear1.in_features
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(layer_count))
        weight = torch.empty(vocabulary_size, width)
        if not weight.is_meta:  # `normal_` on the meta device imports torch's compiler (1 s)
            weight.normal_()[padding_id] = 0
        self.emb_layer = nn.Embedding(vocabulary_size, width, padding_id, _weight=weight)
        self.dropout = Dropout(layer.dropout.p)
        self.classifier = FastLinear(nn.Linear(width, vocabulary_size))

    def project_memory(self, memory: Tensor, packing: Packing) -> Iterator[KeyValues]:
        """Yield each layer's cross-attention keys and values for packed (rows, width) `memory`."""
        if should_interleave_heads(packing.device):  # pad once, instead of in every layer
            memory = packing.pad(memory).view(packing.sequence_count, packing.max_length, -1)
        for layer in self.layers:
            assert isinstance(layer, DecoderLayer)
            yield layer.multihead_attn.project_memory(memory, packing)

    def forward(
        self,
        embeddings: Tensor,
        packing: Packing,
        memory: Iterable[KeyValues],
        query_packing: Packing,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """Compute (rows, vocabulary) next-token logits.

        Args:
            embeddings: (rows, width) output of `emb_layer`, which mixup may have interpolated.
            packing: Groups the rows for self-attention: by text, or with `cache` by beam.
            memory: The result of `project_memory`.
            query_packing: Groups the rows by the memory sequence that they attend to. It differs
                from `packing` if several texts share one memory sequence.
            cache: If given, each row is the newest token of one hypothesis.
        """
        width = embeddings.shape[1]
        positions = packing.positions if cache is None else cache.position
        sinusoids = compute_sinusoids(copy_to_device(positions, embeddings.device), width)
        hidden = self.dropout(torch.add(sinusoids, embeddings, alpha=math.sqrt(width)))
        for layer, layer_memory in zip(self.layers, memory, strict=True):
            hidden = layer(hidden, packing, layer_memory, query_packing, cache)
        logits: Tensor = self.classifier(hidden)
        return logits


def compute_sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return the (len(positions), width) positional encoding, with sine and cosine interleaved."""
    exponents = torch.arange(0, width, 2, device=positions.device) * -math.log(1e4) / width
    angles = positions[:, None] * torch.exp(exponents)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and a feed-forward block, each followed by layer norm."""

    def __init__(self, width: int, heads: int, feedforward: int, dropout_rate: float) -> None:
        super().__init__()
        self.self_attn = SelfAttention(width, heads, dropout_rate)
        self.multihead_attn = CrossAttention(width, heads, dropout_rate)
        self.linear1 = FastLinear(nn.Linear(width, feedforward))
        self.linear2 = FastLinear(nn.Linear(feedforward, width))
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.activation = nn.GELU()
        self.dropout = Dropout(dropout_rate)

    def forward(
        self,
        x: Tensor,
        packing: Packing,
        memory: KeyValues,
        query_packing: Packing,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """Transform (rows, width) `x`. See `TransformerDecoder.forward` for the arguments."""
        x = self.norm1(x + self.dropout(self.self_attn(x, packing, cache)))
        x = self.norm2(x + self.dropout(self.multihead_attn(x, query_packing, memory)))
        hidden = self.dropout(self.activation(self.linear1(x)))
        output: Tensor = self.norm3(x + self.dropout(self.linear2(hidden)))
        return output


class _Attention(nn.Module):
    """The parameters of `nn.MultiheadAttention`: fused query, key and value, then the output."""

    def __init__(self, width: int, heads: int, dropout_rate: float) -> None:
        super().__init__()
        self.width, self.heads, self.dropout_rate = width, heads, dropout_rate
        self.in_proj_weight = nn.Parameter(torch.empty(3 * width, width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = FastLinear(nn.Linear(width, width))
        nn.init.xavier_uniform_(self.in_proj_weight)
        nn.init.zeros_(self.out_proj.bias)

    def _attend(self, queries: Tensor, key_values: KeyValues, packing: Packing) -> Tensor:
        attended = compute_attention(queries, *key_values, self.dropout_rate * self.training)
        output: Tensor = self.out_proj(packing.unpad(attended))
        return output


class SelfAttention(_Attention):
    """Causal multi-head self-attention."""

    def forward(self, x: Tensor, packing: Packing, cache: KeyValueCache | None = None) -> Tensor:
        """Attend from each row of (rows, width) `x` to itself and to its preceding tokens."""
        projected = linear(x, self.in_proj_weight, self.in_proj_bias)
        queries, keys, values = packing.pad_heads(projected, 3, self.heads)
        if cache is None:
            return self._attend(queries, KeyValues(keys, values, packing.causal_mask), packing)
        return self._attend(queries, cache.append(self, keys, values), packing)


class CrossAttention(_Attention):
    """Multi-head attention from tokens to the encoder's output (the memory)."""

    def project_memory(self, memory: Tensor, packing: Packing) -> KeyValues:
        """Compute the keys and values of (rows, width) or (sequences, length, width) `memory`."""
        weight, bias = self.in_proj_weight[self.width :], self.in_proj_bias[self.width :]
        split_chunks = packing.pad_heads if memory.ndim == 2 else split_heads
        keys, values = split_chunks(linear(memory, weight, bias), 2, self.heads)
        return KeyValues(keys, values, packing.key_padding_mask)

    def forward(self, x: Tensor, packing: Packing, memory: KeyValues) -> Tensor:
        """Attend from (rows, width) `x`, grouped by `packing`, to each group's `memory`."""
        queries = linear(x, self.in_proj_weight[: self.width], self.in_proj_bias[: self.width])
        return self._attend(packing.pad_heads(queries, 1, self.heads)[0], memory, packing)


class Dropout(nn.Dropout):
    """`nn.Dropout` through the backend's kernel."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input

"""The supervised tagger: an MLP on a trunk's pooled features, or a gMLP on its grid."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

from aac_datasets.backends.linear import replace_linear_layers
from aac_datasets.base.config import Config, Fraction


@dataclass(frozen=True)
class TaggerConfig(Config):
    """The `model` section of a recipe."""

    head: Literal["mlp", "gmlp"] = "mlp"
    width: Annotated[int, Interval(ge=1, le=16_384)] = 256
    layers: Annotated[int, Interval(ge=1, le=64)] = 1  # hidden layers, or gMLP blocks
    input_dropout: Fraction = 0.2  # of the trunk's channels, equal in all cells of an image
    dropout: Fraction = 0.5


class GatedMlpBlock(nn.Module):
    """A block of H. Liu et al., "Pay Attention to MLPs", 2021, on (batch, cells, width)."""

    def __init__(self, width: int, cell_count: int) -> None:
        super().__init__()
        self.expansion = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU())
        self.gate_norm, self.spatial = nn.LayerNorm(width), nn.Linear(cell_count, cell_count)
        self.projection = nn.Linear(width, width)
        # The gate starts at 1, so that the block starts as an MLP on each cell.
        nn.init.uniform_(self.spatial.weight, -1e-3 / cell_count, 1e-3 / cell_count)
        nn.init.ones_(self.spatial.bias)

    def forward(self, cells: Tensor) -> Tensor:
        values, gates = self.expansion(cells).chunk(2, dim=-1)
        update: Tensor = self.projection(values * self.spatial(self.gate_norm(gates).mT).mT)
        return cells + update


class Tagger(nn.Module):
    """Maps (batch, `cell_count`, `dim`) features to (batch, `keyword_count`) logits."""

    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, config: TaggerConfig, cell_count: int, dim: int, keyword_count: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.register_buffer("input_mean", torch.zeros(dim))
        self.register_buffer("input_scale", torch.tensor([dim**0.5]))
        self.body = nn.Sequential(nn.Linear(dim, width))
        if config.head == "gmlp":
            self.body.extend(
                nn.Sequential(*(GatedMlpBlock(width, cell_count) for _ in range(config.layers)))
            )
        else:
            for _ in range(config.layers - 1):
                self.body += nn.Sequential(
                    nn.GELU(), nn.Dropout(config.dropout), nn.Linear(width, width)
                )
            self.body.append(nn.GELU())
        self.output = nn.Linear(width, keyword_count)
        replace_linear_layers(self)

    def forward(self, features: Tensor) -> Tensor:
        pooled = features.mean(1, keepdim=True)
        cells = features if self.config.head == "gmlp" else pooled
        scale = self.input_scale.expand_as(pooled)
        scale = functional.dropout(scale, self.config.input_dropout, self.training)
        # Each image is scaled so that its pooled vector has unit length, and then standardized.
        norms = pooled.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        hidden = self.body(torch.addcmul(-self.input_mean * scale, cells, scale / norms)).mean(1)
        logits: Tensor = self.output(functional.dropout(hidden, self.config.dropout, self.training))
        return logits

    @torch.no_grad()
    def set_input_statistics(self, pooled: Tensor) -> None:
        """Center the input on the (images, dim) `pooled` features, and give it unit variance."""
        vectors = functional.normalize(pooled, dim=-1)
        self.input_mean.copy_(vectors.mean(0))
        if (deviation := float((vectors - vectors.mean(0)).square().mean().sqrt())) > 1e-6:
            self.input_scale.fill_(1 / deviation)

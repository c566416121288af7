"""ConvNeXt and CNN14 on the packed layout, for inference.

Each class is built from the plain module of the same network, and reads it by attribute. It maps
a packed (time, mels) log-Mel spectrogram to each clip's (frames, dim). Activations stay in one
channels-last (time, mels, channels) tensor and are computed tile by tile, so nothing is transposed
and, on a CPU, a layer's output is still in the cache for the next layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, layer_norm, pad

from aac_datasets.backends.linear import PackedLinear
from aac_datasets.backends.packed import PackedLayout, RowIndexer, Tile, should_tile
from aac_datasets.backends.precision import FLOAT32, INT8, get_activation_dtype

_DEPTHWISE_PADDING = 3  # of ConvNeXt's 7x7 kernels
# From this many input channels, a 3x3 convolution is a matmul over patches (im2col), whose weights
# are packed once and can be int8. With fewer, gathering the patches costs more than that saves.
_IM2COL_MIN_CHANNELS = 256


class _PackedNetwork(nn.Module):
    """The input batch norm, which both networks share."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self._scale, self._shift = _fold_batch_norm(network.bn0)

    def _normalize(self, decibels: Tensor, layout: PackedLayout) -> Tensor:
        """Overwrite (time, mels) `decibels`, and return them as (time, mels, 1)."""
        torch.addcmul(self._shift, decibels, self._scale, out=decibels)
        return layout.zero_gaps(decibels)[:, :, None]


def _fold_batch_norm(norm: Any) -> tuple[Tensor, Tensor]:
    """Return the per-channel scale and shift of a batch norm in evaluation mode."""
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    return scale, norm.bias - norm.running_mean * scale


class PackedConvNeXt(_PackedNetwork):
    """With `kernels`, the module `backends.depthwise`, CUDA tensors use its Triton kernel."""

    def __init__(self, network: Any, arithmetic: str, kernels: ModuleType | None) -> None:
        super().__init__(network)
        self._stages = [
            (_Downsample(layers, arithmetic), [_Block(b, arithmetic, kernels) for b in stage])
            for layers, stage in zip(network.downsample_layers, network.stages, strict=True)
        ]

    def forward(self, decibels: Tensor, layout: PackedLayout) -> Sequence[Tensor]:
        x = self._normalize(decibels, layout)
        for downsample, blocks in self._stages:
            x, layout, tiles = downsample(x, layout)
            if should_tile(x.device):
                for block in blocks:
                    block.add_residual(x, tiles)
                continue
            # Computing the gaps too, and zeroing them again, is faster than gathering the clips.
            rows = x[_DEPTHWISE_PADDING:-_DEPTHWISE_PADDING].flatten(0, 1)
            for block in blocks:
                rows.add_(block.compute_residual(x))
                layout.zero_gaps(x)
        return layout.unpack(x.mean(1, dtype=torch.float32))


class _LayerNorm:
    def __init__(self, norm: nn.LayerNorm, dtype: torch.dtype) -> None:
        self._weight, self._bias, self._eps = norm.weight.to(dtype), norm.bias.to(dtype), norm.eps

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


class _Downsample:
    """A layer norm and a convolution whose stride is its size, computed as a matmul of patches."""

    def __init__(self, layers: Any, arithmetic: str) -> None:
        self._is_stem = isinstance(layers[0], nn.Conv2d)  # the stem's norm follows its convolution
        conv, norm = layers if self._is_stem else reversed(layers)
        self._channels, self._dtype = conv.out_channels, get_activation_dtype(arithmetic)
        self._stride, self._time_padding = conv.stride[0], conv.padding[0]
        # No residual connection bypasses these layers, so they are not quantized.
        layer_arithmetic = FLOAT32 if arithmetic == INT8 or self._is_stem else arithmetic
        weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
        self._linear = PackedLinear(weight, conv.bias, layer_arithmetic)
        self._norm = _LayerNorm(norm, get_activation_dtype(layer_arithmetic))

    def __call__(self, x: Tensor, layout: PackedLayout) -> tuple[Tensor, PackedLayout, list[Tile]]:
        stride, mels = self._stride, x.shape[1] // self._stride
        layout, input_rows = layout.downsample(stride, _DEPTHWISE_PADDING, self._time_padding)
        output = layout.allocate(mels, self._channels, self._dtype)
        tiles = list(layout.iter_tiles(mels))
        for tile in tiles:
            rows = RowIndexer(input_rows[tile.positions].ravel(), x.device).gather(x)
            rows = rows if self._is_stem else self._norm(rows)
            patches = rows.view(len(rows) // stride, stride, mels, -1).transpose(1, 2)
            rows = self._linear(patches.flatten(2).flatten(0, 1))
            tile.rows.scatter(output, self._norm(rows) if self._is_stem else rows)
        return output, layout, tiles


class _Block:
    """A ConvNeXt block, with its layer scale folded into the second pointwise layer."""

    def __init__(self, block: Any, arithmetic: str, kernels: ModuleType | None) -> None:
        dtype = get_activation_dtype(arithmetic)
        self._kernel, self._bias = block.dwconv.weight.to(dtype), block.dwconv.bias.to(dtype)
        self._norm = _LayerNorm(block.norm, dtype)
        self._expand = PackedLinear(block.pwconv1.weight, block.pwconv1.bias, arithmetic, gelu=True)
        weight, bias = block.pwconv2.weight * block.gamma[:, None], block.pwconv2.bias * block.gamma
        self._project = PackedLinear(weight, bias, arithmetic, rectified=True)
        self._fused_kernel: Callable[[Tensor], Tensor] | None = None
        if kernels:
            tensors = block.dwconv.weight, block.dwconv.bias, block.norm.weight, block.norm.bias
            self._fused_kernel = partial(
                kernels.convolve_and_normalize,
                parameters=kernels.stack_parameters(*tensors).to(dtype),
                size=2 * _DEPTHWISE_PADDING + 1,
                eps=block.norm.eps,
            )

    def compute_residual(self, x: Tensor) -> Tensor:
        """Return the (positions, channels) residual of packed `x`, without its outer margins."""
        if self._fused_kernel and x.is_cuda:
            rows = self._fused_kernel(x)
        else:
            rows = self._norm(self._convolve(x).flatten(0, 1))
        residual: Tensor = self._project(self._expand(rows))
        return residual

    def add_residual(self, x: Tensor, tiles: Sequence[Tile]) -> None:
        """Add the block's residual branch to packed `x`, in place."""
        pending: tuple[RowIndexer, Tensor] | None = None
        for tile in tiles:
            image = self._convolve(x[tile.input_span])
            if pending:  # deferred, because this tile's convolution reads the previous tile's end
                pending[0].scatter_add(x, pending[1])
            rows = tile.output_rows.gather(image).flatten(0, 1)
            pending = tile.rows, self._project(self._expand(self._norm(rows)))
        if pending:
            pending[0].scatter_add(x, pending[1])

    def _convolve(self, x: Tensor) -> Tensor:
        """Apply the depthwise convolution to (time, mels, channels) `x`, padding only the mels."""
        image, padding = x[None].permute(0, 3, 1, 2), (0, _DEPTHWISE_PADDING)
        image = conv2d(image, self._kernel, self._bias, padding=padding, groups=x.shape[-1])
        return image[0].permute(1, 2, 0)


class PackedCnn14(_PackedNetwork):
    def __init__(self, network: Any, arithmetic: str) -> None:
        super().__init__(network)
        self._blocks = [
            (
                _ConvBatchNormRelu(block.conv1, block.bn1, arithmetic),
                _ConvBatchNormRelu(block.conv2, block.bn2, arithmetic),
            )
            for block in network.conv_blocks
        ]
        # Each block starts with the previous block's pooling, which also changes the margin.
        self._strides = [1, *(block.pool_size for block in network.conv_blocks[:-1])]

    def forward(self, decibels: Tensor, layout: PackedLayout) -> Sequence[Tensor]:
        x = self._normalize(decibels, layout)
        for stride, convolutions in zip(self._strides, self._blocks, strict=True):
            (layout, input_rows), mels = layout.downsample(stride, margin=1), x.shape[1] // stride
            pooled = layout.allocate(mels, x.shape[2], x.dtype)
            tiles = list(layout.iter_tiles(mels))
            for tile in tiles:
                rows = RowIndexer(input_rows[tile.positions].ravel(), x.device).gather(x)
                image = avg_pool2d(rows[None].permute(0, 3, 1, 2), stride)
                tile.rows.scatter(pooled, image[0].permute(1, 2, 0))
            x = pooled
            for convolution in convolutions:
                x = convolution(x, layout, tiles)
        return layout.unpack(x.mean(1, dtype=torch.float32))


class _ConvBatchNormRelu:
    """A 3x3 convolution with its batch norm folded in, followed by a ReLU."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, arithmetic: str) -> None:
        scale, shift = _fold_batch_norm(norm)
        kernel = conv.weight * scale.view(-1, 1, 1, 1)
        self._channels, self._dtype = conv.out_channels, get_activation_dtype(arithmetic)
        self._linear = None
        if conv.in_channels >= _IM2COL_MIN_CHANNELS:
            weight = kernel.permute(0, 2, 3, 1).flatten(1)
            self._linear = PackedLinear(weight, shift, arithmetic, rectified=True)
        else:
            self._kernel = kernel.to(self._dtype, memory_format=torch.channels_last)
            self._bias = shift.to(self._dtype)

    def __call__(self, x: Tensor, layout: PackedLayout, tiles: Sequence[Tile]) -> Tensor:
        _, mels, input_channels = x.shape
        output = layout.allocate(mels, self._channels, self._dtype)
        for tile in tiles:
            inputs = x[tile.input_span].to(self._dtype)
            if self._linear:
                patches = pad(inputs, (0, 0, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1)
                rows = tile.output_rows.gather(patches.permute(0, 1, 3, 4, 2))
                rows = self._linear(rows.reshape(-1, 9 * input_channels))
            else:
                image = inputs[None].permute(0, 3, 1, 2)
                image = conv2d(image, self._kernel, self._bias, padding=(0, 1))
                rows = tile.output_rows.gather(image[0].permute(1, 2, 0))
            tile.rows.scatter(output, rows.relu_())
        return output

"""ConvNeXt's depthwise convolution and layer norm as one Triton kernel. Importing it needs Triton.

cuDNN's depthwise convolution and torch's layer norm of narrow rows use a small fraction of a GPU.
All sizes are run-time arguments, so that Triton compiles the kernel once for each dtype.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_BYTES, _TILE_CHANNELS = 8192, 32  # a larger tile does not fit the registers of four warps


def convolve_and_normalize(x: Tensor, parameters: Tensor, size: int, eps: float) -> Tensor:
    """Return the ((time - size + 1) * mels, channels) result. Only the mels are padded.

    Args:
        x: Contiguous (time, mels, channels), where `channels` is a multiple of 32.
        parameters: (3 + size * size, channels) from `stack_parameters`, in the dtype of `x`.
        size: Of the square convolution kernel. It is odd.
        eps: Added to the variance.
    """
    time, mels, channels = x.shape
    position_count = (time - size + 1) * mels
    tile_positions = _TILE_BYTES // (_TILE_CHANNELS * x.dtype.itemsize)
    output = torch.empty(position_count, channels, dtype=x.dtype, device=x.device)
    launch = _compute_tile[(triton.cdiv(position_count, tile_positions),)]
    sizes = size, tile_positions, _TILE_CHANNELS
    launch(x, parameters, output, position_count, mels, channels, eps, *sizes)
    return output


def stack_parameters(kernel: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Join the (channels, 1, size, size) `kernel`, its `bias`, and the norm's affine map."""
    taps = kernel[:, 0].permute(2, 1, 0).flatten(0, 1)
    return torch.cat([torch.stack([bias, scale, shift]), taps])


def compile_kernel(device: torch.device) -> None:
    """Run the float32 kernel once on the current `device`, which raises if Triton cannot."""
    x = torch.empty(7, 1, _TILE_CHANNELS, device=device)
    convolve_and_normalize(x, x.new_empty(3 + 7 * 7, _TILE_CHANNELS), size=7, eps=1.0)


@triton.jit(do_not_specialize=["position_count", "mels"])  # type: ignore[untyped-decorator]
def _compute_tile(
    x: tl.tensor,
    parameters: tl.tensor,
    output: tl.tensor,
    position_count: tl.tensor,
    mels: tl.tensor,
    channels: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    TILE_POSITIONS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Compute all channels of a tile of positions, where a position is `time * mels + mel`."""
    first_position = tl.program_id(0) * TILE_POSITIONS
    positions = first_position + tl.arange(0, TILE_POSITIONS)[:, None]
    is_inside, mel = positions < position_count, positions % mels
    channel_offsets = tl.arange(0, TILE_CHANNELS)[None, :]
    offsets = positions.to(tl.int64) * channels + channel_offsets
    bias = parameters + channel_offsets
    scale, shift, taps = bias + channels, bias + 2 * channels, bias + 3 * channels
    mean = tl.zeros((TILE_POSITIONS, 1), tl.float32)
    squared_deviation = tl.zeros((TILE_POSITIONS, 1), tl.float32)

    for start in range(0, channels, TILE_CHANNELS):
        total = tl.zeros((TILE_POSITIONS, TILE_CHANNELS), tl.float32)
        total += tl.load(bias + start).to(tl.float32)
        for mel_tap in range(SIZE):
            mel_offset = mel_tap - SIZE // 2
            is_valid = is_inside & (mel + mel_offset >= 0) & (mel + mel_offset < mels)
            for time_tap in tl.static_range(SIZE):
                tap_offset = (mel_tap * SIZE + time_tap) * channels + start
                input_offset = (time_tap * mels + mel_offset) * channels + start
                weights = tl.load(taps + tap_offset).to(tl.float32)
                total += weights * tl.load(x + offsets + input_offset, is_valid, 0).to(tl.float32)
        tl.store(output + offsets + start, total, is_inside)
        # Chan's update of the mean and variance, which has no cancellation.
        tile_mean = tl.sum(total, 1, keep_dims=True) / TILE_CHANNELS
        deviation, difference = total - tile_mean, tile_mean - mean
        fraction = TILE_CHANNELS / (start + TILE_CHANNELS)
        mean += difference * fraction
        squared_deviation += tl.sum(deviation * deviation, 1, keep_dims=True)
        squared_deviation += difference * difference * (start * fraction)

    tl.debug_barrier()  # a thread may load what another has stored
    inverse_std = tl.rsqrt(squared_deviation / channels + eps)
    for start in range(0, channels, TILE_CHANNELS):
        values = (tl.load(output + offsets + start, is_inside).to(tl.float32) - mean) * inverse_std
        values = values * tl.load(scale + start) + tl.load(shift + start)
        tl.store(output + offsets + start, values, is_inside)

"""Collate functions for a DataLoader: lists, or padded tensors with their lengths."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aac_datasets.backends.batch_memory import allocate_batch, get_view_base
from aac_datasets.base.errors import UsageError, validate_choice

# Set on a decoded waveform, so that collation detects mixed rates in items that have no `sr`.
SAMPLE_RATE_ATTRIBUTE = "_aac_datasets_sample_rate"
_LENGTHS_ATTRIBUTE = "_aac_datasets_lengths"

_NUMBER_TYPES = (int, float, np.number, np.bool_)
_DEFAULT_TIME_AXES = {"embedding": 0, "log_mel": 0}
# The built-in sequence columns. One collate function may serve datasets that lack some of them.
_BUILTIN_KEYS = {"audio", "embedding", "log_mel", "captions", "tags", "keywords"}
_BUILTIN_KEYS |= {"competences", "annotators_ids", "audiocaps_ids"}


class BasicCollate:
    """Collate items into a dict of lists, without padding.

    Args:
        key_mode: For a key that only some items have, "intersect" drops it, "same" raises an
            error, and "union" fills in None.
    """

    def __init__(self, key_mode: str = "intersect") -> None:
        validate_choice("key_mode", key_mode, ("intersect", "same", "union"))
        self.key_mode = key_mode

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if items and all(item.keys() == items[0].keys() for item in items):
            return {key: [item[key] for item in items] for key in items[0]}
        keys = dict.fromkeys(key for item in items for key in item)
        partial_keys = [key for key in keys if not all(key in item for item in items)]
        if partial_keys and self.key_mode == "same":
            raise UsageError(f"Only some items of the batch have the keys {partial_keys}.")
        kept_keys = [key for key in keys if self.key_mode == "union" or key not in partial_keys]
        return {key: [item.get(key) for item in items] for key in kept_keys}


class AdvancedCollate(BasicCollate):
    """Collate items into tensors, padding sequences at the end of their time axis.

    Each padded key gets `<key>_lengths`, of shape (batch,). Other tensors of equal shape, numbers
    and rectangular lists of numbers are stacked. All other values stay lists.

    A call raises UsageError if a key of `fill_values` or `time_axes` is misspelled, or if
    waveforms of different sample rates would share a tensor.

    Args:
        fill_values: The keys to pad, each with its padding value.
        key_mode: As in `BasicCollate`.
        time_axes: The time axis of an item's value, by key. The default is 0 for `embedding` and
            `log_mel`, and -1 for other keys.
    """

    def __init__(
        self,
        fill_values: Mapping[str, float],
        key_mode: str = "intersect",
        *,
        time_axes: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(key_mode)
        self.fill_values = dict(fill_values)
        self.time_axes = _DEFAULT_TIME_AXES | dict(time_axes or {})
        self._custom_axis_keys = set(time_axes or {})

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        columns = super().__call__(items)
        if items and not self.fill_values.keys() | self._custom_axis_keys <= columns.keys():
            self._validate_keys({key for item in items for key in item})
        batch = {}
        for key, values in columns.items():
            if key in self.fill_values:
                axis = self.time_axes.get(key, -1)
                batch[key], lengths = _pad_values(key, values, self.fill_values[key], axis)
                batch.setdefault(f"{key}_lengths", lengths)
            else:
                batch[key] = _stack_values(values)
            if isinstance(batch[key], Tensor) and batch[key].ndim > 1:
                _validate_sample_rates(key, values, columns.get("sr", []) if key == "audio" else [])
        return batch

    def _validate_keys(self, item_keys: Collection[str]) -> None:
        """Raise for a key not in `item_keys` if it resembles one, or if nothing would be padded."""
        valid_keys = {*item_keys, *_BUILTIN_KEYS}
        pads_nothing = not any(key in item_keys for key in self.fill_values)
        for argument, keys in (
            ("fill_values", self.fill_values),
            ("time_axes", self._custom_axis_keys),
        ):
            candidates = [str(key) for key in valid_keys if key not in keys]
            for key in (key for key in keys if key not in valid_keys):
                similar = difflib.get_close_matches(str(key).lower(), candidates, 1, cutoff=0.8)
                if similar or pads_nothing:
                    raise UsageError(
                        f"{argument} has the key {key!r}, which no item has. "
                        + (f"Did you mean {similar[0]!r}? " if similar else "")
                        + f"The items have: {', '.join(sorted(map(str, item_keys)))}."
                    )


def split_padded_batch(batch: Tensor, lengths: list[int]) -> list[Tensor]:
    """Return a view of each clip of `batch`. `AdvancedCollate` reuses `batch` instead of copying.

    Args:
        batch: Contiguous and zero-padded, of shape (clips, max_length, dim).
        lengths: The frame count of each clip.
    """
    setattr(batch, _LENGTHS_ATTRIBUTE, lengths)
    _, max_length, dim = batch.shape
    return [
        batch.as_strided((length, dim), (dim, 1), row * max_length * dim)
        for row, length in enumerate(lengths)
    ]


def _recover_padded_batch(values: Sequence[Any]) -> tuple[Tensor, Tensor] | None:
    """Return the batch and its lengths if `values` is an unchanged `split_padded_batch` result."""
    batch = get_view_base(values[0])
    lengths = getattr(batch, _LENGTHS_ATTRIBUTE, ())
    if batch is None or len(lengths) != len(values):
        return None
    _, max_length, dim = batch.shape
    is_unchanged = all(
        get_view_base(value) is batch
        and (value.shape, value.storage_offset()) == ((length, dim), row * max_length * dim)
        and value.is_contiguous()
        for row, (value, length) in enumerate(zip(values, lengths, strict=True))
    )
    return (batch, torch.tensor(lengths)) if is_unchanged else None


def _pad_values(key: str, values: list[Any], fill_value: float, axis: int) -> tuple[Tensor, Tensor]:
    """Return `values` padded along `axis` and stacked, and their lengths."""
    if (fill_value, axis) == (0, 0) and (recovered := _recover_padded_batch(values)):
        return recovered
    try:
        tensors = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{key!r} cannot be padded: its values are not numeric.") from error
    # An empty value, such as a missing clip's audio, is compatible with any shape and dtype.
    non_empty = [tensor for tensor in tensors if tensor.numel()] or tensors[:1]
    first = non_empty[0]
    if first.ndim == 0:
        raise UsageError(f"{key!r} cannot be padded: its values are scalars.")
    axis %= first.ndim
    shapes = {(tensor.shape[:axis], tensor.shape[axis + 1 :], tensor.dtype) for tensor in non_empty}
    if len(shapes) > 1:
        hint = "Pass mono=True to the dataset." if key == "audio" else "Is `time_axes` right?"
        raise UsageError(f"The values of {key!r} differ in more than their length. {hint}")
    lengths = [tensor.shape[axis] if tensor.numel() else 0 for tensor in tensors]
    max_length = max(lengths)
    shape = (len(tensors), *first.shape[:axis], max_length, *first.shape[axis + 1 :])
    batch = allocate_batch(first, shape)
    for row, tensor, length in zip(batch, tensors, lengths, strict=True):
        if length:
            row.narrow(axis, 0, length).copy_(tensor)
        if length < max_length:
            row.narrow(axis, length, max_length - length).fill_(fill_value)
    return batch, torch.tensor(lengths)


def _stack_values(values: list[Any]) -> Any:
    """Return `values` as one tensor if they are numeric and of equal shape, else unchanged."""
    first = values[0]
    if isinstance(first, Tensor):
        can_stack = all(isinstance(each, Tensor) and each.shape == first.shape for each in values)
        return torch.stack(values) if can_stack else values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(first, _NUMBER_TYPES):
        return values
    try:
        return torch.tensor(values)
    except (TypeError, ValueError, RuntimeError):  # ragged, or contains None
        return values


def _validate_sample_rates(key: str, waveforms: list[Any], item_rates: list[Any]) -> None:
    rates = [getattr(waveform, SAMPLE_RATE_ATTRIBUTE, None) for waveform in waveforms]
    if None in rates and item_rates:  # the waveforms come from a transform or a custom loader
        rates = [rate.item() if isinstance(rate, Tensor) else rate for rate in item_rates]
    distinct = sorted({int(rate) for rate in rates if isinstance(rate, _NUMBER_TYPES) and rate > 0})
    if len(distinct) > 1:
        raise UsageError(
            f"The batch has {key!r} at the sample rates {', '.join(map(str, distinct))} Hz. Pass "
            f"target_sr={distinct[0]} to each dataset or, if a transform resamples, set `sr` in it."
        )

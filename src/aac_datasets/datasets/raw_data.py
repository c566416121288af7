"""The read-only containers of `AACDataset.raw_data`.

They are copies of the clip table's columns, so a modification would have no effect on the Dataset.
It raises instead. A copy or a pickle of either is a plain, writable container.
"""

from collections.abc import Mapping
from typing import Any, NoReturn


def _reject_modification(*_args: object, **_kwargs: object) -> NoReturn:
    raise TypeError(
        "raw_data is read-only. To replace a column, call add_raw_column(name, values, "
        "allow_replace=True). For a writable copy, call to_dict()."
    )


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_modification
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_modification

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class RawData(dict[str, list[Any]]):
    """A read-only dict of read-only lists, built from `columns`."""

    def __init__(self, columns: Mapping[str, list[Any]]) -> None:
        super().__init__({name: _ReadOnlyList(values) for name, values in columns.items()})

    __setitem__ = __delitem__ = __ior__ = _reject_modification
    clear = pop = popitem = setdefault = update = _reject_modification

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class RawDataCache:
    """Holds the `RawData` of one state of a Dataset. It is empty after pickling."""

    def __init__(self) -> None:
        self._state: tuple[object, ...] = ()
        self._data = RawData({})

    def get_data(self, dataset: Any, *state: object) -> RawData:
        """Return the in-memory columns of `dataset`, rebuilt if an object of `state` is new."""
        if list(map(id, state)) != list(map(id, self._state)):
            self._data, self._state = RawData(dataset.to_dict()), state
        return self._data

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

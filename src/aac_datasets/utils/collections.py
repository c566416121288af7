"""The `utils.collections` import path of aac-datasets 0.5."""

from collections.abc import Iterable, Mapping
from typing import Any

from aac_datasets.datasets.collate import BasicCollate


def list_dict_to_dict_list(
    lst: Iterable[Mapping[str, Any]], key_mode: Any = "intersect"
) -> dict[str, list[Any]]:
    """Convert the dicts of `lst` to one dict of lists. See `BasicCollate` for `key_mode`."""
    return BasicCollate(key_mode)(list(lst))

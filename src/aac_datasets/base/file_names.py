"""Match file names as users type them against the names that are stored."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence


def normalize_file_name(name: str) -> str:
    """Return `name` in Unicode form NFC, with "/" as separator and no spaces around its parts."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return posixpath.normpath("/".join(map(str.strip, parts)))


def fold_file_name(name: str) -> str:
    """Return `normalize_file_name(name)` case-folded, as a key for case-insensitive matching."""
    return normalize_file_name(name).casefold()


def remove_suffix(name: str, suffixes: Collection[str]) -> str:
    """Return `name` without its suffix, if that is in `suffixes` (lower case, with the dot)."""
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in suffixes else name


class FileNameIndex:
    """Finds stored names that differ from a typed name in form, suffix or leading directories.

    Args:
        names: The stored names.
        suffixes: File suffixes that are interchangeable and may be omitted.
    """

    def __init__(self, names: Sequence[str], suffixes: Collection[str]) -> None:
        self._suffixes = suffixes
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_subpath: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(map(normalize_file_name, names)):
            self._by_name[name].append(index)
            self._by_stem[remove_suffix(name, suffixes)].append(index)
            for subpath in _iter_subpaths(name):
                for key in {subpath, remove_suffix(subpath, suffixes)}:
                    self._by_subpath[key].append(index)

    def find_indices(self, typed_name: str) -> list[int]:
        """Return the indices in `names` of the closest matches. Several mean an ambiguous name."""
        name = normalize_file_name(typed_name)
        stem = remove_suffix(name, self._suffixes)
        lookups = [(self._by_name, name), (self._by_stem, stem)]
        lookups += [(self._by_subpath, name), (self._by_subpath, stem)]
        for subpath in _iter_subpaths(name):
            subpath_stem = remove_suffix(subpath, self._suffixes)
            lookups += [(self._by_name, subpath), (self._by_stem, subpath_stem)]
        return next((mapping[key] for mapping, key in lookups if key in mapping), [])


def _iter_subpaths(name: str) -> Iterator[str]:
    """Yield "b/c" and "c" for "a/b/c"."""
    while "/" in name:
        name = name.partition("/")[2]
        yield name

"""The queries of an evaluation, and the clips that are relevant to each."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Self

from aac_datasets.base.environment import PathLike
from aac_datasets.base.errors import DataError
from aac_datasets.base.tables import Table, read_user_sheet

_TEXT_COLUMNS = ("query", "caption")
_LIST_COLUMN, _NAME_COLUMN = "audio_filenames", "file_name"


class Queries(NamedTuple):
    """The ascending clip indices `relevant[i]` for each `texts[i]`, or no `relevant` if unknown."""

    texts: list[str]
    relevant: list[tuple[int, ...]]

    @classmethod
    def from_captions(cls, captions: Sequence[Sequence[str]]) -> Self:
        """Make each of a clip's `captions` a query, to which that clip alone is relevant."""
        pairs = [(text, (clip,)) for clip, texts in enumerate(captions) for text in texts]
        return cls([text for text, _ in pairs], [clips for _, clips in pairs])


def read_queries(source: PathLike, clip_names: Sequence[str], set_name: str) -> Queries:
    """Read a table with the column `query` or `caption`, and optionally the relevant clips.

    Those are a list in the column `audio_filenames`, as in DCASE's files, or one per row in the
    column `file_name`. In the second form, the rows with the same text are one query.

    Args:
        source: The table.
        clip_names: The name of each clip of the set.
        set_name: The set's name, for error messages.
    """
    sheet = read_user_sheet(
        Table.parse(source), lambda names: not names.isdisjoint(_TEXT_COLUMNS), "`query`"
    )
    cells = sheet.columns[next(name for name in _TEXT_COLUMNS if name in sheet.columns)]
    if not (texts := [cell.strip() for cell in cells]):
        raise DataError(f"{sheet.path} lists no queries.")
    if "" in texts:
        raise sheet.make_error(
            texts.index(""), "the query is empty. Fill it in, or remove the row."
        )
    column = next((name for name in (_LIST_COLUMN, _NAME_COLUMN) if name in sheet.columns), None)
    if column is None:
        return Queries(texts, [])
    indices = _index_names(clip_names)
    relevant: dict[tuple[str, int | None], set[int]] = defaultdict(set)
    for row, (text, names) in enumerate(zip(texts, sheet.iter_lists(column), strict=True)):
        if not any(name.strip() for name in names):
            raise sheet.make_error(row, f"`{column}` is empty. Name a clip, or remove the row.")
        for name in names:
            if (index := indices.get(name, indices.get(_normalize_name(name)))) is None:
                cause = f"{name!r} is not a clip of {set_name}, such as {clip_names[0]!r}."
                raise sheet.make_error(row, f"{cause} Correct it, or give another set.")
            relevant[text, row if column == _LIST_COLUMN else None].add(index)
    return Queries([text for text, _ in relevant], [tuple(sorted(s)) for s in relevant.values()])


def _index_names(names: Sequence[str]) -> dict[str, int | None]:
    """Map each name to its index, also in normalized form. An ambiguous form maps to None."""
    indices: dict[str, int | None] = {}
    for index, name in enumerate(map(_normalize_name, names)):
        indices[name] = None if name in indices else index
    return indices | {name: index for index, name in enumerate(names)}


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).replace("\\", "/")

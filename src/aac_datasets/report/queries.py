"""Read the queries of a run that ranks clips, with their hits."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path

from aac_datasets.base.tables import read_user_sheet
from aac_datasets.report.clip_list import Query

_REQUIRED_COLUMNS = {"query", "file_name", "rank"}


def read_queries(path: Path, clip_indices: Mapping[str, int]) -> list[Query]:
    """Read a table of `query`, `file_name`, `rank`, then `hit_N` and `score_N` for N from 1.

    Args:
        path: The table.
        clip_indices: The index of each clip that `file_name` and `hit_N` may name.
    """
    sheet = read_user_sheet(path, _REQUIRED_COLUMNS.issubset, "`query`, `file_name` and `rank`")
    columns = sheet.columns

    def find_clips(column: str) -> list[int]:
        for row, name in enumerate(columns[column]):
            if name not in clip_indices:
                raise sheet.make_error(row, f"{name!r} is not a test clip. Restore the file.")
        return [clip_indices[name] for name in columns[column]]

    hit_columns = [
        zip(find_clips(f"hit_{number}"), sheet.parse_numbers(f"score_{number}"), strict=True)
        for number in takewhile(lambda number: f"hit_{number}" in columns, count(1))
    ]
    ranks = map(int, sheet.parse_numbers("rank"))
    rows = zip(columns["query"], find_clips("file_name"), ranks, *hit_columns, strict=True)
    return [Query(text, clip, rank, hits) for text, clip, rank, *hits in rows]


def renumber_clips(queries: Sequence[Query]) -> tuple[list[Query], list[int]]:
    """Number the clips of `queries` by first use. Also return each new index's old index."""
    new_indices: dict[int, int] = {}

    def renumber(clip: int) -> int:
        return new_indices.setdefault(clip, len(new_indices))

    renumbered = [
        Query(text, renumber(clip), rank, [(renumber(hit), score) for hit, score in hits])
        for text, clip, rank, hits in queries
    ]
    return renumbered, list(new_indices)

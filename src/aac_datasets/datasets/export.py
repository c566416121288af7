"""Convert a Dataset to a DataFrame, a Hugging Face Dataset or an HTML table."""

import re
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from aac_datasets.audio import AudioInfo
from aac_datasets.base.environment import check_extra_installed
from aac_datasets.corpora import CORPORA, ClipTable
from aac_datasets.corpora.segments import get_bounds, has_segments
from aac_datasets.selection import Removal

if TYPE_CHECKING:
    import datasets

_AUDIO_METADATA_KEYS = ("sample_rate", "num_frames", "num_channels", "bits_per_sample", "encoding")
_REMOVAL_COLUMNS = ["fname", "subset", "source", "source_id"]
_ROWS_AT_EACH_END = 5
_MAX_ITEMS, _MAX_CHARACTERS = 5, 200


def build_removals_frame(removals: Sequence[Removal]) -> pd.DataFrame:
    """Return one row per clip of `removals`, with the column `reason`."""
    frames = [
        _build_clip_frame(removal.clips).assign(reason=removal.reason) for removal in removals
    ]
    if not frames:
        return pd.DataFrame(columns=[*_REMOVAL_COLUMNS, "reason"])
    return pd.concat(frames, ignore_index=True)


def _build_clip_frame(clips: ClipTable) -> pd.DataFrame:
    frame = clips.to_frame(*_REMOVAL_COLUMNS)
    if has_segments(clips):
        frame = frame.join(pd.DataFrame(get_bounds(clips), columns=["start", "end"], dtype=float))
    return frame


def build_hf_dataset(
    read_columns: Callable[[], dict[str, list[Any]]], table: ClipTable
) -> "datasets.Dataset":
    """Return the result of `read_columns` as a Dataset with the card of `table`'s corpus."""
    check_extra_installed("hf", "to_hf_dataset()", "datasets")
    from datasets import Dataset, DatasetInfo, NamedSplit

    info, split = DatasetInfo(), None
    if table.corpus in CORPORA:
        info = build_dataset_info(table.corpus)
        split = NamedSplit(re.split(r"\W", table.name.rpartition(":")[2])[0])
    columns = {name: list(map(_to_arrow_value, values)) for name, values in read_columns().items()}
    return Dataset.from_dict(columns, info=info, split=split)


def build_dataset_info(corpus_name: str) -> "datasets.DatasetInfo":
    """Return the name, homepage, citation and licence from the manifest of `corpus_name`."""
    check_extra_installed("hf", "to_dataset_info()", "datasets")
    from datasets import DatasetInfo

    manifest = CORPORA[corpus_name].manifest
    return DatasetInfo(
        dataset_name=corpus_name,
        description=manifest["name"],
        homepage=manifest["homepage"],
        citation=manifest["citation"],
        license=manifest["licence"],
    )


def _to_arrow_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return list(value.numpy()) if value.ndim > 1 else value.numpy()
    if isinstance(value, AudioInfo):
        return {name: getattr(value, name) for name in _AUDIO_METADATA_KEYS}
    return value


def get_preview_rows(row_count: int) -> list[int]:
    """Return the indices of the first and last of `row_count` rows."""
    if row_count <= 2 * _ROWS_AT_EACH_END:
        return list(range(row_count))
    return [*range(_ROWS_AT_EACH_END), *range(row_count - _ROWS_AT_EACH_END, row_count)]


def render_html_table(
    title: str, row_count: int, columns: Mapping[str, Sequence[Any]], note: str
) -> str:
    """Render a preview in which `columns` hold the values of `get_preview_rows(row_count)`."""
    lines = [
        f"<tr><th>{row}</th>"
        + "".join(_render_cell(name, values[index]) for name, values in columns.items())
        + "</tr>"
        for index, row in enumerate(get_preview_rows(row_count))
    ]
    if len(lines) < row_count:
        lines.insert(_ROWS_AT_EACH_END, f"<tr><th>…</th>{'<td></td>' * len(columns)}</tr>")
    header = "".join(f'<th style="text-align: left">{escape(name)}</th>' for name in columns)
    # The classes keep Jupyter from reading a caption's "$" as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><code>{escape(title)}</code></p>'
        f'<table class="dataframe"><thead><tr><th></th>{header}</tr></thead>'
        f"<tbody>{''.join(lines)}</tbody></table><p>{escape(note)}</p></div>"
    )


def _render_cell(column: str, value: Any) -> str:
    is_captions = column == "captions" and isinstance(value, list)
    style = "text-align: left; vertical-align: top" + "; min-width: 28em" * is_captions
    texts = [*value[:_MAX_ITEMS], *["…"] * (len(value) > _MAX_ITEMS)] if is_captions else [value]
    return f'<td style="{style}">{"<br>".join(escape(_truncate_text(text)) for text in texts)}</td>'


def _truncate_text(value: Any) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"

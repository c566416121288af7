from xml.etree import ElementTree

import pytest
import torch

from aac_datasets import AudioFolder
from aac_datasets.base.tables import write_csv

MARKUP = '<img src=x onerror="alert(1)"> & $x$'


def parse_preview(dataset):
    page = ElementTree.fromstring(dataset._repr_html_().replace("<br>", "\n"))
    return [[cell.text for cell in row] for row in page.iter("tr")], page.findall("p")[-1].text


@pytest.fixture
def table_path(tmp_path):
    """Twelve clips without audio files, which the preview must not open."""
    rows = [[f"<{number}>.wav", MARKUP, f"Caption {number}"] for number in range(12)]
    write_csv(tmp_path / "<mine>.csv", ["file_name", "caption_1", "caption_2"], rows)
    return tmp_path / "<mine>.csv"


def test_repr_html_escapes_first_and_last_rows(table_path):
    (header, *rows), note = parse_preview(AudioFolder(table_path, transform=pytest.fail))
    assert header[1:3] == ["fname", "captions"]
    assert [row[0] for row in rows] == [*"01234", "…", "7", "8", "9", "10", "11"]
    assert rows[-1][1:3] == ["<11>.wav", f"{MARKUP}\nCaption 11"]
    assert note == "0 of 12 clips are here. Read on access, and not shown: audio, sr, duration."


def test_repr_html_uses_selected_rows_and_columns(table_path):
    dataset = AudioFolder(table_path, flat_captions=True)
    dataset.add_raw_column("<b>", [torch.zeros(999)] * 24)
    dataset.column_names = ["captions", "<b>"]
    (header, *rows), _ = parse_preview(dataset)
    assert header == [None, "captions", "<b>"]
    assert rows[-1][:2] == ["23", "Caption 11"]
    assert (len(rows[-1][2]), rows[-1][2][-1]) == (201, "…")


def test_repr_html_renders_empty_dataset(table_path):
    (header, *rows), _ = parse_preview(AudioFolder(table_path, exclude=table_path))
    assert ("fname" in header, rows) == (True, [])

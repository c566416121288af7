import csv
import io
import json
import math
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aac_datasets.base.errors import DataError
from aac_datasets.base.tables import (
    NoHeaderError,
    Sheet,
    parse_user_sheet,
    read_text,
    read_user_sheet,
    write_csv,
    write_exact_csv,
)
from tests.support.properties import seeded

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
SPECIAL_CELLS = st.text("=-+@'\", ;|\t\r\né€1.", max_size=6) | st.sampled_from(
    ["NA", "007", "-ab_3.ogg"]
)
ROWS = st.lists(st.tuples(SPECIAL_CELLS, SPECIAL_CELLS), min_size=1, max_size=5).map(
    lambda rows: [[str(number), *row] for number, row in enumerate(rows)]
)
HEADER = ["file_name", "x", "y"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "a.csv"


def read_rows(path, **options):
    sheet = read_user_sheet(path, set(HEADER).issubset, "file_name", **options)
    return list(map(list, zip(*sheet.columns.values(), strict=True)))


def read_raw_cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return [cell for row in csv.reader(file) for cell in row]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "template", ["{}", "caf{}", "file_name,caption\r\nb.wav,5{}\r\n", "x" * 9999 + "{}"]
)
def test_read_text_decodes_non_ascii_character(path, encoding, template):
    for letter in "éÅßñœÿ€°½“\N{RIGHT SINGLE QUOTATION MARK}…\xa0":
        path.write_bytes(template.format(letter).encode(encoding))
        assert read_text(path) == template.format(letter)


@seeded
@given(st.text(st.characters(exclude_characters="\0\ufeff", exclude_categories=["Cs"])))
def test_read_text_round_trips_utf8(path, text):
    path.write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize("content", [b"PK\x03\x04\0", "a,b".encode("utf-16")[:-1], b"a\x81\xe9"])
def test_read_text_refuses_invalid_unicode(path, content):
    path.write_bytes(content)
    with pytest.raises(DataError, match="Save it as UTF-8"):
        read_text(path)


def test_write_csv_guards_formulas(path):
    formulas = ["=1+1", "+A1", "@x", "-2+cmd|x", "-ab_30.flac", "-", "-007", "'=1"]
    write_csv(path, ["=a"], ([cell] for cell in [*formulas, " =1", "'quoted", "-1.5", -2]))
    guarded = [f"'{cell}" for cell in ["=a", *formulas]]
    assert read_raw_cells(path) == [*guarded, " '=1", "'quoted", "-1.5", "-2"]
    write_exact_csv(path, ["=a"], ([cell] for cell in formulas))
    assert read_raw_cells(path) == ["=a", *formulas]


@seeded
@given(ROWS)
def test_write_csv_round_trips_any_text(path, rows):
    write_csv(path, HEADER, rows)
    assert read_rows(path) == rows
    for cell in read_raw_cells(path):
        assert not cell.lstrip(" ").startswith(("=", "+", "@", "\t", "\r"))
        assert not cell.lstrip(" ").startswith("-") or math.isfinite(float(cell))


@seeded
@given(
    ROWS,
    st.sampled_from(ENCODINGS),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([HEADER, [" File Name", "X ", "Y"], ["FILE-NAME", "x", "y", "", ""]]),
    st.sampled_from([[], [["My café"], []], [["sep=;"], ["", "", ""]]]),
    st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_read_user_sheet_accepts_any_dialect(
    path, rows, encoding, delimiter, newline, quoting, header, title, blank_rows
):
    write_csv(path, HEADER, rows)
    with path.open(newline="", encoding="utf-8") as file:
        body = [each for row in list(csv.reader(file))[1:] for each in (row, *blank_rows)]
    lines = []
    for row in [*title, header, *body]:
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(row)
        lines.append(line.getvalue().removesuffix("\r\n"))
    path.write_bytes(newline.join(lines).encode(encoding))
    assert read_rows(path) == rows


@seeded
@given(st.text("a,;\" \r\n`'", max_size=30))
def test_parse_user_sheet_returns_table_or_reports_line(body):
    try:
        sheet = parse_user_sheet(Path("a.csv"), f"x,y\n{body}", {"x"}.issubset, "x")
    except DataError as error:
        assert str(error).startswith("a.csv, line ")  # noqa: PT017
    else:
        assert len(sheet.columns["x"]) == len(sheet.columns["y"]) == len(sheet.lines)
        assert sheet.lines == sorted(set(sheet.lines))


def test_read_user_sheet_skips_lines_rejected_by_keep(path):
    path.write_bytes(b'Title\r\nfile_name,x,y\r\n",1,2\r\nb,3,4\r\nb,5,6,7\r\n')
    assert read_rows(path, keep=lambda line: line.startswith("b,3")) == [["b", "3", "4"]]
    with pytest.raises(DataError, match="line 5, has 4 fields"):
        read_rows(path, keep=lambda line: line.startswith("b"))


def make_sheet(*cells):
    return Sheet(Path("a.csv"), {"t": list(cells)}, list(range(2, len(cells) + 2)))


def test_sheet_parses_numbers_and_times():
    numbers = make_sheet("0,04", " \N{MINUS SIGN}1,5 ", "1,234", "2E-1", "").parse_numbers("t")
    assert numbers == pytest.approx([0.04, -1.5, 1.234, 0.2, math.nan], nan_ok=True)
    assert make_sheet("1:02.5", "01:01:02,500", "7").parse_seconds("t") == [62.5, 3662.5, 7]


@pytest.mark.parametrize(
    "cells", [("5", "1,234"), ("0.5", "1,5"), ("1", "inf"), ("1", "1_0"), ("0:01", "1:75")]
)
def test_parse_seconds_reports_line_of_ambiguous_number(cells):
    with pytest.raises(DataError, match=f"a.csv, line 3: .*'{cells[1]}'"):
        make_sheet(*cells).parse_seconds("t")


@pytest.mark.parametrize(
    "content",
    [
        "file_name,x\r\na,1\r\n".encode("utf-8-sig") + "file_name,x\r\nb,2\r\n".encode("utf-8-sig"),
        "file_name,x\r\na,1\r\n".encode("utf-16") + "file_name,x\r\nb,2\r\n".encode("utf-16"),
        "\ufefffile_name,x\na,1\nb,2\n".encode("utf-8-sig"),
        b"file_name,x\r\na,1\r\nb,2\r\n\x1a",
        b"```\n|file_name|x|\n| --- |:-:|\n|a|1|\n|b|2|\n```\n",
    ],
    ids=["joined", "joined UTF-16", "two BOMs", "copy a+b", "Markdown"],
)
def test_read_user_sheet_ignores_concatenation_and_markdown(path, content):
    path.write_bytes(content)
    sheet = read_user_sheet(path, {"file_name"}.issubset, "`file_name`")
    assert sheet.columns == {"file_name": ["a", "b"], "x": ["1", "2"]}


def parse_text(text, name="a.csv", required_column="file_name"):
    return parse_user_sheet(Path(name), text, {required_column}.issubset, required_column).columns


def test_parse_user_sheet_reports_line_of_late_header():
    rows = "".join(f"a{index}.wav,x\n" for index in range(300))
    with pytest.raises(DataError, match="line 301, looks like the header") as raised:
        parse_text(f"{rows}file_name,caption\nz.wav,x\n")
    assert not isinstance(raised.value, NoHeaderError)  # which a directory's reader only logs


@pytest.mark.parametrize("last_row", ["Total,,3", 'Grand total:,2,"1,234.5"', ",SUM,0:03"])
def test_parse_user_sheet_drops_total_row(last_row, caplog):
    columns = parse_text(f"file_name,caption,duration\na.wav,x,1\nb.wav,y,2\n{last_row}\n")
    assert columns["file_name"] == ["a.wav", "b.wav"]
    assert "line 4, is skipped as a row of totals" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "Field notes\n\nword\ndog\ntennis ball\n",
        "sep=,\nword\ndog\ntennis ball\n",
        "Details,Values\nword,count\ndog,3\ntennis ball,12\n",
        "word,count\ndog,3\ntennis ball,12\nTotal,15\n",
        "dog,3\nword,count\ntennis ball,12\n",
    ],
)
def test_parse_user_sheet_separates_rows_from_titles_without_file_names(text):
    assert parse_text(text, required_column="word")["word"] == ["dog", "tennis ball"]


def test_parse_user_sheet_keeps_free_text_that_was_sorted_above_header():
    texts = parse_text("A dog\nécho\nquery\nrain on a roof\n", required_column="query")["query"]
    assert texts == ["A dog", "écho", "rain on a roof"]


def test_parse_user_sheet_keeps_data_row_that_contains_total():
    assert parse_text("file_name,caption\na.wav,x\nb.wav,Total\n")["caption"] == ["x", "Total"]
    words = parse_text("word,valence\nsad,1\ntotal,5\n", required_column="word")["word"]
    assert words == ["sad", "total"]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "list"])
def test_parse_user_sheet_reads_pandas_json(orient):
    columns = {"file_name": ["a.wav", "b.wav"], "caption": ["x", "y"]}
    text = json.dumps(columns) if orient == "list" else pd.DataFrame(columns).to_json(orient=orient)
    assert parse_text(text, "a.json") == columns

"""The readers of transcripts and ratings."""

import numpy as np
import pytest

from aac_datasets.base.errors import DataError
from aac_datasets.base.tables import Table
from aac_datasets.speech.emotion.annotations import clean_text, read_ratings, read_transcript


def test_clean_text_removes_case_and_punctuation():
    text = "C'est  \N{RIGHT SINGLE QUOTATION MARK}E\N{COMBINING ACUTE ACCENT}té, « peut-être » !"
    assert clean_text(text) == "cest été peutêtre"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('start,end,text\n0.5,1.25,"Ah, ça !"\n1.25,61,\n61,62,oui\n', "utf-8"),
        ("Mon titre\r\nText;Start;Stop\r\noui;61;62\r\n\r\nAh, ça !;0,5;1,25\r\n", "cp1252"),
        ("Start (s)\tEnd (s)\ttext\n0:00.5\t0:01.25\tAh ça\n1:01\t1:02\toui\n", "utf-16"),
        ('0.500000\t1.250000\t"Ah, ça\n\\\t80.0\t900.0\n61.000000\t62.000000\toui\n', "utf-8-sig"),
        ('"5e-1"\t"1.25"\t"Ah ça"\n"61"\t"62"\t"oui"', "utf-8"),
        ("0,500000\t1,250000\tAh ça\r\n3,000000\t3,000000\r\n61,000000\t62,000000\toui", "utf-8"),
    ],
)
def test_read_transcript_accepts_common_formats(write_file, text, encoding):
    path = write_file("a.txt", text, encoding)
    result = read_transcript(Table(path, encoding=encoding) if encoding == "cp1252" else path)
    assert (result.starts.tolist(), result.ends.tolist()) == ([0.5, 61], [1.25, 62])
    assert result.texts == ["ah ça", "oui"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,end,text\n0,1,a\n3,2,b", "line 3, runs from 3 to 2 s"),
        ("start,end,text\n,1,a", "line 2, runs from nan"),
        ("start,end,text\n0,1e9,a", "24 hours"),
        ("start,end,text\n0,soon,a", "line 2: 'soon'"),
        ("start,end,text\n0,1,oui, non", "line 2, has 4 fields"),
        ("1\t1\ta\n2\t2\tb", "only point labels"),
        ("start,end,paroles\n0,1,oui", "Rename `paroles`"),
        ("", "is empty"),
        ("just some words", "no header row"),
    ],
)
def test_read_transcript_rejects_invalid_file(write_file, text, message):
    with pytest.raises(DataError, match=message):
        read_transcript(write_file("a.csv", text))


@pytest.mark.parametrize(
    ("name", "text", "is_single_target"),
    [
        ("a.csv", "time,valence,arousal\n0,9,0.2\n0.04,9,-0.4\n", False),
        ("a.csv", "Time (s);Arousal 1;Arousal 2\n0,04;-0,4;NA\n0;0,1;0,3\n0,08;;\n", False),
        ("a.csv", "time,arousal_mean,arousal_std\n0,0.2,0.7\n0.04,-0.4,0.7\n", False),
        ("a.csv", "time,Anna,Max,Mean,SD\n0,0.1,0.3,0.2,0.1\n0.04,-0.4,-0.4,-0.4,0\n", True),
        ("a.csv", "time,Anna,Max,St. dev.\n0,0.1,0.3,0.1\n0.04,-0.4,-0.4,0\n", True),
        ("a.csv", "time;FM1 ;FM2 ;FF3\n0.00;0.1;0.2;0.3\n0.04;-0.4;-0.3;-0.5\n", True),
        (
            "a.arff",
            "@relation GOLD\n\n@attribute Instance_name string\n@attribute frameTime numeric\n"
            "@attribute GoldStandard numeric\n\n\n@data\n\n% gold\na,0.00,0.2\n\na,0.04,-0.4\n",
            True,
        ),
    ],
)
def test_read_ratings_averages_raters(write_file, name, text, is_single_target):
    result = read_ratings(write_file(name, text), "arousal", is_single_target=is_single_target)
    np.testing.assert_allclose(result, [[0, 0.04], [0.2, -0.4]])


def test_read_ratings_ignores_other_target(write_file):
    path = write_file("a.csv", "time,valence\n0,1\n")
    assert (
        read_ratings(path, "arousal")
        is read_ratings(path, "arousal", is_single_target=True)
        is None
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "time,a\n0,1\n0,2", "line 3, repeats the time 0"),
        ("a.csv", "time,a\n,1", "line 2, has no time"),
        ("a.csv", "time,a\n0,high", "line 2: 'high'"),
        ("a.csv", "time,row,a\n" + "".join(f"{i},{i},0\n" for i in range(30)), "`row` is strictly"),
        ("a.arff", "@attribute frameTime numeric\n@attribute a real\n@data\n0,1\n1", "line 5, has"),
        ("a.arff", "@relation cut", "lacks `@data`"),
    ],
)
def test_read_ratings_rejects_invalid_file(write_file, name, text, message):
    with pytest.raises(DataError, match=message):
        read_ratings(write_file(name, text), "arousal", is_single_target=True)

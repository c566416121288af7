"""Segments of one file are separate clips in every selection, and round-trip through exports."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aac_datasets import AudioFolder, compare, evaluate, write_report
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.base.tables import write_csv
from aac_datasets.corpora.segments import get_bounds, get_clip_names
from aac_datasets.corpora.user_data import read_path
from aac_datasets.metrics import read_candidates, write_candidates
from aac_datasets.selection import Criteria, apply_criteria, parse_spec, read_selection
from aac_datasets.selection.availability import check_availability
from aac_datasets.selection.overlap_files import write_kept_clips
from aac_datasets.speech.transcription.corpora import read_speech
from tests.support.archives import make_noise_clip
from tests.support.properties import seeded

FILE_NAMES = ["a.wav", " lead.wav", "-ab_30.wav", "'=x.wav", "deep/é, b.wav", "=1.wav"]
HEADER = "file_name,start,end,caption,source,source_id\n"
SEGMENTS = "a.wav,0.1,0.3,one,fsd,1\na.wav,1,2,two,fsd,2\na.wav,2.5,,three,fsd,3\n"
NAMES = ["a.wav#t=0.1,0.3", "a.wav#t=1.0,2.0", "a.wav#t=2.5,"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segments")
    (directory / "deep").mkdir()
    for name in FILE_NAMES:
        (directory / name).write_bytes(make_noise_clip(name, 4, 8000))
    (directory / "segments.csv").write_text(HEADER + SEGMENTS)
    return directory


def select_names(spec, **criteria):
    selection = parse_spec(str(spec), spec.parent, Criteria(**criteria))
    return get_clip_names(check_availability(selection, read_selection(selection)).table)


def test_duration_limits_measure_segments(directory):
    path = directory / "segments.csv"
    assert select_names(path, min_duration=0.2, max_duration=1) == NAMES[:2]
    assert select_names(path, min_duration=1.2, max_duration=1.5) == NAMES[2:]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("a.wav,1.5,2.5", NAMES[::2]),
        ("a.wav,0.3,1", NAMES),
        ("a.wav,,", []),
        ("a.wav,1.9,", NAMES[:1]),
    ],
)
def test_exclude_removes_overlapping_segments(directory, row, expected):
    (directory / "other.csv").write_text(f"file_name,start,end\n{row}")
    assert select_names(directory / "segments.csv", exclude=directory / "other.csv") == expected


def test_overlap_files_name_segments(directory, tmp_path):
    (tmp_path / "ids.csv").write_text("source,source_id\nfreesound,2")
    comparison = compare(directory / "segments.csv", tmp_path / "ids.csv", root=tmp_path)
    assert comparison.pairs["file_name_a"].tolist() == [NAMES[1]]
    comparison.write_pairs(tmp_path / "pairs.csv")
    copy = shutil.copytree(directory, tmp_path / "copy")
    for each in (directory, copy):
        assert select_names(each / "segments.csv", exclude=tmp_path / "pairs.csv") == NAMES[::2]
    comparison.write_kept(directory / "kept.csv")
    assert select_names(directory / "kept.csv") == NAMES[::2]


def test_write_kept_drops_same_audio_without_ids(directory, tmp_path):
    (directory / "other.csv").write_text("file_name,start,end\na.wav,1.5,2.5")
    comparison = compare(directory / "segments.csv", directory / "other.csv", root=tmp_path)
    comparison.write_kept(directory / "kept.csv")
    assert select_names(directory / "kept.csv") == NAMES[::2]


def test_evaluate_joins_segments(directory, tmp_path):
    path = tmp_path / "candidates.csv"
    path.write_text(
        'file_name,start,end,caption\nx/a.flac,1,2,two\na,2.5,,three\n"a.wav#t=0.1,0.30",,,one'
    )
    assert evaluate(path, directory / "segments.csv").corpus["bleu_1"] == pytest.approx(1)
    with pytest.raises(DataError, match="could be"):
        evaluate({"a.wav": "one"}, directory / "segments.csv", partial=True)
    with pytest.raises(DataError, match="not clips"):
        evaluate({"a.wav#t=0,1": "one"}, directory / "segments.csv", partial=True)


def test_overlap_refuses_repeated_spec(directory, tmp_path, cli):
    path, link = directory / "segments.csv", tmp_path / "link"
    link.symlink_to(directory)
    for first, second in [
        *((path, other) for other in (path, link / path.name, f"{path}::encoding=ascii")),
        ("clotho:dev", "Clotho@v2.1:dev"),
    ]:
        with pytest.raises(UsageError, match="the same SPEC"):
            compare(first, second, root=tmp_path)
    assert cli("overlap", path, path, "--kept", tmp_path / "kept.csv").returncode == 2
    assert not (tmp_path / "kept.csv").exists()


def test_apply_criteria_separates_unknown_durations(tmp_path):
    path = tmp_path / "absent.csv"
    path.write_text(HEADER + SEGMENTS)
    selection = parse_spec(str(path), tmp_path, Criteria(min_duration=0.5))
    table, removals = apply_criteria(
        selection, read_selection(selection), keep_unknown_duration=False
    )
    assert [get_clip_names(each) for each in (table, *(r.clips for r in removals))] == [
        [NAMES[index]] for index in (1, 0, 2)
    ]
    write_report(path, tmp_path / "page.html", root=tmp_path, min_duration=0.5)
    assert "1 clip (duration unknown" in (tmp_path / "page.html").read_text()


TEXTS = (
    st.text("=-+@'\"[], ;|\t\n\\é1a", min_size=1, max_size=8)
    | st.sampled_from(["NA", "007", "['a', 'b']", "[]", "[music] x", "'=1", "```"])
).filter(lambda text: text == text.strip())
BOUNDS = st.sampled_from([(None, None), (None, 1e-5), (0.1, 0.1 + 0.2), (1.5, None), (1.0, 2.0)])
CLIPS = st.dictionaries(
    st.tuples(st.sampled_from(FILE_NAMES), BOUNDS),
    st.lists(TEXTS, max_size=3),
    min_size=1,
    max_size=5,
)


def describe_clips(table):
    files = zip(table.get_audio_paths(), get_bounds(table), strict=True)
    return dict(zip(files, table.values("captions"), strict=True))


@settings(seeded, max_examples=60)
@given(CLIPS, st.booleans())
def test_exports_round_trip(directory, clips, has_tasks):
    records = [
        {"file_name": name, "start": start, "end": end, "captions": texts}
        | {"source": "freesound", "source_id": index}
        | ({"task": "long"} if has_tasks else {})
        for index, ((name, (start, end)), texts) in enumerate(clips.items())
    ]
    source, export = directory / "source.jsonl", directory / "export.csv"
    source.write_text("\n".join(map(json.dumps, records)))
    expected = {(f"{directory}/{name}", bounds): texts for (name, bounds), texts in clips.items()}
    dataset = AudioFolder(source)
    table = dataset.table
    assert describe_clips(table) == expected

    write_kept_clips(export, table, "")
    assert describe_clips(read_path(export)) == expected
    assert read_path(export).values("source_id") == table.values("source_id")

    dataset.to_pandas().to_csv(export)
    assert describe_clips(read_path(export)) == expected

    names, first_captions = get_clip_names(table), [(*texts, "x")[0] for texts in clips.values()]
    write_candidates(export, names, first_captions)
    assert read_candidates(export) == dict(zip(names, first_captions, strict=True))

    rows = [(path, *bounds, "a text") for path, bounds in expected]
    write_csv(export, ("file_name", "start", "end", "text"), rows)
    assert describe_clips(read_speech(export)).keys() == expected.keys()

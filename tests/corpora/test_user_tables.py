"""The one reader of users' tables: formats, options, encodings and limits."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from aac_datasets import Table, evaluate
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.corpora.segments import get_clip_names
from aac_datasets.corpora.user_data import read_path
from aac_datasets.metrics import read_candidates
from aac_datasets.selection import parse_spec, read_selection
from aac_datasets.speech.transcription.corpora import read_speech

INPUTS = Path(__file__).parent / "inputs"


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="list.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def read_captions(spec, read=read_path):
    table = read(spec)
    return dict(zip(get_clip_names(table), table.values("captions"), strict=True))


def get_scores(candidates, references, **options):
    scores = evaluate(candidates, references, resamples=10, **options)
    return [scores.corpus[name] for name in ("bleu_1", "rouge_l", "cider_d")]


@pytest.mark.parametrize(
    "text",
    [
        "file_name,start,end,caption\na.wav,0,1,x\na.wav,2,3,y\na.wav,0.0,1.0,z\nb.wav,,,w",
        "file_name;Start time;End time;text\na.wav;;1;x\na.wav;0:02;3;y\na.wav;0;1;z\nb.wav;0;;w",
        'file_name,caption\n"a.wav#t=0,1",x\n"a.wav#t=2,3",y\n"a.wav#t=0.0,1.0",z\nb.wav,w',
    ],
)
def test_read_path_cuts_segments(write_file, text):
    expected = {"a.wav#t=0.0,1.0": ["x", "z"], "a.wav#t=2.0,3.0": ["y"], "b.wav": ["w"]}
    assert read_captions(write_file(text)) == expected


def test_read_path_cuts_nemo_segments(write_file):
    records = [
        {"audio_filepath": "a.wav", "offset": 0.1, "duration": 0.2, "text": "x"},
        {"audio_filepath": "a.wav", "offset": 2, "duration": 1, "text": "y"},
        {"audio_filepath": "b.wav", "duration": 4, "text": "z"},
    ]
    path = write_file("\n".join(map(json.dumps, records)), "manifest.jsonl")
    expected = {"a.wav#t=0.1,0.3": ["x"], "a.wav#t=2.0,3.0": ["y"], "b.wav": ["z"]}
    assert read_captions(path) == read_captions(path, read_speech) == expected
    assert read_captions(f"{path}::start=::end=") == {"a.wav": ["x", "y"], "b.wav": ["z"]}


def test_read_path_rejects_duration_beside_assigned_start(write_file):
    path = write_file("file_name,at,duration\na.wav,1,2")
    with pytest.raises(DataError, match="column `duration`"):
        read_path(f"{path}::start=at")
    assert read_captions(f"{path}::start=at::end=") == {"a.wav#t=1.0,": []}


@pytest.mark.parametrize(
    ("columns", "options", "warns"),
    [
        ("onset,offset", "", True),
        ("Start (s),End (s)", "", True),
        ("onset,offset", "::start=::end=", False),
        ("start_s,ytid", "", False),
    ],
)
def test_read_path_warns_of_ignored_time_column(write_file, caplog, columns, options, warns):
    path = write_file(f"file_name,{columns}\na.wav,1,2")
    assert read_captions(f"{path}{options}") == {"a.wav": []}
    assert ("Reading whole files" in caplog.text) == warns


def test_read_path_keeps_whole_files_for_video_times_and_unused_roles(write_file):
    path = write_file("file_name,youtube_id,start_time,end_time\na.wav,7fmOlUlwoNg,30,40")
    assert read_captions(path) == {"a.wav": []}
    assert read_path(path).values("source_id") == ["7fmOlUlwoNg"]
    path = write_file("file_name,start,end\na.wav,Monday,Friday")
    assert read_path(f"{path}::start=::end=").values("csv_end") == ["Friday"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,start,end\na.wav,2,1", "line 2, runs from 2"),
        ("file_name,start,end\na.wav,-1,1", "line 2, runs from -1"),
        ("file_name,start,end\na.wav,1,1e999", "line 2, runs from 1"),
        ("file_name,start_ms\na.wav,0\na.wav,500", "column `start_ms`"),
        ("file_name,start,duration\na.wav,1,2", "column `duration`"),
        ("file_name,start,duration\na.wav,0,2", "column `duration`"),
        ("file_name,t_start,t_end\na.wav,0,1\na.wav,1,2", "column `t_start`"),
        ("file_name,from,to\na.wav,0,1\na.wav,1,2", "column `from`"),
        ('file_name,caption\na.wav,"Come in\nb.wav,x\nc.wav,y"', "line 2: a quoted cell runs on"),
        ("file_name,caption\na.wav,x\ncaption,file_name\ny,b.wav", "line 3, is a header"),
        ("file_name,captions\na.wav,['a' ... 'z']", "line 2.*abbreviated"),
        ('{"file_name": "a.wav"}\n\n{"file_name": "b', "line 3, is not valid JSON"),
        ('{"file_name": "a.wav"}\n7', "line 2: expected an object"),
        ('[{"file_name": "a.wav"}, {"caption": "x"}]', "record 2, has no file name"),
        ('{"a.wav": "x", "a.wav": "y"}', "'a.wav' twice"),
        ('{"file_name": "a.wav", "caption": "\\ud800"}', "unpaired surrogate"),
        ('{"images": [{"id": 1}], "annotations": [{"image_id": 2, "caption": "x"}]}', "id '2'"),
        pytest.param('{"a": ' + "[" * 100_000, "nested too deeply", id="nested"),
    ],
)
def test_read_path_reports_invalid_table(write_file, text, message):
    with pytest.raises(DataError, match=message):
        read_path(write_file(text))


@pytest.mark.parametrize("format_list", [repr, json.dumps, lambda texts: str(np.array(texts))])
def test_read_path_splits_list_cells(write_file, format_list):
    texts = ["It's a dog, " * 9 + "barking.", 'A "bell"\nrings \\ é 🔔']
    cell = format_list(texts).replace('"', '""')
    path = write_file(f'file_name,captions\na.wav,"{cell}"\nb.wav,[]')
    assert read_captions(path) == {"a.wav": texts, "b.wav": []}


@pytest.mark.parametrize(
    "text", ["[music] A band plays", "[music]", "[1]", "[...]", "['tis late]", "('a')", "['a'] b"]
)
def test_read_path_keeps_bracketed_caption(write_file, text):
    assert read_captions(write_file(f"file_name,caption\na.wav,{text}")) == {"a.wav": [text]}


def test_evaluate_scores_list_cells_as_columns():
    scores = get_scores(INPUTS / "list_cands.csv", INPUTS / "list_refs.csv")
    assert scores == get_scores(INPUTS / "list_cands.csv", INPUTS / "list_refs_rows.csv")
    assert scores[2] == pytest.approx(3.62, abs=0.005)


@pytest.mark.parametrize("name", ["references_dcase.csv", "references_coco.json"])
def test_evaluate_reads_dcase_and_coco_references(name):
    scores = get_scores(INPUTS / "predictions.csv", INPUTS / name)
    assert scores == pytest.approx([0.9231, 0.7780, 2.7010], abs=5e-5)


def test_evaluate_joins_coco_results_by_image_id(write_file):
    references = {
        "images": [{"id": 7, "file_name": "a.wav"}, {"id": 8, "file_name": "b.wav"}],
        "annotations": [{"image_id": 8, "caption": "rain"}, {"image_id": 7, "caption": "a dog"}],
    }
    results = [{"image_id": 8.0, "caption": "rain"}, {"image_id": 7, "caption": "a dog"}]
    paths = [
        write_file(json.dumps(each), f"{type(each).__name__}.json")
        for each in (results, references)
    ]
    assert get_scores(*paths)[:2] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    "row",
    [
        *(
            "file_name\nY{}.wav",
            "file_name\n{}.wav",
            "file_name\ntest/{}_{}.flac",
            "youtube_id\n{}",
        ),
        *("file_name\nY{}_{}000_{}000", "youtube_id,start_time\n{},{}", "file_name\n{3}.wav"),
    ],
)
def test_evaluate_joins_audiocaps_names(write_file, real_root, row):
    header, pattern = row.split("\n")
    table = read_selection(parse_spec("audiocaps:test", real_root))
    lines = [f"{header},caption_predicted"]
    for name, caption in read_candidates(INPUTS / "audiocaps_names.csv").items():
        index = table.values("youtube_id").index(name[1:-4])
        start, caption_ids = (table.value(c, index) for c in ("start_time", "audiocaps_ids"))
        lines.append(f"{pattern.format(name[1:-4], start, start + 10, caption_ids[0])},{caption}")
    path = write_file("\n".join(lines))
    scores = get_scores(path, "audiocaps:test", root=real_root, partial=True)
    assert scores == pytest.approx([0.2067, 0.1960, 0.0178], abs=5e-5)


def test_read_path_finds_audio_of_youtube_ids(write_file):
    path = write_file("youtube_id,start_time,caption\n7fmOlUlwoNg,20,x\nYyL3gKa6YLo,30,y")
    for name in ("Y7fmOlUlwoNg.wav", "YyL3gKa6YLo_30.flac", "YyL3gKa6YLo_90.flac"):
        write_file(b"", f"audio/{name}")
    expected = {"Y7fmOlUlwoNg.wav": ["x"], "YyL3gKa6YLo_30.flac": ["y"]}
    assert read_captions(Table(path, audio_directory="audio")) == expected


def test_read_path_keeps_rows_above_sorted_header():
    names = read_path(INPUTS / "sorted.csv").values("fname")
    assert names == ["bell.wav", "car.wav", "dog.wav", "rain.wav", "wind.wav"]
    assert read_path(INPUTS / "ids_sorted.csv").values("source_id") == ["12345", "34567"]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a.wav\nb.flac\nfile_name", ["a.wav", "b.flac"]),
        ("007,x\nfile_name,caption\n008,y", ["007", "008"]),
        ("a dog,x\nfile_name,caption\nsoft rain,y", ["a dog", "soft rain"]),
        ("My clips\na.wav,x\nfile_name,caption\nz.wav,y", ["a.wav", "z.wav"]),
        ('Exported,2024\nThe "list.csv\nfile_name,caption\nz.wav,y', ["z.wav"]),
        ("file_name,caption\n```a.wav,x", ["```a.wav"]),
    ],
)
def test_read_path_distinguishes_rows_from_titles(write_file, text, names):
    assert read_path(write_file(text)).values("fname") == names


def test_read_speech_keeps_unescaped_quotes():
    texts = list(read_captions(INPUTS / "quotes.tsv", read_speech).values())
    assert (len(texts), texts[0]) == (5, ['"Come in, said the baker.'])
    assert read_captions(INPUTS / "leading_quote.tsv", read_speech) == {
        "v1.mp3": ['"Come in," said the baker.'],
        "v2.mp3": ["The kettle is on."],
    }


@pytest.mark.parametrize(
    ("cell", "text"), [('"Go."', '"Go."'), ('"""Go."""', '"Go."'), ('"Go\non."', "Go on.")]
)
def test_read_speech_reads_common_voice_layout(write_file, cell, text):
    audio = write_file(b"", "clips/v1.mp3")
    table = read_speech(write_file(f"client_id\tpath\tsentence\nc1\tv1.mp3\t{cell}", "dev.tsv"))
    assert table.get_audio_paths() == [str(audio)]
    assert (table.values("captions"), table.values("speaker")) == ([[text]], ["c1"])


def test_read_path_reads_hugging_face_directory(write_file, tmp_path, caplog):
    for name in ("test/data/a.wav", "train/a.wav", "train/b.wav", "train/more/c.wav"):
        write_file(b"", name)
    write_file('{"file_name": "data/a.wav", "caption": ["x", "y"], "n": 1}', "test/metadata.jsonl")
    write_file("file_name,transcription\na.wav,z\nc.wav,w", "train/metadata.csv")
    write_file("title,year\nA,1", "notes/metadata.csv")
    expected = {"a.wav": ["z"], "b.wav": [], "more/c.wav": ["w"]}
    assert read_captions(tmp_path / "train", read_speech) == expected
    expected = {f"train/{name}": texts for name, texts in expected.items()}
    assert read_captions(tmp_path) == {"test/data/a.wav": ["x", "y"], **expected}
    assert read_path(tmp_path).values("n") == ["1", "", "", ""]
    assert "1 audio files are in no metadata file" in caplog.text


def test_table_names_columns_directory_and_encoding(write_file, tmp_path):
    text = "Clip,Описание,Short,caption,From,To\na.wav,Собака,лай,unused,1,2"
    columns = {"file_name": "Clip", "caption": ["Описание", "Short"], "start": "From", "end": "To"}
    path = write_file(text.encode("cp1251"), "meta/list.csv")
    source = Table(path, columns=columns, audio_directory="../wav", encoding="cp1251")
    assert Table.parse(str(source)) == source
    table = read_selection(parse_spec(str(source), tmp_path))
    assert table.get_audio_paths() == [f"{tmp_path}/wav/a.wav"]
    assert read_captions(source) == {"a.wav#t=1.0,2.0": ["Собака", "лай"]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("::encoding=rot13", UsageError, "codec name"),
        ("::colour=x", UsageError, "not a table option"),
        ("::caption=nothing", DataError, "nothing"),
    ],
)
def test_table_refuses_bad_option(write_file, options, error, message):
    with pytest.raises(error, match=message):
        read_path(f"{write_file('file_name,caption')}{options}")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Собака", "cp1251"),
        ("狗在叫", "gbk"),
        ("犬が吠える", "shift_jis"),
        ("řeka", "cp1250"),
        ("é", "cp1252"),
    ],
)
def test_read_path_refuses_legacy_encoding_until_named(write_file, text, encoding):
    path = write_file(f"file_name,caption\r\na.wav,x\r\nb.wav,{text}".encode(encoding))
    with pytest.raises(DataError, match=r"line 3, is not UTF-8 text.*::encoding=NAME"):
        read_path(path)
    assert read_captions(f"{path}::encoding={encoding}")["b.wav"] == [text]


@pytest.mark.parametrize(("name", "line"), [("cp1251.csv", 2), ("mixed_encoding.csv", 3)])
def test_read_path_names_undecodable_line(name, line):
    with pytest.raises(DataError, match=f"line {line}, is not UTF-8"):
        read_path(INPUTS / name)


@pytest.mark.parametrize(("columns", "message"), [(20_000, "limit is 10,000"), (9000, "most rows")])
def test_read_path_bounds_memory_of_wide_table(write_file, columns, message):
    header = ",".join(["file_name", *(f"c{index}" for index in range(columns))])
    path = write_file("\n".join([header, *(f"{index}.wav" for index in range(2000))]))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=message):
            read_path(path)
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()


def test_read_path_refuses_pipe_and_device(tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    for path in (tmp_path / "pipe.csv", Path("/dev/zero")):
        for read in (read_path, read_candidates):
            with pytest.raises(DataError, match="not a regular file"):
                read(path)


@pytest.mark.parametrize("spec", ["clotho:test", "clotho:dcase_aac_test"])
def test_evaluate_suggests_eval_for_clotho_test(real_root, spec):
    with pytest.raises(UsageError, match="scores on clotho:eval"):
        evaluate({"a.wav": "x"}, spec, root=real_root)

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.metrics import (
    Scorer,
    clip_names,
    evaluate,
    read_candidates,
    write_candidates,
)
from aac_datasets.selection import parse_spec, read_selection

REFERENCES = {
    "dogs/a.wav": ["A dog barks, twice.", "Barking"],
    "rain/a.wav": ["Rain falls on a roof."],
    " -café, 1.2.flac": ["People chat in a café."],
    "007": ["NA"],
}
CAPTIONS = ["A dog barks", 'Rain "falls"; softly', "=people chat", "NA"]
CANDIDATES = dict(zip(REFERENCES, CAPTIONS, strict=True))


@pytest.fixture
def evaluate_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(name, text) for name, texts in REFERENCES.items() for text in texts]
    with (tmp_path / "references.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("file_name", "caption"), *rows])
    write_candidates("captions.csv", REFERENCES, CAPTIONS)
    return ["evaluate", "captions.csv", "--references", "references.csv"]


def read_table(spec, root):
    return read_selection(parse_spec(spec, root))


def get_first_captions(table):
    return dict(
        zip(clip_names(table), (texts[0] for texts in table.values("captions")), strict=True)
    )


def test_evaluate_command_equals_golden_scores(golden, real_root, cli, tmp_path):
    path = tmp_path / "captions.csv"
    write_candidates(path, golden.get_texts("file_name")[::-1], golden.get_texts("candidate")[::-1])
    command = ["evaluate", path, "--references", "clotho:eval", "--root", real_root, "--json"]
    result = json.loads(cli(*command, "--tokenization", "conette").stdout)
    assert result["cider_d"] == pytest.approx(0.4817801446, abs=1e-9)
    assert result["rouge_l"] == pytest.approx(0.3965672506, abs=1e-9)
    assert (result["clips"], result["tokenization"]) == (1045, "conette")
    assert result["clip_list_hash"] == read_table("clotho:eval", real_root).compute_clip_list_hash()

    standard, mixed = (json.loads(cli(*command, *flags).stdout) for flags in ([], ["--tokenized"]))
    assert 0 < standard["cider_d"] - result["cider_d"] < 1e-4  # "walkie-talkie" stays one word
    assert mixed == standard | {"tokenization": "none for candidates, ptb for references"}


def test_evaluate_command_equals_function_without_importing_torch(evaluate_arguments):
    script = "from aac_datasets.cli.main import *; main(); assert 'torch' not in sys.modules"
    stdout = subprocess.check_output([sys.executable, "-c", script, *evaluate_arguments, "--json"])
    expected = Scorer(list(REFERENCES.values()), names=list(REFERENCES)).score(CAPTIONS).to_dict()
    assert json.loads(stdout) == expected == evaluate(CANDIDATES, REFERENCES).to_dict()


def test_evaluate_tokenized_flag_splits_at_spaces(evaluate_arguments, cli):
    result = json.loads(
        cli(*evaluate_arguments, "--tokenized", "--metrics", "ROUGE-L", "--json").stdout
    )
    expected = Scorer(list(REFERENCES.values()), tokenization="none").corpus_scores(CAPTIONS)
    assert (
        result["rouge_l"]
        == expected["rouge_l"]
        < evaluate(CANDIDATES, REFERENCES).corpus["rouge_l"]
    )
    assert "cider_d" not in result


def test_write_candidates_writes_cells_unescaped(tmp_path):
    captions = {"-a_30.flac": "=1+1", " b, c.wav": 'a "dog"'}
    write_candidates(tmp_path / "c.csv", captions, captions.values())
    lines = (tmp_path / "c.csv").read_text("utf-8").splitlines()
    assert lines == ["file_name,caption_predicted", "-a_30.flac,=1+1", '" b, c.wav","a ""dog"""']
    assert read_candidates(tmp_path / "c.csv") == captions


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_evaluate_reads_spreadsheet_exports(tmp_path, encoding, delimiter):
    rows = [(text, name.replace("/", "\\")) for name, text in reversed(CANDIDATES.items())]
    with (tmp_path / "c.csv").open("w", encoding=encoding, newline="") as file:
        header = [["My system"], [], [" Caption Predicted", "File Name"], ["", ""]]
        csv.writer(file, delimiter=delimiter).writerows(header + rows)
    spec = f"{tmp_path}/c.csv" + "::encoding=cp1252" * (encoding == "cp1252")
    actual, expected = evaluate(spec, REFERENCES), evaluate(CANDIDATES, REFERENCES)
    assert actual.to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("dogs/a.wav", "/data/all/dogs/a.wav"),
        ("dogs/a.wav", ".\\dogs\\a.WAV "),
        ("dogs/a.wav", "dogs/a"),
        (" -café, 1.2.flac", "-cafe\u0301, 1.2.wav"),
        (" -café, 1.2.flac", "-café, 1.2"),
    ],
)
def test_evaluate_matches_name_variants(name, spelling):
    renamed = {spelling if key == name else key: text for key, text in CANDIDATES.items()}
    assert evaluate(renamed, REFERENCES).corpus == evaluate(CANDIDATES, REFERENCES).corpus


def test_evaluate_matches_unique_base_name():
    references = {"x/a.wav": ["one"], "x/a.flac": ["two"], "y/b.wav": ["three"]}
    scores = evaluate({"b.flac": "three", "a.flac": "two", "a.wav": "one"}, references)
    assert scores.candidates == ["one", "two", "three"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["dogs/a.wav", "rain/a.wav", "007"], "1 of the 4 clips of references.csv have no caption"),
        ([*REFERENCES, "007"], "line 6, gives '007' a second caption, after line 5"),
        ([*REFERENCES, "007.wav"], "two captions for '007': as '007' and as '007.wav'"),
        ([*REFERENCES, "cats/a.wav"], "not clips of references.csv ('cats/a.wav')"),
        (["a.wav"], "could be 'dogs/a.wav', 'rain/a.wav'"),
        ([*REFERENCES, " "], "line 6, has no file name"),
        ([], "no captions in captions.csv"),
    ],
)
def test_evaluate_rejects_mismatched_candidates(evaluate_arguments, cli, names, message):
    write_candidates("captions.csv", names, ["a dog"] * len(names))
    result = cli(*evaluate_arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("keys", [(Path("a.wav"), Path("x/b.wav")), (1, 2)])
def test_evaluate_converts_dict_keys_to_strings(keys):
    captions = dict(zip(keys, ["a dog barks", "rain falls"], strict=True))
    scores = evaluate(dict(reversed(captions.items())), captions, metrics="rouge_l")
    assert (scores.names, scores.corpus) == (list(map(str, keys)), {"rouge_l": 1})
    with pytest.raises(UsageError, match="Two keys name the clip"):
        evaluate(captions | {str(keys[0]): "wind"}, captions)


@pytest.mark.parametrize("value", [float("nan"), None, ["a dog", float("nan")]])
def test_evaluate_names_clip_with_non_string_reference(value):
    with pytest.raises(UsageError, match=r"reference of '007' is .* not a string"):
        evaluate(CANDIDATES, REFERENCES | {"007": value})


def test_evaluate_warns_when_candidates_are_the_reference_column(tmp_path, caplog):
    path = tmp_path / "results.csv"
    path.write_text("file_name,caption,output\na.wav,a dog barks,a dog\nb.wav,rain falls,wind\n")
    assert evaluate(f"{path}::caption=output", path).candidates == ["a dog", "wind"]
    assert "identical to a reference" not in caplog.text
    evaluate(path, path)
    assert "identical to a reference" in caplog.text


def test_evaluate_rejects_only_empty_captions():
    with pytest.raises(DataError, match="no captions"):
        evaluate(dict.fromkeys(REFERENCES, " "), REFERENCES)


def test_evaluate_normalizes_unicode():
    scores = evaluate({"a": "cafe\u0301"}, {"a": ["café"]}, metrics="rouge_l")
    assert scores.corpus == {"rouge_l": 1}


def test_evaluate_warns_of_empty_caption_and_scores_zero(caplog):
    scores = evaluate(CANDIDATES | {"007": ""}, REFERENCES)
    assert scores.per_clip["rouge_l"][-1] == 0
    assert "the caption of '007' is empty" in caplog.text


def test_evaluate_accepts_all_or_exactly_the_downloaded_clips(real_root, caplog):
    table = read_table("audiocaps:test", real_root)
    captions = get_first_captions(table)
    subset = dict(list(captions.items())[:40])

    def score(candidates, **options):
        return evaluate(candidates, "audiocaps:test", root=real_root, **options)

    with pytest.raises(DataError, match=r"935 of the 975 clips .* --partial"):
        score(subset)
    partial_scores = score(subset, partial=True)
    assert "scoring 40 of its 975 clips" in caplog.text
    assert (
        partial_scores.clip_list_hash
        == table.take(table.isin("fname", subset)).compute_clip_list_hash()
    )

    for path in table.values("path")[:40]:
        (real_root / path).parent.mkdir(parents=True, exist_ok=True)
        (real_root / path).touch()
    assert score(subset).to_dict() == partial_scores.to_dict()
    assert score(captions).clips == 975
    for count in (39, 41):
        with pytest.raises(DataError, match="have no caption"):
            score(dict(list(captions.items())[:count]))


def test_clip_names_uses_paths_for_duplicates(real_root):
    table = read_table("clotho", real_root)
    assert len(set(table.values("fname"))) < len(table) == len(set(clip_names(table)))
    assert evaluate(get_first_captions(table), table, metrics="rouge_l").corpus == {"rouge_l": 1}


@pytest.mark.parametrize(
    ("spec", "message"),
    [("clotho", "clotho:dev, clotho:val, clotho:eval"), ("captions.csv", "no reference captions")],
)
def test_evaluate_rejects_invalid_reference_spec(evaluate_arguments, cli, spec, message):
    result = cli(*evaluate_arguments[:-1], spec)
    assert result.returncode == 2
    assert message in result.stderr


def test_evaluate_per_clip_escapes_formulas_and_requires_force(evaluate_arguments, cli, tmp_path):
    assert cli(*evaluate_arguments, "--per-clip", "clips.csv").returncode == 0
    rows = list(csv.DictReader((tmp_path / "clips.csv").read_text("utf-8-sig").splitlines()))
    expected = evaluate(CANDIDATES, REFERENCES).per_clip["cider_d"].tolist()
    assert [float(row["cider_d"]) for row in rows] == expected
    assert rows[2]["caption_predicted"] == "'=people chat"
    assert list(read_candidates("clips.csv").values()) == CAPTIONS

    assert "exists" in cli(*evaluate_arguments, "--per-clip", "clips.csv").stderr
    assert cli(*evaluate_arguments, "--per-clip", "clips.csv", "--force").returncode == 0
    assert "an input" in cli(*evaluate_arguments, "--per-clip", "./captions.csv", "--force").stderr


def test_evaluate_against_runs_paired_test(evaluate_arguments, cli):
    write_candidates("other.csv", REFERENCES, ["a dog"] * 4)
    result = json.loads(cli(*evaluate_arguments, "--against", "other.csv", "--json").stdout)
    paired = result["paired"]["rouge_l"]
    assert paired["difference"] == result["rouge_l"] - result["against"]["rouge_l"] > 0
    assert paired["p_value"] == pytest.approx(2 / 2**4, abs=0.03)  # better on all four clips
    assert "difference" in cli(*evaluate_arguments, "--against", "other.csv").stdout

    write_candidates("other.csv", list(REFERENCES)[:3], ["a dog"] * 3)
    result = cli(*evaluate_arguments, "--against", "other.csv", "--partial")
    assert "Only one of the two systems has a caption for '007'" in result.stderr

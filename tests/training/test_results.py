import pytest

from aac_datasets.training import RunFolder
from aac_datasets.training.results import (
    EvaluationResult,
    record_test_results,
    reserve_file_stem,
    to_file_stem,
)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "results").mkdir()
    return RunFolder(tmp_path, "test", {}, {})


def test_record_test_results_keeps_sets_of_same_file_name_apart(run):
    for name in ("a/test.csv", "b/Test.csv", "a/test.csv"):
        result = EvaluationResult({"wer": 1.5}, [name], lambda path, n=name: path.write_text(n))
        record_test_results(run, {name: result})
    assert run.scores() == {
        "a/test.csv": {"stem": "test", "wer": 1.5, "caveats": ["a/test.csv"]},
        "b/Test.csv": {"stem": "Test-2", "wer": 1.5, "caveats": ["b/Test.csv"]},
    }
    assert (run.path / "results/Test-2.csv").read_text() == "b/Test.csv"


def test_reserve_file_stem_respects_stems_in_scores(run):
    run.write("scores.json", {"a/test.csv": {"stem": "test"}, "b/test.csv": {"stem": "test-2"}})
    assert reserve_file_stem(run, "c/test.csv") == "test-3"
    assert reserve_file_stem(run, "b/test.csv") == "test-2"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("clotho:eval", "clotho-eval"),
        ("lists/val.csv::audio_directory=a/b::encoding=cp1251 (short)", "val"),
        ("speaker::take", "speaker-take"),
        ("???", "clips"),
    ],
)
def test_to_file_stem_simplifies_name(name, expected):
    assert to_file_stem(name) == expected

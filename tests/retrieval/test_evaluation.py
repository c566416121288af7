import json
import shutil

import pandas as pd
import pytest

from aac_datasets import AacDatasetsError, Retriever
from aac_datasets.base.tables import write_exact_csv
from aac_datasets.retrieval.queries import Queries, read_queries
from aac_datasets.training import RunFolder
from tests.support.retrieval import SOUND_PAIRS, SOUNDS

NAMES = [" a.wav", "b, c.wav", "\N{LATIN SMALL LETTER E WITH ACUTE}.wav"]


def test_evaluate_gives_stored_scores_again(workspace, cli):
    (expected,) = RunFolder.open(workspace / "run").scores().values()
    assert json.loads(cli("evaluate", workspace / "run", "--json").stdout) == expected
    options = "--references", workspace / "test.csv", "--root", workspace, "--json"
    scores = json.loads(cli("evaluate", workspace / "run", *options).stdout)
    assert scores == {name: expected[name] for name in scores}


def test_evaluate_explains_unavailable_or_ignored_test_set(workspace, tmp_path, cli):
    run = RunFolder.open(shutil.copytree(workspace / "run", tmp_path / "run"))
    run.write("scores.json", {"train.csv (validation)": next(iter(run.scores().values()))})
    result = cli("evaluate", run.path, "--per-clip", tmp_path / "hits.csv")
    assert "Name the clips with --references" in result.stderr
    result = cli("evaluate", run.path, "--references", workspace / "val.csv", "--test", "other")
    assert "--test selects stored scores" in result.stderr


def test_evaluate_scores_several_relevant_clips_and_writes_submission(workspace, tmp_path, cli):
    relevant = {s: [f"test/{a}-{b}-0.npy" for a, b in SOUND_PAIRS if s in (a, b)] for s in SOUNDS}
    write_exact_csv(tmp_path / "queries.csv", ["query", "audio_filenames"], relevant.items())
    arguments = "evaluate", workspace / "run", "--queries", tmp_path / "queries.csv", "--json"
    scores = json.loads(cli(*arguments, "--submission", tmp_path / "out.csv").stdout)
    matrix = pd.read_csv(tmp_path / "out.csv", index_col="index")
    assert (tuple(matrix.index), matrix.shape) == (SOUNDS, (6, 15))
    precisions = []
    for query, row in matrix.iterrows():
        is_relevant = row.sort_values(ascending=False).index[:10].isin(relevant[query])
        precisions.append((is_relevant * is_relevant.cumsum() / range(1, 11)).sum() / 5)
    assert scores["map_at_10"] == pytest.approx(sum(precisions) / 6)
    assert "out.csv exists" in cli(*arguments, "--submission", tmp_path / "out.csv").stderr


def test_evaluate_without_relevant_clips_has_no_scores(workspace, tmp_path):
    (tmp_path / "queries.csv").write_text("caption\ndog and car\n")
    ranking = Retriever.load(workspace / "run").evaluate(
        workspace / "test", tmp_path / "queries.csv"
    )
    matrix = pd.read_csv(ranking.write_submission(tmp_path / "out.csv"), index_col="index")
    assert (ranking.scores, matrix.loc["dog and car"].idxmax()) == ({}, "dog-car-0.npy")


def test_evaluate_ranks_identical_clips_last_and_reports_training_clips(workspace, tmp_path):
    for name in "abc":
        shutil.copy(workspace / "train/dog-car-0.npy", tmp_path / f"{name}.npy")
    (tmp_path / "clips.csv").write_text("file_name,caption\na.npy,dog\nb.npy,dog\nc.npy,dog\n")
    ranking = Retriever.load(workspace / "run").evaluate(tmp_path / "clips.csv")
    assert (ranking.scores["recall_at_1"], ranking.scores["map_at_10"]) == (0, pytest.approx(1 / 3))
    assert "3 of these clips, or their sources, were trained on." in ranking.caveats


@pytest.mark.parametrize(
    "text",
    [
        "query,audio_filenames\nx,\"[' a.wav', 'e\N{COMBINING ACUTE ACCENT}.wav']\"\n"
        'y,"b, c.wav"\n',
        "Query;File Name\nx;a.wav\ny;b, c.wav\nx;\N{LATIN SMALL LETTER E WITH ACUTE}.wav\n",
    ],
)
def test_read_queries_accepts_lists_and_rows(tmp_path, text):
    (tmp_path / "queries.csv").write_text(text, "utf-8")
    assert read_queries(tmp_path / "queries.csv", NAMES, "set") == Queries(
        ["x", "y"], [(0, 2), (1,)]
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [("x,d.wav", "'d.wav' is not a clip"), ("x,[]", "is empty"), (",a.wav", "query is empty")],
)
def test_read_queries_names_invalid_line(tmp_path, row, message):
    (tmp_path / "queries.csv").write_text(f"query,audio_filenames\ny,a.wav\n{row}\n")
    with pytest.raises(AacDatasetsError, match=f"line 3: .*{message}"):
        read_queries(tmp_path / "queries.csv", NAMES, "set")

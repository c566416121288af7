"""Pages of runs written by the three training commands."""

import json

from aac_datasets.base.tables import write_csv
from aac_datasets.training.run_directory import RunFolder
from tests.report.browser_helpers import (
    get_played_durations,
    get_text,
    get_texts,
    play_clips,
    read_table,
    write_tone,
)
from tests.support.emotion_corpus import write_emotion_corpus
from tests.support.speech_corpus import write_speech_corpus, write_whisper


def assert_page_shows_caveats(page, run_directory):
    results = RunFolder.open(run_directory).scores().values()
    caveats = [caveat for result in results for caveat in result["caveats"]]
    assert caveats
    for caveat in caveats:
        assert caveat in get_text(page, ".results .banner")


def test_run_page_shows_emotion_grid(open_report, cli, tmp_path):
    corpus, grid = (
        write_emotion_corpus(tmp_path / "corpus", (1, 1, 1), segment_count=3),
        tmp_path / "grid",
    )
    rows = [[f"{split}_1", split, "same speaker"] for split in ("train", "dev", "test")]
    write_csv(tmp_path / "splits.csv", ["name", "split", "speaker"], rows)
    options = "--features tfidf --heads linear --targets arousal --workers 1 --set epochs=2 --json"
    arguments = [corpus, "--out", grid, "--splits", tmp_path / "splits.csv", *options.split()]
    results = json.loads(cli("speech", "emotion", "train", *arguments).stdout)
    page = open_report(grid)
    rows = read_table(page, "#scores")
    assert [row[1] for row in rows[1:]] == [f"{result['val_ccc']:z.3f}" for result in results]
    assert_page_shows_caveats(page, grid / results[1]["run"])
    page = open_report(grid / results[1]["run"])
    assert "Validation CCC" in get_texts(page, "#curves h3")
    assert page.locator("#ratings img").evaluate("(image) => image.naturalWidth")


def test_run_page_shows_transcription_run(open_report, cli, tmp_path, root):
    splits = write_speech_corpus(tmp_path / "corpus", [("train", 3), ("val", 2), ("test", 2)])
    header, *lines = splits["train"].read_text().splitlines()
    # Only the training set has source ids, which gives a caveat.
    lines = [f"{line},freesound,{index + 1}" for index, line in enumerate(lines)]
    splits["train"].write_text("\n".join([f"{header},source,source_id", *lines]))
    arguments = [word for role, path in splits.items() for word in (f"--{role}", path)]
    arguments += ["--model", write_whisper(tmp_path / "whisper"), "--out", tmp_path / "run"]
    arguments += ["--root", root, "--set", "epochs=1"]
    assert cli("speech", "transcription", "train", *arguments).returncode == 0
    page = open_report(tmp_path / "run")
    assert read_table(page, "#scores")[0] == ["WER (%)"]
    assert sorted(get_texts(page, ".clip li")) == ["do", "re"]
    assert all(get_played_durations(page).values())
    assert_page_shows_caveats(page, tmp_path / "run")


def test_run_page_shows_captioner_with_two_seeds(open_report, cli, tmp_path, root):
    arguments = ["--root", root, "--encoder", "logmel", "--seeds", 1, 2, "--set", "epochs=2"]
    # Only the training set has source ids, which gives a caveat. The test clips are segments.
    extra_columns = {"train": {"source": "freesound", "source_id": 7}, "test": {"start": 0.25}}
    for role_index, role in enumerate(("train", "val", "test")):
        extra, rows = extra_columns.get(role, {}), []
        for index, pitch in enumerate(("low", "high")):
            name = f" {role} #{index}.wav"
            write_tone(tmp_path / name, 1, hertz=200 + 10 * role_index + 2000 * index)
            rows.append([name, f"a {pitch} tone", *extra.values()])
        write_csv(tmp_path / f"{role}.csv", ["file_name", "caption", *extra], rows)
        arguments += [f"--{role}", tmp_path / f"{role}.csv"]
    assert cli("train", "--out", tmp_path / "runs", *arguments).returncode == 0
    page = open_report(tmp_path / "runs")
    row_names = [row[0] for row in read_table(page, "#scores")[1:]]
    assert row_names == ["Mean of 2 seeds", "seed-1", "seed-2"]
    assert {"Training loss", "Validation loss"} <= set(get_texts(page, "#curves h3"))
    assert sorted(get_texts(page, ".clip li")) == ["a high tone", "a low tone"]
    assert play_clips(page) == {f" test #{index}.wav#t=0.25,": [0.25, 1] for index in (0, 1)}
    assert "CIDEr-D, lowest first" in get_texts(page, "#sort option")
    assert page.locator("#differences").count() == 0
    assert_page_shows_caveats(page, tmp_path / "runs/seed-1")

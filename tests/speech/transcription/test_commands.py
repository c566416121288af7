"""The commands of `aac-datasets speech transcription`."""

import csv
import json
import shutil

import numpy as np
import pytest
import soundfile


@pytest.fixture
def run_cli(cli):
    return lambda *arguments: cli("speech", "transcription", *arguments)


def read_rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_table_writes_five_rows_and_resumes(run_cli, whisper_directory, sets, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text("epochs = 9\nwindow = 1\nbeam = 1\n")
    arguments = [word for role, path in sets.items() for word in (f"--{role}", path)]
    arguments += [
        "--root",
        tmp_path,
        "--model",
        whisper_directory,
        "--recipe",
        recipe,
        "--set",
        "epochs=1",
    ]
    out = tmp_path / "table"
    result = run_cli("table", *arguments, "--out", out)
    assert result.returncode == 0, result.stderr
    rows = read_rows(out / "table.csv")
    frozen, trained, random = "pretrained, frozen", "pretrained, trained", "random, trained"
    parts = [
        (frozen, frozen),
        (random, random),
        (frozen, random),
        (frozen, trained),
        (trained, trained),
    ]
    assert [(row["encoder"], row["decoder"]) for row in rows] == parts
    # The convolutions, a layer and a norm; the two embeddings, a layer and a norm.
    encoder, decoder = 7712 + 3104 + 8512 + 64, (264 + 40) * 32 + 12_768 + 64
    counts = [0, encoder + decoder, decoder, decoder, encoder + decoder]
    assert [int(row["trainable_parameters"]) for row in rows] == counts
    assert f"{decoder:,}" in result.stdout.splitlines()[3]
    baseline = run_cli(
        "evaluate",
        sets["test"],
        "--model",
        whisper_directory,
        *"--beam 1 --language en --json".split(),
    )
    assert float(rows[0]["wer"]) == json.loads(baseline.stdout)["wer"]
    first = run_cli("evaluate", sets["test"], "--model", out / "pretrained", "--json")
    assert first.stdout == baseline.stdout

    shutil.rmtree(out / "new-decoder")
    mtime = (out / "tuned" / "scores.json").stat().st_mtime_ns
    assert run_cli("table", *arguments, "--out", out).stdout == result.stdout
    assert (out / "tuned" / "scores.json").stat().st_mtime_ns == mtime
    assert "is not empty" in run_cli("table", *arguments, "--out", tmp_path).stderr


def test_transcribe_skips_unreadable_file(run_cli, trained_run, tmp_path):
    run, sets = trained_run
    (tmp_path / "bad.wav").write_text("no audio")
    soundfile.write(tmp_path / "silence.wav", np.zeros(50_000), 8000)
    files = tmp_path / "bad.wav", tmp_path / "silence.wav", sets["test"]
    moved = shutil.copytree(run.path, tmp_path / "moved")
    result = run_cli("transcribe", "--model", moved, *files, "--out", tmp_path / "texts.csv")
    assert result.returncode == 1
    assert "bad.wav" in result.stderr
    assert result.stdout.splitlines()[1].endswith("test0.wav\tdo")
    assert [row["text"] for row in read_rows(tmp_path / "texts.csv")] == [
        "",
        *["do", "re", "mi"] * 2,
    ]
    repeated = run_cli(
        "transcribe", "--model", moved, sets["test"], "--out", tmp_path / "texts.csv"
    )
    assert (repeated.returncode, len(read_rows(tmp_path / "texts.csv"))) == (2, 7)
    run_cli(
        "transcribe", "--model", moved, "--force", sets["test"], "--out", tmp_path / "texts.csv"
    )
    assert len(read_rows(tmp_path / "texts.csv")) == 6


def test_evaluate_writes_errors_per_clip(run_cli, trained_run, tmp_path):
    run, sets = trained_run
    rows = [f"{sets['test'].parent}/test0.wav,Do!", f"{sets['test'].parent}/test1.wav,=re mi fa"]
    (tmp_path / "list.csv").write_text("\n".join(["file_name,text", *rows]))
    out = tmp_path / "out.csv"
    result = run_cli("evaluate", tmp_path / "list.csv", "--model", run.path, "--out", out)
    assert "WER 50.0%" in result.stdout
    actual = [(row["reference"], row["transcription"], row["errors"]) for row in read_rows(out)]
    assert actual == [("Do!", "do", "0"), ("'=re mi fa", "re", "2")]


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        ("config.json", "config.json cannot be read"),
        ("generation_config.json", "generation_config.json cannot be read"),
        ("model.safetensors", "cannot be loaded"),
        ("tokenizer.json", "tokenizer"),
    ],
)
def test_transcribe_reports_damaged_model(
    run_cli, whisper_directory, stereo_path, tmp_path, damaged, message
):
    model = shutil.copytree(whisper_directory, tmp_path / "model")
    (model / damaged).write_bytes((model / damaged).read_bytes()[:40])
    result = run_cli("transcribe", stereo_path, "--model", model)
    assert (result.returncode, message in result.stderr) == (1, True)


def test_download_help_lists_speech_corpora(cli):
    output = cli("download", "--help").stdout
    assert "librispeech" in output
    assert "flickr8k" in output


def test_evaluate_reports_character_splitting(run_cli, whisper_directory, stereo_path):
    table = stereo_path.with_name("chinese.csv")
    table.write_text("file_name,start,end,text\nwords.wav,0,1,你好世界\n", encoding="utf-8")
    output = run_cli("evaluate", table, "--model", whisper_directory, "--beam", 1).stdout
    assert "in 4 words (Chinese/Japanese split into characters)." in output

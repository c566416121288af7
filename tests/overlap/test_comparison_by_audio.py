"""`overlap --by audio`, from the command to an exclusion. See also test_matching.py."""

import csv
import shutil
import subprocess

import pytest
import soundfile

from aac_datasets import AudioFolder, Clotho, WavCaps, compare
from tests.support.real_data import read_clotho_clips


def test_overlap_pairs_file_excludes_clip_without_id(shared, ffmpeg, publish, root, cli, tmp_path):
    clips = dict(list(read_clotho_clips(shared / "data", "evaluation").items())[:3])
    publish.clotho("eval", audio=clips)
    dataset = Clotho(root, "eval", download=True)
    user_path, pairs = tmp_path / "mine", tmp_path / "pairs.csv"
    user_path.mkdir()
    excerpt = ["-ss", "7.3", "-t", "5", "-i", dataset[2, "fpath"], "-ar", "22050", "-b:a", "64k"]
    subprocess.run([ffmpeg, "-v", "error", *excerpt, user_path / "excerpt.mp3"], check=True)
    soundfile.write(user_path / "silence.wav", [0.0] * 40_000, 8000)
    arguments = [
        "overlap",
        "--root",
        root,
        "clotho:eval",
        user_path,
        "--by",
        "audio",
        "--out",
        pairs,
    ]

    result = cli(*arguments)
    assert (result.returncode, f"1 clips of {user_path} are" in result.stdout) == (0, True)
    with pairs.open(newline="") as file:
        (pair,) = csv.DictReader(file)
    assert (pair["file_name_a"], pair["file_name_b"]) == (dataset[2, "fname"], "excerpt.mp3")
    assert (float(pair["offset"]), float(pair["score"]) > 0) == (pytest.approx(7.3, abs=0.05), True)
    assert Clotho(root, "eval", exclude=[pairs])[:, "fname"] == dataset[:2, "fname"]
    assert AudioFolder(user_path, exclude=[pairs])[:, "fname"] == ["silence.wav"]

    (user_path / "broken.wav").write_bytes(b"RIFF")
    result = cli(*arguments)
    assert (result.returncode, "broken.wav" in result.stdout) == (1, True)
    result = cli(*arguments, "--kept", tmp_path / "kept.csv")
    assert ("was not written" in result.stderr, (tmp_path / "kept.csv").exists()) == (True, False)

    moved = shutil.move(user_path, tmp_path / "moved")
    assert AudioFolder(moved, exclude=[pairs])[:, "fname"] == ["broken.wav", "silence.wav"]


def test_compare_counts_missing_audio_as_unchecked(publish, root):
    publish.wavcaps(durations={"1": 3, "2": 60})
    with pytest.raises(RuntimeError, match="has no audio"):
        compare("wavcaps:soundbible", root=root, by="audio")
    WavCaps(root, "soundbible", download=True, max_duration=30)
    (compared,) = compare("wavcaps:soundbible", root=root, by="audio").sets
    assert (len(compared.table), compared.unchecked, compared.unreadable) == (1, 1, [])

"""GRID through the commands that every corpus takes."""

import json
from itertools import islice, product

import numpy as np
import pytest

from aac_datasets.corpora.grid import GRAMMAR, is_sentence, parse_sentence
from aac_datasets.selection import parse_spec, read_selection
from tests.support.lip_videos import publish_grid, write_video

NAMES = ["".join(codes) + ".mpg" for codes in islice(product(*GRAMMAR), 0, None, 797)]
PARTS = ("train", "val", "test")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("grid") / "clip.mpg"
    return write_video(path, np.zeros((5, 32, 48)), audio=np.full(3200, 0.1)).read_bytes()


def read_names(root, spec):
    return read_selection(parse_spec(spec, root)).values("fname")


@pytest.mark.parametrize("speaker", ["s1", "s29"])
def test_download_grid_lists_and_repairs_clips(cli, publish, root, clip, speaker):
    publish_grid(publish, speaker, dict.fromkeys(NAMES, clip))
    result = cli("download", f"grid:{speaker}", "--root", root)
    assert result.returncode == 0, result.stderr
    assert len(publish.mirror.get_requests(f"{speaker}.zip")) == 1
    parts = [read_names(root, f"grid:{speaker}-{part}") for part in PARTS]
    assert all(parts)
    assert sorted(name for names in parts for name in names) == sorted(NAMES)
    table = read_selection(parse_spec(f"grid:{speaker}-train", root))
    assert table.value("captions", 0) == [parse_sentence(parts[0][0])]
    assert table.value("speaker", 0) == speaker

    (path := root / "GRID" / speaker / parts[2][0]).unlink()
    result = cli("check", "--root", root, "--json")
    assert result.returncode == 1
    assert path.name in json.dumps(json.loads(result.stdout))
    assert cli("download", f"grid:{speaker}-test", "--root", root).returncode == 0
    assert path.read_bytes() == clip


def test_grid_split_does_not_depend_on_other_files(root):
    (directory := root / "GRID/s2").mkdir(parents=True)
    for name in NAMES:
        (directory / name).touch()
    expected = read_names(root, "grid:s2-test")
    for name in read_names(root, "grid:s2-train")[::2]:
        (directory / name).unlink()
    assert read_names(root, "grid:s2-test") == expected


def test_grid_missing_speaker_names_download_command(cli, root):
    result = cli("embed", "grid:s4-val", "--root", root)
    assert "grid --subsets s4-val" in result.stderr


def test_parse_sentence_reads_initials():
    assert parse_sentence("s1/bbaf2n.mpg") == "bin blue at f two now"
    assert parse_sentence("swwzzs.mp4") == "set white with z zero soon"
    assert [parse_sentence(n) for n in ("bbaw2n.mpg", "bbaf2.mpg", "bbaf2nn.mpg")] == [None] * 3
    assert is_sentence("lay red in a nine again")
    assert not is_sentence("lay red in a nine")

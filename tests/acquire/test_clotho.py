import json
import threading

import pytest

from aac_datasets import Clotho
from aac_datasets.base.errors import AudioError, MissingDataError
from aac_datasets.datasets.functional.clotho import download_clotho_datasets
from tests.support.archives import make_7z, make_noise_clip, make_zip
from tests.support.corpora import CLOTHO_DIRECTORIES, csv_bytes

AUDIO = "CLOTHO_v2.1/clotho_audio_files"


@pytest.fixture
def all_splits(publish):
    return {subset: publish.clotho(subset) for subset in CLOTHO_DIRECTORIES}


def test_download_defaults_to_three_subsets_in_one_plan(all_splits, cli, root):
    result = cli("download", "--root", root, "clotho")
    assert result.stdout.splitlines() == [f"clotho:{name}: 4 of 4 clips" for name in all_splits]
    assert result.stderr.count("To fetch") == 1
    assert result.stderr.index("evaluation.7z") < result.stderr.index("Free disk")
    for subset, directory in CLOTHO_DIRECTORIES.items():
        on_disk = {path.name: path.read_bytes() for path in (root / AUDIO / directory).iterdir()}
        assert on_disk == all_splits[subset].audio


@pytest.mark.parametrize(("version", "count", "record"), [("v1", 2, 3490684), ("v2", 3, 4743815)])
def test_download_supports_older_versions(all_splits, cli, root, mirror, version, count, record):
    result = cli("download", "--root", root, "clotho", "--version", version)
    assert len(result.stdout.splitlines()) == count
    assert all(f"records/{record}/" in request.path for request in mirror.requests)
    assert len(Clotho(root, "eval", version=version)) == 4


def test_download_overlaps_extraction_with_next_archive(all_splits, cli, root, mirror):
    mirror.fail(".7z", skip=1, stall_after=100)
    seen = []

    def watch():
        mirror.stalled.wait(30)
        while not any((root / AUDIO).glob("*/same name.wav")):
            if mirror.release.wait(0.01):
                return
        seen.append(len(mirror.get_requests(".7z")))
        mirror.release.set()

    threading.Thread(target=watch, daemon=True).start()
    assert cli("download", "--root", root, "clotho").returncode == 0
    assert seen == [2]


def test_dry_run_prints_plan_without_downloading(cli, root, mirror):
    plan = json.loads(cli("download", "--root", root, "clotho", "--dry-run", "--json").stdout)
    sizes = {file["name"]: file["size"] for file in plan["plan"]["files"]}
    assert (len(sizes), sizes["clotho_audio_development.7z"]) == (9, 4_541_582_263)
    assert (mirror.get_requests(), root.exists()) == ([], False)


def test_download_without_audio_requests_only_metadata(all_splits, cli, root, mirror):
    result = cli("download", "--root", root, "clotho", "--download_audio", "false")
    assert "clotho:val: 4 clips listed" in result.stdout
    assert all(request.path.endswith(".csv") for request in mirror.requests)


def test_clean_archives_keeps_existing_archives(all_splits, root, mirror):
    download_clotho_datasets(root=root, subsets=["dev"], clean_archives=False)
    (root / AUDIO / "development/-dash.wav").unlink()
    mirror.requests.clear()
    download_clotho_datasets(root=root, subsets=["dev", "val"], force=False, verbose=0)
    assert not mirror.get_requests("development")
    archives = [path.name for path in (root / "CLOTHO_v2.1/archives").iterdir()]
    assert archives == ["clotho_audio_development.7z"]
    assert Clotho(root).coverage.present == 4


def test_download_replaces_truncated_local_archive(publish, cli, root):
    publish.clotho()
    archive = root / "CLOTHO_v2.1/archives/clotho_audio_development.7z"
    archive.parent.mkdir(parents=True)
    archive.write_bytes(b"7z\xbc")
    assert cli("download", "--root", root, "clotho:dev").stdout == "clotho:dev: 4 of 4 clips\n"


def test_force_downloads_again(publish, root, mirror):
    publish.clotho()
    Clotho(root, download=True)
    mirror.requests.clear()
    Clotho(root, download=True, force_download=True)
    assert len(mirror.get_requests()) == 3
    assert not list(root.rglob("*.replaced"))


def test_constructor_logs_plan_unless_verbose_is_zero(publish, tmp_path, capsys, caplog):
    publish.clotho()
    Clotho(tmp_path / "quiet", download=True, verbose=0)
    assert (capsys.readouterr().err, caplog.text) == ("", "")
    Clotho(tmp_path / "default", download=True)
    assert "Free disk" in caplog.text
    assert "100%" in capsys.readouterr().err


def test_download_does_not_retry_clip_published_corrupt(publish, root, mirror, caplog):
    publish.clotho(
        audio={"good.wav": make_noise_clip("good"), "bad.wav": make_noise_clip("bad")[:900]}
    )
    Clotho(root, download=True)
    assert "Damaged as published" in caplog.text
    mirror.requests.clear()
    dataset = Clotho(root, download=True)
    assert (len(dataset), mirror.requests) == (2, [])
    with pytest.raises(AudioError, match=r"bad\.wav is truncated"):
        dataset[1]


def test_dcase_test_archives_use_separate_directories(publish, root):
    rows = [["file_name", "start_end_samples", "manufacturer", "license"], ["t.wav", "", "m", "l"]]
    publish.file("clotho", "metadata_test.csv", csv_bytes(rows, ";"))
    publish.file("clotho", "audio_test.7z", make_7z({"test/t.wav": make_noise_clip("t")}))
    header = "file_name keywords sound_id sound_link start_end_samples manufacturer license"
    row = ["Intersection Wet : Metro Pass.wav", "a", "5", "link", "", "m", "l"]
    name = "Intersection Wet_Metro Pass.wav"
    publish.file("clotho", "retrieval_audio_metadata.csv", csv_bytes([header.split(), row]))
    publish.file("clotho", "retrieval_audio.7z", make_7z({f"test/{name}": make_noise_clip(name)}))

    test = Clotho(root, "dcase_aac_test", download=True)[0]
    retrieval = Clotho(root, "dcase_t2a_audio", download=True)
    common = {"audio", "dataset", "duration", "fname", "index", "sr", "subset"}
    assert test.keys() == common | {"start_end_samples", "manufacturer", "license"}
    assert retrieval[0].keys() == common | set(header.split()[1:])
    assert retrieval[0, "fpath"] == str(root / AUDIO / "test_retrieval_audio" / name)
    assert retrieval[0, "captions"] == []


def test_analysis_subset_is_listed_by_archive(publish, root, mirror):
    members = {f"clotho_analysis/{n}.wav": make_noise_clip(n) for n in "ba"}
    publish.file("clotho", "analysis_2022.zip", make_zip(members | {"__MACOSX/._a.wav": b"x"}))
    with pytest.raises(MissingDataError, match="--subsets dcase_aac_analysis"):
        Clotho(root, "dcase_aac_analysis")
    dataset = Clotho(root, "dcase_aac_analysis", download=True)
    assert dataset[:, "fname"] == ["a.wav", "b.wav"]
    assert dataset[0].keys() == {"audio", "dataset", "duration", "fname", "index", "sr", "subset"}
    (root / AUDIO / "clotho_analysis/a.wav").unlink()
    assert str(Clotho(root, "dcase_aac_analysis").coverage) == "1 of 2"
    assert str(Clotho(root, "dcase_aac_analysis", download=True).coverage) == "2 of 2"


def test_retrieval_captions_have_no_audio(publish, root, cli):
    publish.file("clotho", "retrieval_captions.csv", csv_bytes([["caption"], ["One."], ["Two."]]))
    dataset = Clotho(root, "dcase_t2a_captions", download=True)
    expected = {"captions": ["Two."], "dataset": "clotho", "subset": dataset.subset, "index": 1}
    assert (dataset[1], dataset[1, "fname"]) == (expected, "no_fname_1")
    assert not dataset.has_column("fpath")
    assert cli("check", "--root", root).returncode == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["cloto"], "Choose from: audiocaps, clotho"),
        (["clotho", "--subsets", "val", "--version", "v1"], "Unknown Clotho v1 subset 'val'"),
        (["clotho", "--subsets", "test"], "now named 'dcase_aac_test'"),
        (["clotho", "--version", "3"], "v1, v2, v2.1"),
        (["clotho", "--max-workers", "4"], "is for audiocaps"),
        (["clotho", "--min-duration", "9", "--max-duration", "3"], "No clip lasts"),
        (["clotho", "--exclude", "nowhere.csv"], "neither a file"),
        (["macs", "--version", "v2"], "has no versions"),
        (["clotho", "--force=maybe"], "neither true nor false"),
    ],
)
def test_download_rejects_invalid_arguments_before_any_request(cli, root, mirror, args, message):
    result = cli("download", "--root", root, *args)
    assert (result.returncode, message in result.stderr) == (2, True)
    assert (mirror.requests, root.exists()) == ([], False)


def test_dry_run_omits_extracted_archive_if_other_subset_lacks_metadata(publish, cli, root):
    publish.clotho()
    members = {"clotho_analysis/a.wav": make_noise_clip("a")}
    publish.file("clotho", "analysis_2022.zip", make_zip(members))
    args = ["download", "--root", root, "clotho", "--subsets", "dev", "dcase_aac_analysis"]
    cli(*args, "--clean-archives")
    (path,) = root.rglob("*captions*.csv")
    path.unlink()
    plan = json.loads(cli(*args, "--dry-run", "--json").stdout)["plan"]
    assert [file["name"] for file in plan["files"]] == [path.name]

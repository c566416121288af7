import shutil

import pytest

from aac_datasets.selection import parse_spec, read_selection
from tests.support.corpora import snapshot_mtimes
from tests.support.images import publish_flickr8k_images


@pytest.fixture
def image_directory(publish, cli, root):
    publish_flickr8k_images(publish)
    result = cli("download", "--root", root, "flickr8k_images", "--clean-archives")
    assert "flickr8k_images:test: 9 of 9 clips" in result.stdout, result.stderr
    return root / "Flickr8k/Flicker8k_Dataset"


def test_download_extracts_listed_images_once(image_directory, cli, root, mirror):
    table = read_selection(parse_spec("flickr8k_images", root))
    assert sorted(table.get_audio_paths()) == sorted(map(str, image_directory.iterdir()))
    assert table.value("captions", 0) == ["A red wall .", "Something red .", "A wall ."]
    assert not list(root.rglob("__MACOSX"))
    before = snapshot_mtimes(root)
    mirror.requests.clear()
    assert cli("download", "--root", root, "flickr8k_images").returncode == 0
    assert (mirror.requests, snapshot_mtimes(root)) == ([], before)


def test_check_repairs_truncated_and_missing_image(image_directory, cli, root):
    content = (path := image_directory / "dev1.jpg").read_bytes()
    path.write_bytes(content[:-50])
    (image_directory / "test0.jpg").unlink()
    result = cli("check", "--root", root)
    assert result.stdout.startswith(f"truncated: {path}\nmissing: ")
    assert "flickr8k:" not in result.stdout
    assert cli("check", "--root", root, "--repair").returncode == 0
    assert path.read_bytes() == content


def test_check_omits_images_that_were_never_downloaded(image_directory, cli, root):
    shutil.rmtree(image_directory)
    assert "No dataset was found" in cli("check", "--root", root).stderr


def test_read_images_gives_same_keys_in_unpacked_archives(image_directory, root):
    tables = [
        read_selection(parse_spec("flickr8k_images", each)) for each in (root, root / "Flickr8k")
    ]
    assert tables[0].values("key") == tables[1].values("key")
    assert tables[0].get_audio_paths() == tables[1].get_audio_paths()

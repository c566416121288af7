"""AudioCaps v2 train: the pinned revision, and roots that have an earlier one."""

import hashlib

import pytest

from aac_datasets.corpora import Split, read_split
from tests.support.real_data import read_complete_file

DOWNLOAD = ("download", "audiocaps@v2:train", "--download-audio", "false")


@pytest.fixture
def split(root):
    return Split("audiocaps", "train", "v2", root)


@pytest.fixture
def content(shared, split, mirror):
    content = read_complete_file(shared / "data", "audiocaps_v2_train.csv")
    mirror.add(split.get_file("captions").remote.url, content)
    return content


def write_captions(split, content, is_recorded=False):
    path = split.get_file("captions").path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if is_recorded:  # as a download did while the manifest had no checksum
        path.with_name(".train.csv.sha256").write_text(hashlib.sha256(content).hexdigest())


def test_download_verifies_pinned_revision(content, split, mirror, cli, root):
    mirror.fail("57482c16336a1ce95ce540b9da9325ce0498cbb5", corrupt=True)
    assert "wrong checksum" in cli(*DOWNLOAD, "--root", root).stderr
    assert "91,254 clips listed" in cli(*DOWNLOAD, "--root", root).stdout
    write_captions(split, content.replace(b"swimming", b"swimmimg"))
    assert cli("check", "--root", root).returncode == 1


@pytest.mark.parametrize("is_recorded", [True, False])
def test_earlier_revision_opens_and_passes_check(
    content, split, mirror, cli, root, caplog, is_recorded
):
    caption = b"a dog is swimming in the water and whimpering"
    write_captions(
        split, content.replace(caption, caption.replace(b" and", b"\r\n and")), is_recorded
    )
    table = read_split(split)
    assert len(table) == 91_254
    assert table.take(table.isin("youtube_id", ["2Cnv0FADwfo"])).values("captions") == [
        [caption.decode()]
    ]
    assert "not the published file" not in caplog.text
    assert cli("check", "--root", root).returncode == 0
    assert (cli(*DOWNLOAD, "--root", root).returncode, mirror.requests) == (0, [])


def test_check_rejects_copy_truncated_at_line_end(content, split, cli, root):
    write_captions(split, content[: content.index(b"\n", 100_000) + 1])
    assert cli("check", "--root", root).returncode == 1

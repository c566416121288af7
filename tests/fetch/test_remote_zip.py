import io
import random
import zipfile

import pytest

from aac_datasets.base.manifests import RemoteFile
from aac_datasets.fetch.archives import ArchiveError, ExtractionTarget, select_members
from aac_datasets.fetch.http import HttpClient
from aac_datasets.fetch.remote_zip import (
    SplitZip,
    ZipPart,
    extract_members,
    list_part_names,
    read_central_directory,
)
from tests.support.archives import make_split_zip, make_zip


def extract_zip(mirror, directory, parts, names=None, local=()):
    """Return the extracted files and the errors of corrupt members, both by name."""
    listed = []
    for name in list_part_names("a.zip", parts):
        remote = RemoteFile(f"https://host.invalid/{name}")
        mirror.add(remote.url, parts[name])
        if name in local:
            (directory / name).write_bytes(parts[name])
        listed.append(
            ZipPart(directory / name, len(parts[name]), None if name in local else remote)
        )
    target = ExtractionTarget(directory / "out", directory / "staging")
    target.output_directory.mkdir(exist_ok=True)
    target.staging_directory.mkdir(exist_ok=True)
    with HttpClient() as client:
        archive = SplitZip(listed, client)
        members = select_members("a.zip", read_central_directory(archive), names)
        damaged = extract_members(archive, members, target, 3, lambda count: None)
    assert not list(target.staging_directory.iterdir())
    return {path.name: path.read_bytes() for path in target.output_directory.iterdir()}, damaged


@pytest.mark.parametrize("seed", range(8))
def test_extract_members_reads_random_split_archive(mirror, tmp_path, zip_program, seed):
    draw = random.Random(seed)
    files = {
        f"{n}.bin": draw.choice([draw.randbytes, bytes])(draw.choice([0, 1, 999, 65_500, 200_000]))
        for n in range(30)
    }
    options = [["-fz"], ["-0"], ["-fz", "-0"], []][seed % 4]
    parts = make_split_zip(
        "a", {f"x/y/{name}": data for name, data in files.items()}, options=options
    )
    names = draw.sample(sorted(files), draw.randint(1, 30))
    local = draw.sample(sorted(parts), len(parts) // 2)
    assert extract_zip(mirror, tmp_path, parts, names, local) == ({n: files[n] for n in names}, {})


def test_central_directory_can_span_parts(mirror, tmp_path, zip_program):
    files = {f"{n:0200}": str(n).encode() for n in range(700)}
    assert extract_zip(mirror, tmp_path, make_split_zip("a", files)) == (files, {})


def test_extract_members_reads_zip64_sizes_and_offsets(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 50)  # as if all were past 4 GB
    files = {f"é{n}": random.Random(n).randbytes(n * 40) for n in range(5)}
    assert extract_zip(mirror, tmp_path, {"a.zip": make_zip(files, comment=b"c" * 999)}) == (
        files,
        {},
    )


def test_extract_members_inflates_highly_compressed_member(mirror, tmp_path):
    files = {"silence": bytes(20_000_000)}
    assert extract_zip(mirror, tmp_path, {"a.zip": make_zip(files)}) == (files, {})


def test_select_members_skips_links_and_unsafe_paths(mirror, tmp_path):
    file = io.BytesIO(make_zip({"ok": b"1", "../ok": b"2", "/b": b"3", "x\\..\\..\\c": b"4"}))
    with zipfile.ZipFile(file, "a") as archive:
        link = zipfile.ZipInfo("link")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, "../elsewhere")
    assert extract_zip(mirror, tmp_path, {"a.zip": file.getvalue()}) == ({"ok": b"1"}, {})


def test_select_members_rejects_conflicting_names(mirror, tmp_path):
    with pytest.raises(ArchiveError, match="two different files named 'x'"):
        extract_zip(mirror, tmp_path, {"a.zip": make_zip({"a/x": b"1", "b/x": b"2"})})


def test_central_directory_detects_missing_part(mirror, tmp_path, zip_program):
    parts = make_split_zip("a", {"x": random.Random(0).randbytes(200_000)})
    del parts["a.z02"]
    with pytest.raises(ArchiveError, match="has 4 parts, but 3 were found"):
        extract_zip(mirror, tmp_path, parts)


def test_extract_members_never_writes_corrupt_content(mirror, tmp_path):
    files = {f"f{n}": random.Random(n).randbytes(40) * 3 for n in range(3)}
    archive, rejection_count = make_zip(files), 0
    for index in range(len(archive)):
        directory = tmp_path / str(index)
        directory.mkdir()
        content = archive[:index] + bytes([archive[index] ^ 0x55]) + archive[index + 1 :]
        try:
            out, damaged = extract_zip(
                mirror, directory, {"a.zip": content}, files, local=["a.zip"]
            )
        except ArchiveError:
            out, damaged = {}, True
        assert out.items() <= files.items()
        rejection_count += bool(damaged)
    assert rejection_count > 3 * 40

import errno
import lzma
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import py7zr
import pytest

from aac_datasets.fetch import lzma2
from aac_datasets.fetch.archives import ArchiveError, ExtractionTarget
from aac_datasets.fetch.retry import CancelledError
from aac_datasets.fetch.seven_zip import extract_7z, list_7z_members
from tests.support.archives import make_7z

# FILES, as written by: 7zz a segments.7z x -mf=Delta:2 -m0=LZMA2:d=64k:c=64k -ms=3f -mmt=4
SEGMENTED_ARCHIVE = Path(__file__).with_name("segments.7z")
FILES = {"empty": b""} | {
    f"{index}.wav": (np.arange(size) ** 2 % (251 - index)).astype(np.uint8).tobytes()
    for index, size in enumerate([100_001, 3, 170_000, 65_536, 70_001])
}


@pytest.fixture
def target(tmp_path):
    for name in ("out", "staging"):
        (tmp_path / name).mkdir()
    return ExtractionTarget(tmp_path / "out", tmp_path / "staging")


@pytest.fixture(params=["by segment", "py7zr"])
def decoder(request, monkeypatch):
    if request.param == "py7zr":
        monkeypatch.setattr(lzma2, "MAX_SEGMENT_BYTES", 1)
        monkeypatch.delattr(lzma2, "iter_decoded_segments")
    else:
        monkeypatch.delattr(py7zr.SevenZipFile, "extract")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("names", [list(FILES), ["1.wav"], ["0.wav", "4.wav"], ["3.wav", "empty"]])
def test_extract_7z_writes_requested_members_of_7_zip_archive(decoder, target, names):
    members = [member for member in list_7z_members(SEGMENTED_ARCHIVE) if member.name in names]
    counts = []
    extract_7z(SEGMENTED_ARCHIVE, members, target, counts.append)
    expected = {name: FILES[name] for name in names}
    assert read_files(target.output_directory) == expected
    assert sum(counts) == sum(map(len, expected.values()))


def test_list_segments_finds_each_dictionary_reset():
    sizes = [segment.size for segment in lzma2.list_segments(SEGMENTED_ARCHIVE, 32)]
    assert sizes == [2**16] * 4 + [270_004 - 4 * 2**16]


def test_iter_decoded_segments_reads_stored_and_compressed_chunks(tmp_path):
    parts = [np.random.default_rng(0).bytes(70_000) + bytes(3_000_000), b"a", b"bc" * 999]
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0}]
    streams = [lzma.compress(part, lzma.FORMAT_RAW, filters=filters)[:-1] for part in parts]
    (path := tmp_path / "stream").write_bytes(b"".join(streams) + b"\0")
    segments = [(segment, b"\x18") for segment in lzma2.list_segments(path, 0)]
    assert list(map(bytes, lzma2.iter_decoded_segments(path, segments))) == parts


@pytest.mark.parametrize("distance", [1, 2, 6])
def test_undo_delta_continues_across_parts_of_any_length(distance):
    expected = np.random.default_rng(0).integers(256, size=100, dtype=np.uint8)
    differences = expected - np.pad(expected, (distance, 0))[:100]
    parts = lzma2.undo_delta(np.split(differences, [1, 2, 9, 50]), distance)
    assert np.array_equal(np.concatenate(list(parts)), expected)


def test_extract_7z_commits_no_corrupt_member(target, tmp_path):
    members, path = list_7z_members(SEGMENTED_ARCHIVE), tmp_path / "corrupt.7z"
    segment = lzma2.list_segments(SEGMENTED_ARCHIVE, 32)[2]
    for offset in (0, 1, 3, 5, 40):  # the fields of a chunk header, and its data
        content = bytearray(SEGMENTED_ARCHIVE.read_bytes())
        content[segment.offset + offset] ^= 0x95
        path.write_bytes(content)
        with pytest.raises(ArchiveError):
            extract_7z(path, members, target, lambda count: None)
        assert read_files(target.output_directory).items() < FILES.items()
        assert not read_files(target.staging_directory)


def test_extract_7z_is_cancellable_while_skipping_solid_block(decoder, target, tmp_path):
    archive = tmp_path / "a.7z"
    archive.write_bytes(make_7z({f"./x/{name}": name.encode() * 99 for name in "abc"}))
    counts, expected = [], list_7z_members(archive)[1:2]

    def cancel(count):
        raise CancelledError

    with pytest.raises(CancelledError):
        extract_7z(archive, expected, target, cancel)
    assert not read_files(target.staging_directory) | read_files(target.output_directory)
    extract_7z(archive, expected, target, counts.append)
    assert (counts, list(read_files(target.output_directory))) == ([0, 99], ["b"])


@pytest.mark.parametrize("size", [0, 20, 32, 1000, -100, -1])
def test_list_7z_members_rejects_truncated_archive(tmp_path, size):
    (path := tmp_path / "truncated.7z").write_bytes(SEGMENTED_ARCHIVE.read_bytes()[:size])
    with pytest.raises(ArchiveError, match=r"truncated\.7z"):
        list_7z_members(path)


def test_extract_7z_resumes_after_write_error(decoder, target):
    members = list_7z_members(SEGMENTED_ARCHIVE)

    def fail_in_third_file(count):
        if (target.staging_directory / "2.wav").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        extract_7z(SEGMENTED_ARCHIVE, members, target, fail_in_third_file)
    assert not read_files(target.staging_directory)
    extracted = read_files(target.output_directory)
    assert {"0.wav", "1.wav"} <= extracted.keys() <= FILES.keys() - {"2.wav"}
    remaining = [member for member in members if member.name not in extracted]
    extract_7z(SEGMENTED_ARCHIVE, remaining, target, lambda count: None)
    assert read_files(target.output_directory) == FILES


def test_iter_decoded_segments_bounds_lookahead_by_bytes(monkeypatch):
    decoded = []
    monkeypatch.setattr(lzma2, "get_cpu_count", lambda: 64)
    monkeypatch.setattr(lzma2, "_decode_segment", lambda *arguments: decoded.append(arguments))
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(lzma2, "_get_pool", lambda process_id: pool)
        segments = [(lzma2.Segment(0, 1, 2**26), b"")] * 100
        parts = lzma2.iter_decoded_segments(SEGMENTED_ARCHIVE, segments)
        next(parts)
    assert len(decoded) == 9


def test_download_module_imports_without_imagecodecs():
    code = "import sys; sys.modules['imagecodecs'] = None; import aac_datasets.acquire.download"
    subprocess.run([sys.executable, "-c", code], check=True)

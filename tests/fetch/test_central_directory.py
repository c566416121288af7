"""The directory parser against `zipfile`, which reads every zip of one part."""

import io
import zipfile
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aac_datasets.fetch.archives import ArchiveError
from aac_datasets.fetch.http import HttpClient
from aac_datasets.fetch.remote_zip import (
    SplitZip,
    ZipPart,
    read_central_directory,
)
from tests.support.properties import seeded

NAMES = st.text("ab é犬/.PK\x01\x02", min_size=1, max_size=12)
# Signatures inside a member or a comment must not be taken for the real records.
DATA = st.lists(st.sampled_from([b"PK\x05\x06", b"PK\x01\x02", b"x" * 30, bytes(200)])).map(
    b"".join
)


@st.composite
def draw_archive(draw):
    file, zip64_from = io.BytesIO(), draw(st.sampled_from([40, zipfile.ZIP64_LIMIT]))
    with mock.patch("zipfile.ZIP64_LIMIT", zip64_from), zipfile.ZipFile(file, "w") as archive:
        archive.comment = b"c" * draw(st.sampled_from([0, 1, 170, 240, 2**16 - 1]))
        for name, data in draw(st.dictionaries(NAMES, DATA, max_size=6)).items():
            entry = zipfile.ZipInfo(name)
            entry.comment = draw(DATA)[:300]
            entry.extra = draw(st.sampled_from([b"", b"UT\x01\x00x"]))
            method = draw(st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
            archive.writestr(entry, data, method)
    return file.getvalue()


@pytest.fixture(scope="module")
def read_members(tmp_path_factory):
    path = tmp_path_factory.mktemp("zips") / "a.zip"

    def read(content):
        path.write_bytes(content)
        with HttpClient() as client:
            return read_central_directory(SplitZip([ZipPart(path, len(content))], client))

    return read


@seeded
@given(draw_archive())
def test_central_directory_matches_zipfile(read_members, content):
    found = read_members(content)
    assert [(m.path, m.size, m.crc, m.method, m.compressed_size, m.start) for m in found] == [
        (e.filename, e.file_size, e.CRC, e.compress_type, e.compress_size, e.header_offset)
        for e in zipfile.ZipFile(io.BytesIO(content)).infolist()
        if not e.is_dir()
    ]
    assert all(member.start + member.compressed_size < member.end for member in found)


@seeded
@given(draw_archive(), st.integers(0, 400), st.binary(max_size=8), st.booleans())
def test_central_directory_corruption_raises_only_archive_error(
    read_members, content, back, noise, is_truncated
):
    index = max(0, len(content.rstrip(b"c")) - back)
    rest = b"" if is_truncated else content[index + len(noise) :]
    with suppress(ArchiveError):
        starts = [member.start for member in read_members(content[:index] + noise + rest)]
        assert starts == sorted(starts)

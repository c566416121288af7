import pytest

from aac_datasets.base.files import read_file_into


@pytest.mark.parametrize("buffer_size", [3, 5, 8])
def test_read_file_into_stops_at_end_of_buffer_or_file(tmp_path, buffer_size):
    (tmp_path / "file").write_bytes(b"abcde")
    content = read_file_into(tmp_path / "file", memoryview(bytearray(buffer_size)))
    assert content == b"abcde"[:buffer_size]

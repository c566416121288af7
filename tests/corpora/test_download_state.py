import json

import pytest

from aac_datasets.base.errors import DataError
from aac_datasets.corpora.download_state import edit_download_state, read_download_state


def test_download_state_stores_stable_keys(tmp_path):
    with edit_download_state(tmp_path / "audio") as state:
        state.requested, state.damaged = ["a.wav"], ["b.wav"]
    assert json.loads((tmp_path / ".audio.json").read_text()) == {
        "format": 1,
        "wanted": ["a.wav"],
        "pending": [],
        "absent": [],
        "absent_by_local_copy": False,
        "damaged": ["b.wav"],
        "listed": None,
    }
    assert read_download_state(tmp_path / "audio") == state


@pytest.mark.parametrize(
    ("text", "message"),
    [("[]", "damaged"), ('{"format": 1, "x": 0}', "damaged"), ('{"format": 2}', "later release")],
)
def test_read_download_state_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / ".audio.json").write_text(text)
    with pytest.raises(DataError, match=message):
        read_download_state(tmp_path / "audio")

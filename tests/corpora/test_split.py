"""A root one level away from the data."""

import pytest

from aac_datasets import Clotho
from aac_datasets.base.errors import MissingDataError


@pytest.fixture
def data_root(publish, root):
    publish.clotho()
    Clotho(root, "dev", download=True)
    return root


@pytest.mark.parametrize(
    "relative_path", ["CLOTHO_v2.1", "CLOTHO_v2.1/clotho_audio_files/development", "absent", None]
)
def test_misplaced_root_error_names_data_root(data_root, cli, relative_path):
    wrong_root = data_root / relative_path if relative_path else data_root.parent
    with pytest.raises(MissingDataError) as caught:
        Clotho(wrong_root, "dev")
    messages = [str(caught.value)]
    for command in (
        ["check"],
        ["check", "clotho:dev"],
        ["embed", "clotho:dev", "--encoder", "logmel"],
    ):
        result = cli(*command, "--root", wrong_root)
        assert result.returncode == 1
        messages.append(result.stderr)
    for message in messages:
        assert f"--root '{data_root}'" in message
        assert "download" not in message


def test_missing_subset_error_suggests_download(data_root):
    for root in (data_root, data_root.parent):
        with pytest.raises(MissingDataError, match="Fetch it with: aac-datasets-download"):
            Clotho(root, "eval")


def test_download_into_misplaced_root_warns(data_root, cli):
    result = cli("download", "--root", data_root / "CLOTHO_v2.1", "clotho:dev", "--dry-run")
    assert f"The data is under {data_root}," in result.stderr


def test_misplaced_root_with_metadata_names_audio_root(data_root, cli):
    wrong_root = data_root / "CLOTHO_v2.1"
    Clotho(wrong_root, "dev", download=True, download_audio=False)
    result = cli("embed", "clotho:dev", "--encoder", "logmel", "--root", wrong_root)
    assert f"--root '{data_root}'" in result.stderr
    assert "download" not in result.stderr

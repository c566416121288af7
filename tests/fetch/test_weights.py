import hashlib

import pytest

from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.fetch.weights import download_weights

URL = "https://host.invalid/files/mAP%3D0.4.pth?download=1"
REMOTE = RemoteFile(URL, f"sha256:{hashlib.sha256(b'weights').hexdigest()}")


def test_download_weights_reuses_verified_file(mirror, tmp_path):
    mirror.add(URL, b"weights")
    paths = [download_weights(REMOTE, tmp_path, "the weights") for _ in range(2)]
    assert paths == [tmp_path / "mAP=0.4.pth"] * 2
    assert (paths[0].read_bytes(), len(mirror.requests)) == (b"weights", 1)


def test_download_weights_suggests_manual_download(mirror, tmp_path):
    with pytest.raises(DownloadError, match=r"(?s)404.*save it as .*0\.4\.pth.*--weights FILE"):
        download_weights(REMOTE, tmp_path, "the weights", "--weights")


def test_download_weights_requires_checksum(mirror, tmp_path):
    with pytest.raises(UsageError, match="no checksum for the weights"):
        download_weights(RemoteFile(URL), tmp_path, "the weights")
    assert not mirror.requests

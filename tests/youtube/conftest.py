import os

import pytest

from tests.support.videos import VideoSite


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def site(mirror, ffmpeg):
    return VideoSite(mirror)

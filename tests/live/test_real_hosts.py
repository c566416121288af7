"""`scripts/test -m live`: checks that need the real hosts. docs/verification.md lists them."""

import pytest

from tests.live import checks

pytestmark = pytest.mark.live


@pytest.mark.parametrize("manifest", checks.MANIFESTS)
def test_manifest_urls_respond(manifest):
    checks.check_urls(manifest)


def test_wavcaps_member_downloads_by_range(root):
    checks.check_wavcaps_member(root)


@pytest.mark.usefixtures("ffmpeg")
def test_youtube_clip_downloads(root):
    checks.check_youtube_clip(root)


def test_conette_reproduces_published_caption(root):
    checks.check_conette(root, "rain is pouring down and people are talking in the background")

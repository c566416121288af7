"""Checks that the live tests run against the real hosts, and test_checks.py against the mirror."""

from collections.abc import Mapping

import numpy as np

from aac_datasets.acquire.download import create_downloader, download_selections
from aac_datasets.acquire.plan import DownloadOptions, DownloadRequest
from aac_datasets.acquire.youtube import VideoOptions, download_videos
from aac_datasets.audio import read_audio
from aac_datasets.base.errors import DownloadError
from aac_datasets.base.manifests import RemoteFile, get_manifest_directory, load_manifest
from aac_datasets.captioner import Captioner
from aac_datasets.encoders import load_encoder
from aac_datasets.fetch.files import download_file
from aac_datasets.fetch.http import HttpClient
from aac_datasets.selection import parse_spec, read_selection

MANIFESTS = sorted(path.stem for path in get_manifest_directory().glob("*.toml"))
# The example recording of CoNeTTE's authors.
SAMPLE_URL = (
    "https://raw.githubusercontent.com/Labbeti/conette-audio-captioning/"
    "86444945bd23673ac0b70f075735c34f5aff4ec3/src/conette/data/sample.wav"
)
MAX_VIDEOS = 5  # many of AudioCaps' videos are gone


def list_remote_files(name):
    """Return every entry with a `url`, at any depth of a manifest."""
    manifest = load_manifest(name)

    def iter_files(node):
        if isinstance(node, Mapping):
            if "url" in node:
                url = node["url"].replace("{revision}", manifest.get("revision", ""))
                has_speaker = "{speaker}" in url  # one entry for several of GRID's archives
                for subset in node["subsets"] if has_speaker else [None]:
                    fields = manifest["subsets"][subset] if subset else {}
                    yield RemoteFile.from_entry({**node, "url": url.format_map(fields)})
            node = list(node.values())
        if isinstance(node, list):
            for child in node:
                yield from iter_files(child)

    return list(dict.fromkeys(iter_files(manifest)))


def check_urls(name):
    """Request each file's first byte, and compare its length where the manifest gives one."""
    faults = []
    with HttpClient() as client:
        for remote in list_remote_files(name):
            try:
                size = client.get_size(remote.url)
            except DownloadError as error:
                faults.append(str(error))
                continue
            if size == 0 or remote.size not in (None, size):
                faults.append(f"{remote.url} has {size} bytes; the manifest says {remote.size}.")
    assert not faults, "\n".join(faults)


def _download_metadata(spec, root):
    selection = parse_spec(spec, root)
    download_selections([selection], DownloadOptions(download_audio=False))
    return selection.splits[0], read_selection(selection)


def check_wavcaps_member(root):
    """Download one clip from the middle of a split archive of tens of gigabytes."""
    split, table = _download_metadata("wavcaps:audioset", root)
    clip = table.take(np.array([len(table) // 2]))
    with HttpClient() as client:
        downloader = create_downloader(client, [DownloadRequest(split, clip)], DownloadOptions())
        transfers = downloader.list_transfers()
        assert transfers, f"The archive lacks {clip.value('fname', 0)}."
        assert "serves no ranges" not in transfers[0].remark, "The host serves no ranges."
        downloader.run()
    info = read_audio(clip.get_audio_path(0)).info
    assert (info.sample_rate, info.num_channels) == (32_000, 1), "Its format differs."
    assert abs(info.duration - clip.value("duration", 0)) < 0.1, "Its duration differs."


def check_youtube_clip(root):
    _, table = _download_metadata("audiocaps:val", root)
    reports = []
    for row in range(min(MAX_VIDEOS, len(table))):
        reports.append(
            download_videos(table.take(np.array([row])), VideoOptions(num_dl_attempts=1))
        )
        if "fetched" in reports[-1].counts:
            samples, info = read_audio(table.get_audio_path(row))
            assert abs(info.duration - 10) < 0.1, f"The clip lasts {info.duration} s."
            assert samples.any(), "The clip is silent."
            return
    details = [(str(report), report.failed) for report in reports]
    raise AssertionError(f"No clip was downloaded: {details}")


def check_conette(root, caption):
    """Check `caption`, and that the default encoder's checkpoint equals CoNeTTE's encoder."""
    download_file(RemoteFile(SAMPLE_URL), root / "sample.wav")
    captioner = Captioner.load("conette", root=root)
    found = captioner.caption(root / "sample.wav", task="clotho")
    assert found == caption, f"CoNeTTE returned {found!r}, not {caption!r}."
    encoder = load_encoder("convnext", root=root).identity
    assert encoder == captioner.model.encoder, encoder.format_differences(captioner.model.encoder)

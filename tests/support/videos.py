"""Videos whose audio encodes its own timestamps, and a fake YouTube on the loopback mirror."""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs

import numpy as np
import soxr

from aac_datasets.audio import downmix, read_audio, resample

CODE_RATE, CODE_SECONDS = 4000, 60
WATCH = "www.youtube.com/watch"

_OPUS = "-c:a libopus -compression_level 0"
_AAC = "-ar 44100 -c:a aac -aac_coder fast"
_PICTURE = "-f lavfi -i color=size=32x32:rate=2 -shortest -c:v mpeg4"
# By kind: the media type, and ffmpeg's args. The DASH forms are what YouTube serves.
KINDS = {
    "webm": ("audio/webm", f"{_OPUS} -f webm -dash 1 -cluster_time_limit 10000"),
    "m4a": ("audio/mp4", f"{_AAC} -f mp4 -movflags +faststart"),
    "dash-m4a": ("audio/mp4", f"{_AAC} -f mp4 -movflags +dash+global_sidx -frag_duration 10000000"),
    "index-last-m4a": ("audio/mp4", f"{_AAC} -f mp4"),
    "combined-mp4": ("video/mp4", f"{_PICTURE} {_AAC} -f mp4 -movflags +faststart"),
}


@cache
def _generate_code():
    noise = np.random.default_rng(0).standard_normal(CODE_RATE * CODE_SECONDS)
    return (0.15 * noise).astype(np.float32)


def make_time_code(start, seconds, rate):
    """Return a segment of seeded, non-repeating noise, whose content identifies its offset."""
    first = round(start * CODE_RATE)
    return soxr.resample(
        _generate_code()[first : first + round(seconds * CODE_RATE)], CODE_RATE, rate
    )


def locate_samples(samples, rate):
    """Return the start and end in seconds of `samples` (channels, frames) in the time code."""
    mono, size = resample(downmix(samples), rate, CODE_RATE)[0], 2**18
    spectrum, window = np.fft.rfft(_generate_code(), size), CODE_RATE // 4

    def find_offset(part):
        lag = int(np.fft.irfft(spectrum * np.fft.rfft(part, size).conj()).argmax())
        return (lag - size if lag > len(_generate_code()) else lag) / CODE_RATE

    return find_offset(mono[:window]), find_offset(mono[-window:]) + window / CODE_RATE


def locate_file(path):
    samples, info = read_audio(path)
    return locate_samples(samples, info.sample_rate)


@cache
def make_video(kind="webm", seconds=45):
    """Return a stream whose two channels both contain the time code from 0."""
    pcm = np.repeat(make_time_code(0, seconds, 48_000), 2).tobytes()
    with tempfile.TemporaryDirectory() as directory:
        command = f"ffmpeg -v error -f f32le -ar 48000 -ac 2 -i - {KINDS[kind][1]}".split()
        subprocess.run([*command, f"{directory}/video"], input=pcm, check=True)
        return Path(directory, "video").read_bytes()


class VideoSite:
    """Serves the mirror's watch page, by video id. An id that was not added gets 404."""

    def __init__(self, mirror):
        self.mirror = mirror
        self._responses = {}
        mirror.files[WATCH] = self._serve_watch_page

    def add(self, youtube_id, kind="webm", seconds=45):
        """Redirect to the stream, which the real yt-dlp follows with its generic extractor."""
        self._responses[youtube_id] = [
            (302, {"Location": self.stream(youtube_id, kind, seconds)}, b"")
        ]

    def stream(self, youtube_id, kind="webm", seconds=45):
        response = 200, {"Content-Type": KINDS[kind][0]}, make_video(kind, seconds)
        self.mirror.files[f"streams/{youtube_id}"] = lambda _: response
        return f"{self.mirror.url}/streams/{youtube_id}"

    def script(self, youtube_id, *responses):
        """Set the fake yt-dlp's responses, in order. The last one repeats.

        A response is an error message, True for an available video, or a video's fields.
        The fields may include a `warning` and a `refusal`.
        """
        self._responses[youtube_id] = [
            self._encode_response(youtube_id, response) for response in responses
        ]

    def list_requested_ids(self):
        """Return the video id of each request for the watch page, in order."""
        return [_parse_video_id(request) for request in self.mirror.get_requests(WATCH)]

    def _encode_response(self, youtube_id, response):
        if isinstance(response, str):
            fields = {"refusal": response}
        else:
            fields = {"id": youtube_id, "duration": 45} | ({} if response is True else response)
            if not fields.keys() & {"url", "formats", "refusal"}:
                fields["url"] = self.stream(youtube_id)
        return 200, {"Content-Type": "application/json"}, json.dumps(fields).encode()

    def _serve_watch_page(self, request):
        responses = self._responses.get(_parse_video_id(request), [(404, {}, b"")])
        return responses.pop(0) if len(responses) > 1 else responses[0]


def _parse_video_id(request):
    return parse_qs(request.query)["v"][0]


_FAKE_YTDLP_SOURCE = """
import json, socket, sys

address, _, page = sys.argv[-1].removeprefix("http://").partition("/")
host, port = address.split(":")
assert host == "127.0.0.1"
with socket.create_connection((host, int(port))) as connection:
    connection.sendall(f"GET /{page} HTTP/1.0\\r\\n\\r\\n".encode())
    connection.shutdown(socket.SHUT_WR)
    response = json.loads(connection.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])
if "warning" in response:
    print(f"WARNING: [youtube] {response['warning']}", file=sys.stderr)
if "refusal" in response:
    sys.exit(f"ERROR: [youtube] {page.partition('=')[2]}: {response['refusal']}")
print(json.dumps(response))
"""


def write_program(path, source):
    path.write_text(f"#!{sys.executable} -IS\n{source}")
    path.chmod(0o755)
    return path


def write_fake_ytdlp(directory):
    """Write a fast-starting program for `ytdlp_path` that replays `VideoSite.script`."""
    return write_program(directory / "fake-yt-dlp", _FAKE_YTDLP_SOURCE)

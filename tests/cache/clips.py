"""A small audio directory, and helpers that embed and read it."""

import os

import soundfile
import torch

from aac_datasets.audio import read_audio
from aac_datasets.cache import EmbeddingCache, embed_clips
from aac_datasets.cache.format import read_shard
from aac_datasets.corpora.user_data import read_path
from aac_datasets.encoders import load_encoder
from tests.support.golden import generate_waveform

LOGMEL = load_encoder("logmel", device="cpu")
# name -> (seconds, rate, channels), in the order of the directory's clip table
CLIPS = {
    " odd, é#.wav": (0.7, 44_100, 1),
    "a.wav": (1.0, 32_000, 1),
    "deep/a.wav": (2.0, 16_000, 2),
    "tiny.flac": (0.001, 48_000, 1),
}
A_ROW = list(CLIPS).index("a.wav")


def write_clip(path, seconds=1.0, rate=32_000, channels=1, salt=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = generate_waveform(round(seconds * rate) * channels, rate, salt + path.name)
    soundfile.write(path, samples.view(channels, -1).T.numpy(), rate)
    return path


def write_audio_directory(directory, salt=""):
    for name, audio_format in CLIPS.items():
        write_clip(directory / name, *audio_format, salt=salt)
    return directory


def write_clip_table(directory, caption="a sound", name="clips.csv"):
    rows = "".join(f'"{clip}",{caption}\n' for clip in CLIPS)
    (directory / name).write_text(f"file_name,caption\n{rows}", encoding="utf-8")
    return directory / name


def overwrite_clip(path, salt="new", mtime_step=10**9):
    """Write other samples to `path`, keeping its size."""
    before = path.stat()
    write_clip(path, salt=salt)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + mtime_step))
    assert path.stat().st_size == before.st_size


def delete_audio(directory):
    for name in CLIPS:
        (directory / name).unlink()


def run_embed(path, out, **options):
    """Embed `path` into `out`. Return the counts (embedded, already cached, skipped)."""
    report = embed_clips(read_path(path), out, LOGMEL, **options)
    return report.embedded, report.already_cached, len(report.skipped)


def open_embeddings(path, out):
    return EmbeddingCache(out).bind(read_path(path))


def read_all_rows(embeddings):
    return [embeddings.read(row) for row in range(len(embeddings))]


def compute_embeddings(path, encoder=LOGMEL):
    """Return each clip's frames, computed without a cache."""
    decoded = map(read_audio, read_path(path).get_audio_paths())
    return [encoder.embed(torch.from_numpy(samples), info.sample_rate) for samples, info in decoded]


def assert_frames_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def list_shards(out):
    return sorted(out.glob("*.h5"))


def read_stored_keys(out):
    return sorted(key.decode() for path in list_shards(out) for key in read_shard(path).keys)

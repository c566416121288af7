"""Real audio files and real archives, in memory."""

import io
import subprocess
import tarfile
import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import py7zr
import soundfile


def make_noise_clip(name, seconds=0.2, rate=44100, channels=1, format="WAV", subtype="PCM_16"):
    """Return an audio file of noise seeded by `name`, so that swapped files are detected."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    samples = random.integers(-8000, 8000, (round(seconds * rate), channels), dtype=np.int16)
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def decode_samples(content):
    return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0].T


def make_7z(members, filters=({"id": py7zr.FILTER_LZMA2, "preset": 0},)):
    file = io.BytesIO()
    with py7zr.SevenZipFile(file, "w", filters=list(filters)) as archive:
        for name, content in members.items():
            archive.writestr(content, "placeholder")
            # Named afterwards, as py7zr refuses to write a name that points outside.
            archive.header.files_info.files[-1]["filename"] = name
    return file.getvalue()


def make_zip(members, method=zipfile.ZIP_DEFLATED, comment=b""):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def make_tar(members):
    """Return the bytes of a .tar.gz of {path: bytes}."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def make_split_zip(stem, members, options=()):
    """Return {part name: bytes}, written by Info-ZIP as WavCaps' archives were."""
    with tempfile.TemporaryDirectory() as directory:
        for name, content in members.items():
            path = Path(directory, "in", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        command = ["zip", "-q", "-s", "64k", *options, f"../{stem}.zip", "-@"]
        names = "\n".join(members).encode()
        subprocess.run(command, cwd=Path(directory, "in"), input=names, check=True)
        return {path.name: path.read_bytes() for path in Path(directory).glob(f"{stem}.z*")}

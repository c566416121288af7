"""Clotho from a loopback mirror to three usable Datasets, with the same calls on both sides.

The archives are a scale model of 7-Zip's defaults for WAV files: the delta filter, and solid LZMA2
that resets its dictionary after each copy of the 25 real clips (50 MB; 7-Zip does after 64 MiB).
As at full size, `dev` has four solid blocks, which py7zr decodes in parallel, and the others one.
"""

import lzma
import os
import struct
import sys
import zlib
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.harness import Result, get_peer_python, get_real_data_directory, run_script
from tests.support.corpora import Publisher
from tests.support.mirror import Mirror
from tests.support.real_data import read_clotho_clips

_BLOCK_COUNTS = {"dev": 4, "val": 1, "eval": 1}
_COPIES_PER_BLOCK = 2
_FILTERS = (
    {"id": lzma.FILTER_DELTA, "dist": 2},
    {"id": lzma.FILTER_LZMA2, "preset": 5, "dict_size": 2**24},
)
# Two coders, LZMA2 with that dictionary and delta with that distance, and their binding.
_FOLDER = bytes.fromhex("02 21210118 21030101 0100")

_SCRIPT = """
import json, os, sys, time, urllib.parse, zlib
from aac_datasets import Clotho
from aac_datasets.datasets.functional import clotho

root, subsets = sys.argv[1], sys.argv[2:]
if hasattr(clotho, "_CLOTHO_LINKS"):  # 0.7 has no setting for a mirror, so its table is replaced
    import tomllib

    with open(os.environ["AAC_DATASETS_MANIFESTS"] + "/clotho.toml", "rb") as file:
        files = [f for f in tomllib.load(file)["files"] if "v2.1" in f.get("versions", ["v2.1"])]
    files = {f["path"].rpartition("/")[2]: f for f in files}
    for links in clotho._CLOTHO_LINKS["v2.1"].values():
        for link in links.values():
            entry = files.get(link["fname"], {"url": "https://absent", "checksum": "md5:"})
            link["url"] = entry["url"].replace("https:/", os.environ["AAC_DATASETS_MIRROR"], 1)
            link["hash_value"] = entry["checksum"].removeprefix("md5:")
            assert urllib.parse.urlsplit(link["url"]).hostname == "127.0.0.1"

start = time.perf_counter()
clotho.download_clotho_datasets(root, subsets)
datasets = [Clotho(root, subset) for subset in subsets]
assert all(dataset[len(dataset) - 1]["audio"].numel() for dataset in datasets)
seconds = time.perf_counter() - start
checksums = [zlib.crc32(open(path, "rb").read()) for d in datasets for path in d[:, "fpath"]]
print(json.dumps([seconds, checksums]))
"""


def run(scratch: Path) -> Result:
    data = get_real_data_directory()
    clips = read_clotho_clips(data, "validation") | read_clotho_clips(data, "evaluation")
    # With a last sample of 0, each copy starts in the delta filter's initial state. So one
    # compressed segment serves for all copies.
    last_name = list(clips)[-1]
    clips[last_name] = clips[last_name][:-2] + bytes(2)
    segment = lzma.compress(b"".join(clips.values()), lzma.FORMAT_RAW, filters=_FILTERS)[:-1]
    stream, contents = segment * _COPIES_PER_BLOCK + b"\0", []
    with Mirror() as mirror:
        publisher = Publisher(mirror, scratch / "manifests")
        for subset, block_count in _BLOCK_COUNTS.items():
            copies = range(block_count * _COPIES_PER_BLOCK)
            audio = {f"{copy} {name}": clip for copy in copies for name, clip in clips.items()}
            publisher.clotho(subset, audio, pack=partial(_build_7z, stream, block_count))
            contents += audio.values()
        environment = {
            "AAC_DATASETS_MIRROR": mirror.url,
            "AAC_DATASETS_MANIFESTS": str(publisher.manifests),
            "AAC_DATASETS_CACHE_DIR": str(scratch / "cache"),
            "no_proxy": "127.0.0.1",
        }
        times = []
        for name, python in {"ours": sys.executable, "peer": get_peer_python()}.items():
            (root := scratch / name).mkdir()
            with mock.patch.dict(os.environ, environment):
                seconds, checksums = run_script(python, _SCRIPT, root, *_BLOCK_COUNTS)
            if checksums != list(map(zlib.crc32, contents)):
                raise RuntimeError(f"The clips under {root} differ from those in the archives.")
            times.append(seconds)
    megabytes = sum(map(len, contents)) / 1e6
    details = {"clips": len(contents), "MB": round(megabytes)}
    details["compression"] = round(len(stream) * sum(_BLOCK_COUNTS.values()) / 1e6 / megabytes, 3)
    return Result(*times, "s", details=details)


def _build_7z(stream: bytes, block_count: int, members: dict[str, bytes]) -> bytes:
    """Return an archive of `block_count` solid blocks, each of which is `stream`."""
    block_members = list(members.values())[: len(members) // block_count]
    sizes = list(map(len, block_members))
    names = b"\0" + "".join(f"{name}\0" for name in members).encode("utf-16-le")
    attributes = b"\x01\0" + struct.pack("<I", 0x20) * len(members)

    def encode(*numbers: int) -> bytes:
        return b"".join(b"\xff" + struct.pack("<Q", number) for number in numbers)

    header = b"".join(
        [
            b"\x01\x04\x06" + encode(0, block_count),  # the packed streams
            b"\x09" + encode(len(stream)) * block_count + b"\0",
            b"\x07\x0b" + encode(block_count) + b"\0" + _FOLDER * block_count,  # their coders
            b"\x0c" + encode(sum(sizes)) * 2 * block_count + b"\0",
            b"\x08\x0d" + encode(len(sizes)) * block_count,  # their files
            b"\x09" + encode(*sizes[:-1]) * block_count + b"\x0a\x01",
            b"".join(struct.pack("<I", zlib.crc32(each)) for each in block_members) * block_count,
            b"\0\0\x05" + encode(len(members)),  # the files' properties
            b"\x11" + encode(len(names)) + names,
            b"\x15" + encode(len(attributes)) + attributes + b"\0\0",
        ]
    )
    location = struct.pack("<QQI", len(stream) * block_count, len(header), zlib.crc32(header))
    signature = b"7z\xbc\xaf\x27\x1c\0\4" + struct.pack("<I", zlib.crc32(location))
    return b"".join([signature, location, *[stream] * block_count, header])

"""Bytes transferred for the clips of up to 30 s, against the size of the archives."""

import struct
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.wavcaps_mirror import serve_scale_model


def run(scratch: Path) -> Result:
    root = scratch / "root"
    with serve_scale_model(scratch) as model:
        if model.start_download(root, "--max-duration", "30").wait():
            raise RuntimeError("the download failed")
    ours = model.mirror.count_sent_bytes() - model.mirror.count_sent_bytes("hf.co/json_files")
    clips = list(root.rglob("*.flac"))
    last = model.parts["FreeSound.zip"]
    (directory,) = struct.unpack_from("<Q", last, last.rindex(b"PK\x06\x06") + 40)
    floor = sum(clip.stat().st_size for clip in clips) + directory
    details = {
        "over_requested_plus_directory": round(ours / floor, 3),
        "clips": len(clips),
        "parts": len(model.parts),
        "range_requests": len(model.mirror.get_requests("hf.co/Zip")),
        "hub_requests": len(model.mirror.get_requests("huggingface.co")),
    }
    return Result(ours / 1e6, sum(map(len, model.parts.values())) / 1e6, "MB", details=details)

"""Small AudioCaps roots."""

from itertools import count

from aac_datasets.acquire.ledger import Ledger
from aac_datasets.corpora import AudioLayout, Split, read_split

_FIRST_CAPTION_ID = {"train": 100, "val": 200, "test": 300}


def make_video_ids(video_count, prefix="video"):
    return [f"{prefix}{number:0{11 - len(prefix)}d}" for number in range(video_count)]


def write_split(root, clips, subset="val", version="v1", caption_ids=None, **layout):
    """Write a captions file for (video id, start) pairs, and return its table."""
    split = Split("audiocaps", subset, version, root, AudioLayout(**layout))
    numbers = caption_ids or count(_FIRST_CAPTION_ID[subset])
    lines = ["audiocap_id,youtube_id,start_time,caption"]
    lines += [f"{n},{id_},{start},Noise" for n, (id_, start) in zip(numbers, clips, strict=False)]
    path = split.get_file("captions").path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return read_split(split)


def read_outcomes(table):
    return Ledger(table.root, table.corpus).read_outcomes(table)


def list_audio_files(root):
    """Return the names in all audio directories, including hidden ones."""
    return sorted(path.name for path in root.glob("AUDIOCAPS/audio_*/*/*"))

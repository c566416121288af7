"""Small corpora in the real formats, published on the mirror at the real URLs."""

import csv
import hashlib
import io
import json
import re
from dataclasses import dataclass, field

import yaml

from aac_datasets.base.manifests import get_manifest_directory
from tests.support.archives import make_7z, make_noise_clip, make_split_zip, make_zip
from tests.support.hub import Hub

CLOTHO_DIRECTORIES = {"dev": "development", "val": "validation", "eval": "evaluation"}
UNUSUAL_NAMES = [" Ambience Birds.wav", "a, b; 100% #1 [x] (y)&z.wav", "-dash.wav", "same name.wav"]
TAU = "TAU-urban-acoustic-scenes-2019-development"
WAVCAPS_SOURCES = {
    "audioset": ("AudioSet_SL", "as"),
    "bbc": ("BBC_Sound_Effects", "bbc"),
    "freesound": ("FreeSound", "fsd"),
    "soundbible": ("SoundBible", "sb"),
}


def csv_bytes(rows, delimiter=",", encoding="utf-8"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode(encoding)


def build_segment_list(videos, labels="/m/a,/m/b"):
    head = f"# Segments\n# num_ytids={len(videos)}, num_segs={len(videos)}\n"
    head += "# YTID, start_seconds, end_seconds, positive_labels\n"
    return (head + "".join(f'{video}, 30.000, 40.000, "{labels}"\n' for video in videos)).encode()


def snapshot_mtimes(directory):
    """Return the mtime of every path under `directory`, to detect any write."""
    return {str(path): path.lstat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


@dataclass
class Published:
    audio: dict = field(default_factory=dict)  # file name -> bytes, in the dataset's order
    captions: dict = field(default_factory=dict)


class Publisher:
    def __init__(self, mirror, manifests):
        self.mirror, self.manifests, self.hub = mirror, manifests, Hub(mirror)
        manifests.mkdir(exist_ok=True)

    def file(self, corpus, name, content, checksum_of=None):
        """Serve `content` for every manifest entry whose path ends in `name`, with its checksum."""
        path = self.manifests / f"{corpus}.toml"
        source = path if path.exists() else get_manifest_directory() / path.name
        blocks = source.read_text(encoding="utf-8").split("[[files]]")
        matches = [index for index, b in enumerate(blocks) if re.search(f'path = ".*{name}"', b)]
        assert matches, name
        digest = hashlib.md5(checksum_of or content).hexdigest()
        for index in matches:
            self.mirror.add(re.search('url = "(.*)"', blocks[index])[1], content)
            block = re.sub('checksum = ".*"', f'checksum = "md5:{digest}"', blocks[index])
            blocks[index] = re.sub(r"size = \d+", f"size = {len(content)}", block)
        path.write_text("[[files]]".join(blocks), encoding="utf-8")

    def clotho(self, subset="dev", audio=None, ids=None, extra_members=None, pack=make_7z):
        directory = CLOTHO_DIRECTORIES[subset]
        audio = audio or {
            name: make_noise_clip(subset + name, 0.2 + 0.1 * index)
            for index, name in enumerate(UNUSUAL_NAMES)
        }
        first_id = 100 * (1 + list(CLOTHO_DIRECTORIES).index(subset))
        ids = ids or [*range(first_id, first_id + len(audio) - 1), "Not found"]
        captions = {name: [f"{name} says {n}, in {subset}." for n in range(5)] for name in audio}
        header = ["file_name", *(f"caption_{n}" for n in range(1, 6))]
        rows = [[name, *texts] for name, texts in captions.items()]
        self.file("clotho", f"captions_{directory}.csv", csv_bytes([header, *rows]))
        header = "file_name keywords sound_id sound_link start_end_samples manufacturer license"
        rows = [[n, "a;b", i, "NA", "", "Ávila", "CC0"] for n, i in zip(audio, ids, strict=True)]
        metadata = csv_bytes([header.split(), *reversed(rows)], encoding="latin-1")
        self.file("clotho", f"metadata_{directory}.csv", metadata)
        members = (extra_members or {}) | {f"{directory}/{n}": clip for n, clip in audio.items()}
        self.file("clotho", f"audio_{directory}.7z", pack(members))
        return Published(audio, captions)

    def macs(self, count=16):
        names = [f"airport-lisbon-{n}-{n}-a.wav" for n in range(count)]
        others = [f"bus-lyon-{n}-{n}-a.wav" for n in range(8)]
        audio = {n: make_noise_clip(n, 0.1, 48000, 2, subtype="PCM_24") for n in names + others}
        captions = {n: [f"{n} {k}" for k in range(2 + index % 4)] for index, n in enumerate(names)}
        files = [
            {
                "filename": name,
                "annotations": [
                    {"annotator_id": 7 + k, "sentence": text, "tags": ["birds_singing"] * k}
                    for k, text in enumerate(texts)
                ],
            }
            for name, texts in captions.items()
        ]
        self.file("macs", "MACS.yaml", yaml.safe_dump({"files": files}).encode())
        competence = [["annotator_id", "competence"], *([7 + k, k / 10] for k in range(5))]
        self.file("macs", "competence.csv", csv_bytes(competence, "\t"))
        self.file("macs", "LICENSE.txt", b"Terms\n")
        scenes = [[f"audio/{n}", n.split("-")[0], "-".join(n.split("-")[1:3])] for n in audio]
        meta = csv_bytes([["filename", "scene_label", "identifier"], *scenes], "\t")
        self.file("macs", "meta.csv", make_zip({f"{TAU}/meta.csv": meta}))
        for index, number in enumerate((1, 2, 3, 9, 10, 11, 12, 13)):
            members = {f"{TAU}/audio/{n}": audio[n] for n in [*names[index::8], others[index]]}
            self.file("macs", f"audio.{number}.zip", make_zip(members))
        return Published({name: audio[name] for name in names}, captions)

    def wavcaps(
        self, subset="soundbible", durations=None, lacking=(), audio=None, zip_options=None
    ):
        """`durations` maps ids to seconds. With `zip_options`, the archive is split."""
        source, prefix = WAVCAPS_SOURCES[subset]
        durations = durations or {str(2000 + n): 0.2 + 0.1 * n for n in range(6)}
        entries = [
            {"id": id, "caption": f"Sound {id}.", "duration": seconds, "audio": "wav_path"}
            for id, seconds in durations.items()
        ]
        listing = json.dumps({"num_captions_per_audio": 1, "data": entries}).encode()
        self.hub.add(f"json_files/{source}/{prefix}_final.json", listing)
        names = {id: f"{id.removesuffix('.wav')}.flac" for id in [*durations, "surplus"]}
        clips = {
            name: make_noise_clip(name, min(durations.get(id, 0.2), 3), 32000, format="FLAC")
            for id, name in names.items()
            if id not in lacking
        } | (audio or {})
        members = {f"mnt/fast/waveforms/{source}_flac/{n}": clip for n, clip in clips.items()}
        if zip_options is None:
            self.parts = {f"{source}.zip": make_zip(members)}
        else:
            self.parts = make_split_zip(source, members, options=zip_options)
        for name, content in self.parts.items():
            self.hub.add(f"Zip_files/{source}/{name}", content)
        del clips["surplus.flac"]
        return Published(clips, {names[id]: [f"Sound {id}."] for id in durations})

    def audiocaps(self, subset="val", videos=("-dash_00001", "Yabcdefghij", "plain000003")):
        """Serve only the captions: one per clip in train, else five in interleaved rows."""
        count = 1 if subset.startswith("train") else 5
        rows = [
            [10 * index + k, video, 30, f"{video}, take {k}"]
            for k in range(count)
            for index, video in enumerate(videos)
        ]
        header = ["audiocap_id", "youtube_id", "start_time", "caption"]
        self.file("audiocaps", f"v1/{subset}.csv", csv_bytes([header, *rows]))
        captions = {f"{v}_30.flac": [f"{v}, take {k}" for k in range(count)] for v in videos}
        return Published(
            {n: make_noise_clip(n, 0.3, 32000, format="FLAC") for n in captions}, captions
        )

    def audioset_tags(self, videos):
        classes = [["index", "mid", "display_name"], [0, "/m/a", "Speech"], [1, "/m/b", "Dog, big"]]
        self.file("audioset", "class_labels_indices.csv", csv_bytes(classes))
        self.file("audioset", "unbalanced_train_segments.csv", build_segment_list(videos))

    def blacklist(self, subset, ids):
        name = {"audiocaps": "audiocaps.full.csv", "clotho": "clotho.full.v2.csv"}[subset]
        self.file("blacklist", name, csv_bytes([["index", "id"], *enumerate(ids)]))

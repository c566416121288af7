"""A synthetic LibriSpeech subset of four clips, in the published layout, on the mirror."""

import hashlib
import io
import zlib

import numpy as np
import soundfile

from aac_datasets.base.manifests import get_manifest_directory, load_manifest
from tests.support.archives import make_tar
from tests.support.speech_corpus import synthesize_word


def publish_librispeech(publisher, subset, more_members=None):
    """Serve the archive of `subset`, with `more_members` added, and return its bytes."""
    rng = np.random.default_rng(zlib.crc32(subset.encode()))
    members = {"LibriSpeech/LICENSE.TXT": b"CC BY 4.0\n"}
    chapters = ";ID |READER|MINUTES| SUBSET | TITLE\n"
    for chapter in (121, 122):
        chapters += f"{chapter} | 84 | 0.01 | {subset}   | Do | Re\n"
        stem = f"LibriSpeech/{subset}/84/{chapter}/84-{chapter}"
        members[f"{stem}.trans.txt"] = f"84-{chapter}-0000 DO\n84-{chapter}-0001 RE\n".encode()
        for number, word in enumerate(("do", "re")):
            soundfile.write(
                file := io.BytesIO(), synthesize_word(word, rng, 16_000), 16_000, format="FLAC"
            )
            members[f"{stem}-{number:04}.flac"] = file.getvalue()
    members |= {"LibriSpeech/CHAPTERS.TXT": chapters.encode()} | (more_members or {})
    content, entry = make_tar(members), load_manifest("librispeech")["subsets"][subset]
    path = publisher.manifests / "librispeech.toml"
    text = (path if path.exists() else get_manifest_directory() / path.name).read_text()
    path.write_text(text.replace(entry["checksum"], f"md5:{hashlib.md5(content).hexdigest()}"))
    publisher.mirror.add(entry["url"], content)
    return content

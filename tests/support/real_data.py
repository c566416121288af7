"""Real metadata and clips from the shared test data, in the layout of a root."""

import csv
import gzip
import hashlib
import io
import shutil
from functools import cache

import soundfile

from tests.support.corpora import csv_bytes

_DESTINATIONS = {
    "clotho/v2.1/*": "CLOTHO_v2.1/clotho_csv_files",
    "clotho/v1/*": "CLOTHO_v1/clotho_csv_files",
    "audiocaps/v1/*": "AUDIOCAPS/csv_files_v1",
    "audiocaps/v2.0/*": "AUDIOCAPS/csv_files_v2",
    "audiocaps/v1_corrected/*": "AUDIOCAPS",
    "audioset/*": "AUDIOCAPS",
    "wavcaps/blacklists_full/*": "WavCaps",
    "wavcaps/json_files/SoundBible/*": "WavCaps/json_files/SoundBible",
    "wavcaps/excerpts/FreeSound/*": "WavCaps/json_files/FreeSound",
}
_COMPLETE_FILES = {
    "audiocaps_v2_train.csv": "AUDIOCAPS/csv_files_v2/train.csv",
    "as_final.json": "WavCaps/json_files/AudioSet_SL/as_final.json",
    "bbc_final.json": "WavCaps/json_files/BBC_Sound_Effects/bbc_final.json",
}


@cache
def read_complete_file(data_directory, name):
    """Return the bytes of a whole published file, which `data/complete` holds gzipped."""
    return gzip.decompress((data_directory / "complete" / f"{name}.gz").read_bytes())


def copy_metadata(data_directory, root):
    for pattern, destination in _DESTINATIONS.items():
        (root / destination).mkdir(parents=True, exist_ok=True)
        for path in data_directory.glob(pattern):
            shutil.copyfile(path, root / destination / path.name)
    for name, relative_path in _COMPLETE_FILES.items():
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (root / relative_path).write_bytes(read_complete_file(data_directory, name))
    return root


def read_clotho_clips(data_directory, split_name):
    """Return the published WAV bytes, by file name, of the available clips of a split."""
    clips = {}
    with (data_directory / "clotho/audio/clips.csv").open(newline="", encoding="utf-8") as index:
        for row in csv.DictReader(index):
            if row["split"] == split_name:
                path = data_directory / "clotho/audio" / row["path"]
                content = path.read_bytes()
                if path.suffix == ".flac":
                    file = io.BytesIO()
                    soundfile.write(file, *soundfile.read(path, dtype="int16"), format="WAV")
                    content = file.getvalue()
                assert hashlib.md5(content).hexdigest() == row["wav_md5"]
                clips[row["file_name"]] = content
    return clips


def build_clotho_csv(data_directory, kind, split_name, names):
    """Return the published CSV with only the rows of `names`."""
    text = (data_directory / f"clotho/v2.1/clotho_{kind}_{split_name}.csv").read_text(
        encoding="latin-1"
    )
    header, *rows = csv.reader(io.StringIO(text))
    return csv_bytes([header, *(row for row in rows if row[0] in names)], encoding="latin-1")

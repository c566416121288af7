"""Shuffled batches of 64 cached embeddings through a DataLoader, against padded h5py rows.

The clips have the count, lengths and width of Clotho's evaluation split under ConvNeXt, and no
audio is on disk, as on a training node. The peer keeps its file open and reads, per item, one row
of a (clips, longest, 768) array in h5py's default layout. The details give the same with one
chunk per row. Each side runs in a fresh process, from the page cache,
without workers.
"""

import sys
from pathlib import Path

import h5py
import numpy as np

from aac_datasets.audio import DECODER_VERSION
from aac_datasets.cache.format import CLIP_RECORD, Origin, ShardEntry, compute_frames_checksum
from aac_datasets.cache.writer import ShardWriter
from aac_datasets.corpora.user_data import read_path
from aac_datasets.encoders import load_encoder
from benchmarks.harness import Result, run_script
from tests.support.golden import write_convnext_checkpoint

CLIPS, SHORTEST, LONGEST, DIM = 1045, 47, 94, 768

OURS = """
import sys
from aac_datasets import AudioFolder
from aac_datasets.utils.collate import AdvancedCollate

dataset = AudioFolder(sys.argv[1], embeddings=sys.argv[2])
dataset.column_names = ["embedding", "captions"]
collate = AdvancedCollate({"embedding": 0.0})
"""

PEER = """
import sys, h5py, torch

class PaddedRows(torch.utils.data.Dataset):
    def __init__(self):
        file = h5py.File(sys.argv[1])
        self.rows, self.lengths = file[sys.argv[2]], file["lengths"][()].tolist()

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, row):
        return torch.from_numpy(self.rows[row]), self.lengths[row], ["a caption"]

def collate(items):
    rows, lengths, captions = zip(*items)
    batch = {"embedding": torch.stack(rows), "embedding_lengths": torch.tensor(lengths)}
    return batch | {"captions": list(captions)}

dataset = PaddedRows()
"""

EPOCHS = """
import time, torch

torch.manual_seed(0)
loader = torch.utils.data.DataLoader(dataset, batch_size=64, shuffle=True, collate_fn=collate)
rates = []
for epoch in range(9):
    start, clips = time.perf_counter(), 0
    for batch in loader:
        clips += len(batch["embedding"])
    rates.append(clips / (time.perf_counter() - start))
print([sorted(rates)[4], rates[0]])
"""


def run(scratch: Path) -> Result:
    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST + 1, CLIPS)
    padded = np.zeros((CLIPS, LONGEST, DIM), np.float32)
    for row, length in zip(padded, lengths, strict=True):
        row[:length] = random.standard_normal((length, DIM), np.float32)
    with h5py.File(scratch / "padded.h5", "w") as file:
        file["lengths"], file["plain"] = lengths, padded
        file.create_dataset("chunked", data=padded, chunks=(1, LONGEST, DIM))
    table_path = scratch / "clips.csv"
    table_path.write_text(
        "file_name,caption\n" + "".join(f"{n}.wav,a caption\n" for n in range(CLIPS))
    )
    _write_cache(scratch, table_path, [row[:n] for row, n in zip(padded, lengths, strict=True)])

    sides = [
        (OURS + EPOCHS, table_path, scratch / "cache"),
        (PEER + EPOCHS, scratch / "padded.h5", "plain"),
        (PEER + EPOCHS, scratch / "padded.h5", "chunked"),
    ]
    rounds = [[run_script(sys.executable, *side) for side in sides] for _ in range(5)]
    (ours, our_first), (plain, plain_first), (chunked, _) = np.median(rounds, axis=0).tolist()
    details = {
        "first_epoch": [round(our_first), round(plain_first)],
        "baseline_with_a_chunk_per_row": round(chunked),
    }
    return Result(ours, plain, "clips per s", True, details)


def _write_cache(scratch: Path, table_path: Path, embeddings: list[np.ndarray]) -> None:
    """Write shards directly: running ConvNeXt on six hours of audio would take minutes."""
    table = read_path(table_path)
    identity = load_encoder(weights=write_convnext_checkpoint(scratch), device="cpu").identity
    writer = ShardWriter(scratch / "cache", identity, Origin(str(table.root), None, 0))
    for key, frames in zip(table.values("key"), embeddings, strict=True):
        record = np.zeros((), CLIP_RECORD)
        record["duration"], record["sample_rate"] = 0.32 * len(frames), 44_100
        record["checksum"] = compute_frames_checksum(frames)
        record["decoder_version"] = DECODER_VERSION
        writer.add(ShardEntry(key, record, frames))
        writer.flush_if_due()
    writer.close()

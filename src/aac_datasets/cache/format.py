"""The shard format: one immutable HDF5 file of entries.

A cache directory has:

- `encoder.json`: the format version, the encoder and the storage. Every shard repeats them.
- `shard-<id>.h5`: a shard, which gets this name only once it is complete.
- `sightings/shard-<id>.h5`: aliases, which are entries without frames, for audio that recurs under
  another root, timestamp or CSV, or that a later decoder version confirmed.
- `listings/<id>.json`: the file names of a directory from which clips have been removed.
- `pending/<id>.json`: the keys of an unfinished job.
- `skipped/<id>.json`, `failures/<id>.json`: the keys that a job could not embed, and the reasons.

A shard's datasets:

- `frames`: (total, dim) float32 or float16, contiguous and uncompressed.
- `offsets`: (clips + 1,) int64. Clip `i` is `frames[offsets[i] : offsets[i + 1]]`.
- `keys`: (clips,) UTF-8.
- `clips`: (clips,) records of the file's `size`, `hash` (32 hex digits of SHA-256), `dates` (a hash
  of its mtime and ctime), `duration`, `sample_rate`, and `checksum` (the sum modulo 2**32 of the
  frames' values, read as unsigned integers).
- `decoding`: (clips,) records of `decoder_version` and `sample_hash` (32 hex digits of the SHA-256
  of the rate and the float32 mono samples). A shard without it is of decoder version 1.

A shard's attributes:

- `format_version`: 1.
- `encoder`: JSON of `architecture`, `weights_hash` (over the tensors), `front_end`, `precision`,
  `dim`, and the labels `name`, `training_data` and `frame_seconds`.
- `origin`: JSON of the audio's `root`, the CSV's `listing_hash`, and `written_ns`.
- `index_checksum`: CRC-32 of `keys`, `clips` and `offsets`.
- `decoding_checksum`: CRC-32 of `decoding`.
"""

import io
import json
import os
import re
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from aac_datasets.audio.waveform import hash_samples
from aac_datasets.base.errors import AudioError, DataError
from aac_datasets.base.files import write_atomically
from aac_datasets.encoders import EncoderIdentity

FORMAT_VERSION = 1
SHARD_PATTERN = "shard-*.h5"
SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}\.h5")  # any other name may be a user's file
STORAGE_DTYPES: dict[str, np.dtype[Any]] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2")}

# The record of the HDF5 dataset `clips`. The field names are stored.
_SOURCE_RECORD = np.dtype(
    [
        ("size", "<i8"),  # of the audio file, in bytes
        ("hash", "S32"),  # `compute_content_hash` of the audio file
        ("dates", "<i8"),  # `FileSignature.timestamp_hash` of the audio file
        ("duration", "<f8"),  # of the clip, in seconds
        ("sample_rate", "<i4"),  # of the audio file, in Hz; 0 if it was not decoded as audio
        ("checksum", "<u4"),  # `compute_frames_checksum` of the stored frames
    ]
)
# The record of the HDF5 dataset `decoding`, which shards of decoder version 1 do not have.
_DECODING_RECORD = np.dtype([("decoder_version", "<i4"), ("sample_hash", "S32")])
CLIP_RECORD = np.dtype([*_SOURCE_RECORD.descr, *_DECODING_RECORD.descr])
_FIRST_DECODER_VERSION = 1
_MAX_ROUNDING_FRACTION = 0.002  # of the range of a clip's values; 4 times the precision of float16

Frames = NDArray[np.floating[Any]]


class DamagedShardError(DataError):
    """A shard is truncated or fails a checksum."""


class ShardEntry(NamedTuple):
    """One clip of a shard.

    Attributes:
        key: The clip's key in its table.
        record: One CLIP_RECORD.
        frames: Shape (frames, dim). None for an alias, which uses the frames of the entry with the
            same key and file hash.
    """

    key: str
    record: NDArray[np.void]
    frames: Frames | None


@dataclass(frozen=True)
class Origin:
    """The provenance of all entries of one shard.

    Attributes:
        root: Real path of the directory that the clips' keys are relative to.
        listing_hash: Hash of the CSV file that listed the clips, if there was one.
        written_ns: Time of writing, which orders the shards.
    """

    root: str
    listing_hash: str | None
    written_ns: int

    @property
    def expected_mtime(self) -> int:
        """The mtime that `write_shard` sets, in seconds: in the past, so any write changes it."""
        return (self.written_ns // 10**9 - 2) // 2 * 2  # FAT stores only even seconds

    def to_json(self) -> str:
        return json.dumps(
            {"root": self.root, "listing_hash": self.listing_hash, "written_ns": self.written_ns}
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        content = json.loads(text)
        return cls(content["root"], content["listing_hash"], content["written_ns"])


@dataclass(frozen=True, eq=False)
class Shard:
    """The metadata of a shard file. The frames stay on disk."""

    path: Path
    encoder: EncoderIdentity
    storage: str
    origin: Origin
    keys: NDArray[np.bytes_]
    records: NDArray[np.void]  # a CLIP_RECORD per key
    offsets: NDArray[np.int64]  # entry i has the frames offsets[i]:offsets[i + 1]
    data_offset: int  # file position of the first frame, in bytes

    @property
    def byte_offsets(self) -> NDArray[np.int64]:
        """The file position of each entry's first frame."""
        frame_bytes: int = self.encoder.dim * STORAGE_DTYPES[self.storage].itemsize
        return self.data_offset + self.offsets[:-1] * frame_bytes


def write_shard(
    directory: Path,
    encoder: EncoderIdentity,
    origin: Origin,
    entries: Sequence[ShardEntry],
    storage: str = "float32",
) -> None:
    """Atomically write `entries` to a new, randomly named shard.

    Args:
        directory: Receives the shard.
        encoder: The identity of the encoder that computed the frames.
        origin: The audio root, CSV hash and write time of all entries.
        entries: One or more entries, with frames of shape (frames, encoder.dim) unless aliases.
        storage: A key of `STORAGE_DTYPES`.
    """
    keys = np.array([entry.key.encode() for entry in entries])
    lengths = [0 if entry.frames is None else len(entry.frames) for entry in entries]
    records = np.frombuffer(b"".join(entry.record.tobytes() for entry in entries), CLIP_RECORD)
    decoding = _select_fields(records, _DECODING_RECORD)
    index_arrays = {
        "keys": keys.astype(h5py.string_dtype("utf-8", keys.itemsize)),
        "clips": _select_fields(records, _SOURCE_RECORD),
        "offsets": np.cumsum([0, *lengths], dtype="<i8"),
    }
    # HDF5 does not recover from a full disk, whereas a plain write raises OSError. So HDF5 only
    # builds the file image in memory, with space allocated for the frames.
    dtype, properties = STORAGE_DTYPES[storage], h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    image = io.BytesIO()
    with h5py.File(image, "w", libver="v108") as file:  # the oldest with checksummed metadata
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["encoder"] = np.bytes_(encoder.to_json())
        file.attrs["origin"] = np.bytes_(origin.to_json())
        file.attrs["index_checksum"] = _compute_crc(*index_arrays.values())
        file.attrs["decoding_checksum"] = _compute_crc(decoding)
        for name, array in (index_arrays | {"decoding": decoding}).items():
            file[name] = array
        space = h5py.h5s.create_simple((sum(lengths), encoder.dim))
        dataset = h5py.h5d.create(file.id, b"frames", h5py.h5t.py_create(dtype), space, properties)
        # Writing one value allocates the frames. Allocation at creation would put their link after
        # them, and the image would grow to their size.
        if sum(lengths):
            h5py.Dataset(dataset)[0, 0] = 0
        data_offset = dataset.get_offset() or 0
    with write_atomically(directory / SHARD_PATTERN.replace("*", uuid.uuid4().hex)) as temporary:
        with temporary.open("wb", buffering=2**20) as output:
            output.write(image.getbuffer())
            output.seek(data_offset)
            for entry in entries:
                if entry.frames is not None:
                    output.write(np.ascontiguousarray(entry.frames, dtype).data)
        os.utime(temporary, (origin.expected_mtime, origin.expected_mtime))


def read_shard(path: Path) -> Shard:
    """Read and verify the metadata of the shard at `path`.

    Raises:
        DamagedShardError: If the file is not an intact shard.
        DataError: If it has another format version.
    """
    try:
        with h5py.File(path, "r", locking=False) as file:
            attributes = file.attrs
            validate_format_version(attributes["format_version"], path)
            keys = _read_raw_dataset(file, b"keys")
            keys = keys.view(f"S{keys.itemsize}")
            sources = _read_raw_dataset(file, b"clips").view(_SOURCE_RECORD)
            offsets = _read_raw_dataset(file, b"offsets").view("<i8")
            if _compute_crc(keys, sources, offsets) != attributes["index_checksum"]:
                raise ValueError("its index fails its checksum")
            records = _join_decoding(file, sources)
            encoder = EncoderIdentity.from_json(attributes["encoder"])
            origin = Origin.from_json(attributes["origin"])
            frames = h5py.h5d.open(file.id, b"frames")
            data_offset, storage = frames.get_offset(), f"float{8 * frames.get_type().get_size()}"
            if (data_offset is None and offsets[-1]) or storage not in STORAGE_DTYPES:
                raise ValueError("its frames are not one contiguous array of floats")
    except DataError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # a system error such as EACCES, not damage
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise DamagedShardError(f"{path} is truncated or damaged ({error})") from None
    return Shard(path, encoder, storage, origin, keys, records, offsets, data_offset or 0)


def read_frames(file: io.FileIO, byte_offset: int, out: Frames, checksum: int) -> None:
    """Fill `out`, which has the storage dtype, from `byte_offset`, and verify `checksum`."""
    file.seek(byte_offset)
    byte_count = file.readinto(out.data)
    while byte_count < out.nbytes and (count := file.readinto(out.data.cast("B")[byte_count:])):
        byte_count += count
    if byte_count < out.nbytes or compute_frames_checksum(out) != checksum:
        raise DamagedShardError(f"{file.name} is truncated or damaged")


def compute_frames_checksum(frames: Frames) -> int:
    """Sum the values as unsigned integers, modulo 2**32. A CRC would cost more than the read."""
    return int(np.add.reduce(frames.view(f"<u{frames.itemsize}"), axis=None, dtype=np.uint32))


def convert_to_storage(entry: ShardEntry, storage: str, check_rounding: bool = False) -> ShardEntry:
    """Convert an entry's float32 frames to `storage`.

    Raises:
        AudioError: If they overflow it or, with `check_rounding`, lose their differences.
    """
    if entry.frames is None or storage == "float32":
        return entry
    converted = torch.from_numpy(entry.frames).half()
    if not converted.isfinite().all():
        raise AudioError(
            f"its embedding reaches {np.abs(entry.frames).max():.3g}, and the float16 maximum is "
            "65,504. Embed into another directory, with --storage float32.",
            "overflow",
        )
    record, frames = entry.record.copy(), converted.numpy()
    if check_rounding and (rounding := _describe_lossy_rounding(entry.frames, frames)):
        raise AudioError(
            f"{rounding} Embed into another directory, with --storage float32.", "rounding"
        )
    record["checksum"] = compute_frames_checksum(frames)
    return ShardEntry(entry.key, record, frames)


def hash_array(frames: Frames) -> str:
    """Return a hash of float32 `frames` that their copies in float16 or float64 have too."""
    rounded = torch.from_numpy(frames).half().float().numpy()
    values = frames if _describe_lossy_rounding(frames, rounded) else rounded
    return hash_samples([values.reshape(1, -1)], 0)


def _describe_lossy_rounding(original: Frames, stored: Frames) -> str | None:
    """Return a message if `stored` has lost the differences between the values of `original`.

    An encoder's frames are near unit scale. A user's features may underflow float16, or vary
    little around a large offset.
    """
    spread = float(np.ptp(original) or np.abs(original).max())
    if (error := float(np.abs(stored - original).max())) > _MAX_ROUNDING_FRACTION * spread:
        return f"float16 would change its values by up to {error:.3g}, and they span {spread:.3g}."
    return None


def copy_as_float32(stored: Frames, out: Frames) -> None:
    """Copy frames of any storage dtype into the float32 array `out`."""
    if stored.dtype == out.dtype:
        out[...] = stored
    else:  # torch converts ten times as fast as NumPy, but rejects read-only arrays
        torch.from_numpy(out).copy_(torch.from_numpy(np.require(stored, requirements="W")))


def validate_format_version(version: object, path: Path) -> None:
    """Raise DataError unless `version`, read from `path`, is FORMAT_VERSION."""
    if version != FORMAT_VERSION:
        raise DataError(
            f"{path} has cache format {version}, and this version of aac-datasets reads format "
            f"{FORMAT_VERSION}. Use the version that wrote it, or embed into another directory."
        )


def _select_fields(records: NDArray[np.void], dtype: np.dtype[np.void]) -> NDArray[np.void]:
    return records[list(dtype.names or ())].astype(dtype)


def _join_decoding(file: h5py.File, sources: NDArray[np.void]) -> NDArray[np.void]:
    """Join the datasets `clips` (given as `sources`) and `decoding` into CLIP_RECORDs."""
    records = np.zeros(len(sources), CLIP_RECORD)
    records[list(_SOURCE_RECORD.names or ())] = sources
    if (checksum := file.attrs.get("decoding_checksum")) is None:
        records["decoder_version"] = _FIRST_DECODER_VERSION
        return records
    decoding = _read_raw_dataset(file, b"decoding").view(_DECODING_RECORD)
    if _compute_crc(decoding) != checksum:
        raise ValueError("its dataset `decoding` fails its checksum")
    records[list(_DECODING_RECORD.names or ())] = decoding
    return records


def _read_raw_dataset(file: h5py.File, name: bytes) -> NDArray[Any]:
    """Read a dataset's items as bytes. Type conversion would double the time to open a cache."""
    dataset = h5py.h5d.open(file.id, name)
    item_type = dataset.get_type()
    items = np.empty(dataset.shape, f"V{item_type.get_size()}")
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, items, item_type)
    return items


def _compute_crc(*arrays: NDArray[Any]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))

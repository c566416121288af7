"""The manifest of an exported model, and the download of an export from the Hugging Face Hub.

An export is untrusted input. It can consist only of the files in `_MAX_FILE_BYTES`, which are
JSON and safetensors, and it can name neither code nor a local path.
"""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from aac_datasets.base.errors import DataError, DownloadError
from aac_datasets.base.files import compute_checksum, write_atomically
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.captioner.model import VOCABULARY_FILE
from aac_datasets.captioner.reranker import RERANKER_FILE
from aac_datasets.encoders.fusion import MAX_PART_COUNT
from aac_datasets.encoders.hub import HUB_PREFIX
from aac_datasets.fetch.files import download_file
from aac_datasets.fetch.hub import HubRevision, parse_hub_revision, read_small_file
from aac_datasets.recipes.snapshots import (
    PARTS_DIRECTORY,
    PREPROCESSOR_FILES,
    SNAPSHOT_DIRECTORY,
    SNAPSHOT_FILE,
)
from aac_datasets.training.run_directory import (
    OUTCOME_FILE,
    RUN_FILE,
    WEIGHTS_FILE,
    read_json,
    write_json,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE = "export.json"
ENCODER_CONFIG_FILES = ("config.json", *PREPROCESSOR_FILES)

_SNAPSHOT_PREFIXES = ("", *(f"{PARTS_DIRECTORY}/{index}/" for index in range(MAX_PART_COUNT)))
_ENCODER_CONFIG_PATHS = [
    f"{prefix}{SNAPSHOT_DIRECTORY}/{name}"
    for prefix in _SNAPSHOT_PREFIXES
    for name in ENCODER_CONFIG_FILES
]
_MAX_JSON_BYTES, _MAX_WEIGHTS_BYTES = 2**20, 2**33
_REQUIRED_FILES = (RUN_FILE, OUTCOME_FILE, VOCABULARY_FILE, WEIGHTS_FILE)
_MAX_FILE_BYTES = {
    RUN_FILE: _MAX_JSON_BYTES,
    OUTCOME_FILE: _MAX_JSON_BYTES,
    VOCABULARY_FILE: 2**26,
    WEIGHTS_FILE: _MAX_WEIGHTS_BYTES,
    RERANKER_FILE: _MAX_WEIGHTS_BYTES,
    **{
        prefix + name: _MAX_WEIGHTS_BYTES
        for prefix in _SNAPSHOT_PREFIXES
        for name in (SNAPSHOT_FILE, f"{SNAPSHOT_DIRECTORY}/{WEIGHTS_FILE}")
    },
    **dict.fromkeys(_ENCODER_CONFIG_PATHS, _MAX_JSON_BYTES),
}
# Keys with which a transformers config selects code, kernels or other files, or records a path.
_UNSAFE_CONFIG_KEY = re.compile(
    r"^_|_implementation|_or_path|^(auto_map|custom_pipelines|quantization_config)$"
    r"|^(transformers_weights|configuration_files)$"
)


class Manifest(NamedTuple):
    """The content of export.json.

    Attributes:
        files: The checksum and the size in bytes of each file, by relative path.
        trained_on: Published subsets such as `clotho:dev`, and a label for all other data.
    """

    files: dict[str, tuple[str, int]]
    trained_on: tuple[str, ...]


def is_export(directory: Path) -> bool:
    """Return whether `directory` has an export.json."""
    return (directory / MANIFEST_FILE).is_file()


def write_manifest(directory: Path, trained_on: Iterable[str]) -> None:
    """Write the export.json that lists the model's files in `directory`."""
    files = {
        name: {"checksum": compute_checksum(path, "sha256"), "size": path.stat().st_size}
        for name in _MAX_FILE_BYTES
        if (path := directory / name).is_file()
    }
    content = {"format_version": FORMAT_VERSION, "trained_on": list(trained_on), "files": files}
    write_json(directory / MANIFEST_FILE, content)


def validate_export(directory: Path) -> Manifest:
    """Return the manifest of the export in `directory`, or raise DataError if it is unsafe."""
    for name, max_bytes in {**_MAX_FILE_BYTES, MANIFEST_FILE: _MAX_JSON_BYTES}.items():
        path = directory / name
        if path.exists() and not (path.is_file() and path.stat().st_size <= max_bytes):
            raise DataError(f"{path} is not a file of at most {max_bytes:,} bytes. Export again.")
    for path in (directory / name for name in _ENCODER_CONFIG_PATHS):
        if path.exists() and remove_unsafe_keys(config := read_json(path)) != config:
            raise DataError(f"{path} names code or other files, so it is refused. Export again.")
    return _parse_manifest((directory / MANIFEST_FILE).read_bytes(), directory / MANIFEST_FILE)


def remove_unsafe_keys(config: Any) -> Any:
    """Return a transformers `config` without the keys that name code or files, at any depth."""
    if not isinstance(config, dict):
        return config
    return {
        key: remove_unsafe_keys(value)
        for key, value in config.items()
        if not _UNSAFE_CONFIG_KEY.search(key)
    }


def is_local_encoder_name(base_name: str) -> bool:
    """Return whether an encoder's name, without its options, contains a local path."""
    if base_name.startswith(HUB_PREFIX):
        model = base_name.removeprefix(HUB_PREFIX)
        return not (parse_hub_revision(model) or re.fullmatch(r"\w[\w.-]*", model))
    return bool(re.search(r"[/\\]", base_name))


def download_export(source: HubRevision, root: Path) -> Path:
    """Return the directory of the export `source` in `<root>/weights/hub`, downloading it once.

    A complete copy needs no network, and is not updated when its branch moves.
    """
    directory = root / "weights" / "hub" / source.cache_path
    if is_export(directory):
        manifest = validate_export(directory)
        log.info("Using the copy of %s in %s. Delete it to update.", source.repository, directory)
        content = None
    else:
        url = source.get_file_url(MANIFEST_FILE)
        content = read_small_file(url, _MAX_JSON_BYTES)
        manifest = _parse_manifest(content, url)
    for name, (checksum, size) in manifest.files.items():
        remote = RemoteFile(source.get_file_url(name), checksum, size, max_size=size)
        try:
            download_file(remote, directory / name)
        except DownloadError as error:
            raise DownloadError(f"{directory} is incomplete. {error}") from error
    if content is not None:  # written last, so its presence marks a complete download
        with write_atomically(directory / MANIFEST_FILE) as temporary_path:
            temporary_path.write_bytes(content)
    return directory


def _parse_manifest(content: bytes, origin: object) -> Manifest:
    try:
        manifest = json.loads(content)
        if (version := manifest["format_version"]) != FORMAT_VERSION:
            raise DataError(
                f"{origin} has format {version!r}, and this version reads format "
                f"{FORMAT_VERSION}. Upgrade aac_datasets."
            )
        files = {name: (e["checksum"], e["size"]) for name, e in manifest["files"].items()}
        for name, (checksum, size) in files.items():
            if name not in _MAX_FILE_BYTES:
                raise ValueError(f"{name!r} is not a file of an export")
            if type(size) is not int or not 0 < size <= _MAX_FILE_BYTES[name]:
                raise ValueError(f"the size of {name} is not 1 to {_MAX_FILE_BYTES[name]:,} bytes")
            if not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
                raise ValueError(f"the checksum of {name} is not a SHA-256")
        if missing := [name for name in _REQUIRED_FILES if name not in files]:
            raise ValueError(f"{missing[0]} is not listed")
        trained_on = manifest["trained_on"]
        is_list = isinstance(trained_on, list) and trained_on
        if not (is_list and all(re.fullmatch(r"\w[\w :-]{0,99}", name) for name in trained_on)):
            raise ValueError("trained_on is not a list of names")
    except DataError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DataError(
            f"{origin} is not the manifest of an export ({error}). "
            "Write the model with `aac-datasets export`."
        ) from None
    return Manifest(files, tuple(trained_on))

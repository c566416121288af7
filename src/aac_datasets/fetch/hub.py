"""The Hugging Face Hub: model snapshots, and dataset listings with sizes and checksums."""

import json
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from aac_datasets.base.environment import check_extra_installed, expand_path
from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.fetch.http import HUB_URL, HttpClient, get_hub_endpoint, is_hub_token_allowed

_DATASET_URL = re.compile(r"(https://huggingface\.co)/(datasets/[^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_REVISION_ID = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w./-]{0,63}))?", re.ASCII)
_CONFIG_PATTERNS = ("*.json", "*.txt", "*.model", "*.codes")
_VOCABULARY_FILES = ("tokenizer.json", "vocab.txt")
_PREPROCESSOR_FILES = ("preprocessor_config.json", "tokenizer_config.json", *_VOCABULARY_FILES)
# In order of preference. A repository often has the same weights in several formats.
_WEIGHT_PATTERNS = (
    "model.safetensors",
    "model-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*.bin",
)


class HubRevision(NamedTuple):
    """A model repository `user/name` at a branch, a tag or a commit."""

    repository: str
    revision: str

    @property
    def cache_path(self) -> Path:
        """A relative path that no other repository or revision has."""
        return Path(self.repository, quote(self.revision, safe=""))

    def get_file_url(self, name: str) -> str:
        return f"{HUB_URL}/{self.repository}/resolve/{quote(self.revision, safe='')}/{quote(name)}"


def parse_hub_revision(text: str) -> HubRevision | None:
    """Parse `user/name[@revision]`. Return None if `text` has another form."""
    match = _REVISION_ID.fullmatch(text)
    return HubRevision(match[1], match[2] or "main") if match and ".." not in text else None


def read_small_file(url: str, max_bytes: int) -> bytes:
    """Return the content at `url`, or raise DownloadError once it exceeds `max_bytes`."""
    content = bytearray()
    with HttpClient() as client:
        for chunk in client.stream(url):
            content += chunk
            if len(content) > max_bytes:
                raise DownloadError(f"{url} exceeds {max_bytes:,} bytes, so it is refused.")
    return bytes(content)


def resolve_model_directory(name: str, *, weights: bool = True) -> Path:
    """Return a model's directory, downloading it to the Hugging Face cache if it is not there.

    Args:
        name: A local directory or a Hub id. A cached model needs no network access.
        weights: If False, download only the configuration and the tokenizer.
    """
    if name and expand_path(name).is_dir():
        return expand_path(name)
    check_extra_installed("transformers", f"The model {name!r}", "transformers")
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        raise UsageError(
            f"{name!r} is neither a directory nor a Hugging Face id such as openai/whisper-tiny."
        ) from None
    cached = _find_cached_model(name, weights)
    if cached and any((cached / file).exists() for file in _PREPROCESSOR_FILES):
        return cached
    try:  # another program may have cached the weights without the preprocessor
        return _download_model(name, weights)
    except DownloadError:
        if cached:
            return cached
        raise


def is_model_local(name: str) -> bool:
    """Return whether `name` is a directory, or a Hub id whose weights are already cached."""
    if expand_path(name).is_dir():
        return True
    try:
        return _find_cached_model(name, weights=True) is not None
    except (ImportError, ValueError):  # no huggingface_hub, or not a Hub id
        return False


def _find_cached_model(name: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config_path = try_to_load_from_cache(name, "config.json")
    if not isinstance(config_path, str):
        return None
    directory = Path(config_path).parent
    if weights:
        indexes = [json.loads(path.read_bytes()) for path in directory.glob("*.index.json")]
        shards = [set(index["weight_map"].values()) for index in indexes]
        file_sets = [{"model.safetensors"}, {"pytorch_model.bin"}, *shards]
    else:  # a vocabulary is the only evidence of a complete download
        file_sets = [{file} for file in _VOCABULARY_FILES]
    is_complete = any(all((directory / file).exists() for file in files) for files in file_sets)
    return directory if is_complete else None


def _download_model(name: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    endpoint = get_hub_endpoint()
    token = None if is_hub_token_allowed() else False  # None selects the user's token
    try:
        # The weights are downloaded last, so a directory that has them is complete.
        for patterns in (_CONFIG_PATTERNS, *(_WEIGHT_PATTERNS if weights else ())):
            snapshot_download(name, allow_patterns=patterns, endpoint=endpoint, token=token)
            if directory := _find_cached_model(name, weights):
                return directory
    except Exception as error:  # the Hub's client also raises its HTTP library's errors
        reason = str(error).strip().partition("\n")[0]
        raise DownloadError(
            f"The model {name!r} could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the id, or download it on another machine and pass its directory."
        ) from error
    missing = "PyTorch weights" if weights else "a tokenizer"
    raise DownloadError(f"{name!r} has no config.json with {missing}. Choose another model.")


def is_hub_dataset_url(url: str) -> bool:
    """Return whether `url` names a file of a Hugging Face dataset."""
    return _DATASET_URL.fullmatch(url) is not None


def list_sibling_files(client: HttpClient, url: str) -> dict[str, RemoteFile]:
    """Return, by name, the files in the same directory as the Hub dataset file at `url`."""
    match = _DATASET_URL.fullmatch(url)
    if match is None:
        raise ValueError(f"{url} is not a file of a Hub dataset")
    host, repository, revision, path = match.groups()
    directory = path.rpartition("/")[0]
    listing_url = f"{host}/api/{repository}/tree/{revision}/{directory}".rstrip("/")
    listing_url += "?recursive=true"
    files = {}
    try:
        for page in client.iter_json_pages(listing_url):
            for entry in page:
                parent, _, name = entry["path"].rpartition("/")
                if entry["type"] == "file" and parent == directory:
                    digest = (entry.get("lfs") or {}).get("oid", "")
                    files[name] = RemoteFile(
                        f"{url.rpartition('/')[0]}/{quote(name)}",
                        f"sha256:{digest}" if re.fullmatch("[0-9a-f]{64}", digest) else None,
                        int(entry["size"]),
                    )
    except (KeyError, TypeError, ValueError) as error:
        raise DownloadError(f"{listing_url} is not a file listing. Try again later.") from error
    return files


def add_hub_checksum(client: HttpClient, remote: RemoteFile) -> RemoteFile:
    """Return `remote` with the Hub's checksum and size, if it is a Hub file without a checksum."""
    if remote.checksum or not is_hub_dataset_url(remote.url):
        return remote
    return list_sibling_files(client, remote.url).get(remote.url.rpartition("/")[2], remote)

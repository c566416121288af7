"""Published checkpoints."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.fetch.files import download_file


def download_weights(
    remote: RemoteFile, output_directory: Path, description: str, option: str | None = None
) -> Path:
    """Return the path of a published model file, downloading it unless a verified copy exists.

    Args:
        remote: The file's manifest entry. It must have a checksum.
        output_directory: Receives the file, under the last component of its URL.
        description: Names the file in error messages, such as "the weights of 'convnext'".
        option: The command-line option that accepts a local copy, if there is one.
    """
    if remote.checksum is None:
        raise UsageError(f"The manifest gives no checksum for {description}. Add it.")
    path = output_directory / Path(unquote(urlsplit(remote.url).path)).name
    try:
        download_file(remote, path)
    except DownloadError as error:
        alternative = f", or pass it as {option} FILE" if option else ""
        raise DownloadError(
            f"Cannot download {description}. {error}\n"
            f"Download {remote.url} on another machine and save it as {path}{alternative}"
        ) from error
    return path

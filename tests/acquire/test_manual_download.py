"""Zenodo's HTTP 403 for blocked networks and agents."""

import re
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit
from zipfile import ZipFile

import pytest

from tests.support.mirror import ZENODO_REFERENCE


@pytest.mark.parametrize(("spec", "file_count"), [("clotho:dev", 3), ("macs", 12)])
def test_download_lists_browser_copies_that_complete_it(
    publish, mirror, cli, root, spec, file_count
):
    publish.macs() if spec == "macs" else publish.clotho()
    mirror.is_blocked_by_zenodo = True
    result = cli("download", "--root", root, spec)
    assert result.returncode == 1
    assert "blocks this network" in result.stderr
    assert ZENODO_REFERENCE in result.stderr
    assert "has moved" not in result.stderr
    assert len(mirror.get_requests()) == 1

    instructions = re.findall(r"  (https:\S+)(?: .*member (.*)\))?\n    -> (.*)", result.stderr)
    assert len(instructions) == file_count
    for url, member, path in instructions:
        content = mirror.files[f"zenodo.org{urlsplit(url).path}"]
        if member:
            with ZipFile(BytesIO(content)) as archive:
                content = archive.read(archive.namelist()[0])
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)
    assert cli("download", "--root", root, spec).returncode == 0
    assert cli("check", "--root", root, spec).returncode == 0


def test_repair_names_path_of_refused_archive(publish, mirror, cli, root):
    publish.clotho()
    cli("download", "--root", root, "clotho:dev", "--clean-archives")
    next(root.rglob("*.wav")).unlink()
    mirror.is_blocked_by_zenodo = True
    stderr = cli("check", "--root", root, "--repair").stderr
    assert re.findall("-> (.*)", stderr) == [
        f"{root}/CLOTHO_v2.1/archives/clotho_audio_development.7z"
    ]


def test_user_agent_names_project_and_purpose(publish, mirror, cli, root):
    publish.clotho()
    assert cli("download", "--root", root, "clotho:dev").returncode == 0
    (agent,) = {request.headers["User-Agent"] for request in mirror.requests}
    assert re.fullmatch(r"aac-datasets/\d\S+ \(.*audio captioning.*\)", agent)

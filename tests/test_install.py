"""The wheel, beside its declared dependencies and no extra."""

import json
import re
import zipfile
from pathlib import PurePosixPath

import pytest

from tests.support.archives import make_noise_clip
from tests.support.installed import CHECKOUT, get_installation

# Something that needs each extra: a command's arguments, or a line of Python.
USES = {
    "youtube": ["download", "--root", "data", "audiocaps", "--subsets", "val"],
    "hf": "aac_datasets.AudioFolder('clips.csv').to_hf_dataset()",
    "transformers": ["embed", "clips.csv", "--encoder", "hf:openai/whisper-tiny"],
    "fense": ["evaluate", "predictions.csv", "--references", "clips.csv", "--metrics", "fense"],
    "java": ["evaluate", "predictions.csv", "--references", "clips.csv", "--metrics", "meteor"],
    "tensorboard": [
        *("train", "--out", "run", "--train", "clips.csv", "--val", "val.csv"),
        *("--encoder", "logmel", "--set", "tensorboard=true"),
    ],
    "speech": [
        *("speech", "transcription", "train", "--out", "tuned"),
        *("--train", "clips.csv", "--val", "val.csv"),
    ],
    "vision": ["vision", "keywords", "predict", "clips.csv", "--model", "hf:user/clip"],
}
# In one process, since importing torch takes longer than all of them.
USE_EACH_EXTRA = """
import contextlib, io, json, sys
import aac_datasets
from aac_datasets.base.errors import UsageError
from aac_datasets.cli.main import main

outcomes = {}
for extra, use in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            outcomes[extra] = [eval(use) if isinstance(use, str) else main(use), errors.getvalue()]
        except UsageError as error:
            outcomes[extra] = [2, str(error)]
print(json.dumps(outcomes))
"""
IMPORT_ALL = """
import importlib, pkgutil, aac_datasets

for module in pkgutil.walk_packages(aac_datasets.__path__, "aac_datasets."):
    if not module.name.endswith(("__main__", ".depthwise")):  # Triton comes with CUDA's torch
        importlib.import_module(module.name)
"""


@pytest.fixture
def installed(tmp_path_factory):
    return get_installation(tmp_path_factory.getbasetemp())


def test_wheel_contains_only_package_and_data(installed):
    def list_files(directory, prefix):
        paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
        return {f"{prefix}/{p.relative_to(directory).as_posix()}" for p in paths if p.is_file()}

    with zipfile.ZipFile(installed.wheel) as wheel:
        names = set(wheel.namelist())
    metadata_names = {name for name in names if ".dist-info/" in name}
    package = list_files(CHECKOUT / "src/aac_datasets", "aac_datasets")
    assert names - metadata_names == package | list_files(
        CHECKOUT / "manifests", "aac_datasets/manifests"
    )
    assert "LICENSE" in {PurePosixPath(name).name for name in metadata_names}


@pytest.mark.usefixtures("ffmpeg", "java")
def test_wheel_names_missing_extra_and_imports_without_it(installed, publish, tmp_path):
    assert USES.keys() == set(installed.distribution.metadata.get_all("Provides-Extra")) - {"dev"}
    publish.audiocaps(videos=["video000001"])
    publish.audioset_tags(["video000001"])
    for name in "abcd":
        (tmp_path / f"{name}.wav").write_bytes(make_noise_clip(name, 1))
    for table_name, column, names in (
        ("clips", "caption", "ab"),
        ("val", "caption", "cd"),
        ("predictions", "caption_predicted", "ab"),
    ):
        rows = "".join(f"{name}.wav,rain falls\n" for name in names)
        (tmp_path / f"{table_name}.csv").write_text(f"file_name,{column}\n{rows}")
    output = installed.run(
        "python", "-c", USE_EACH_EXTRA + IMPORT_ALL, json.dumps(USES), cwd=tmp_path
    )
    for extra, (status, message) in json.loads(output.splitlines()[-1]).items():
        assert status == 2, message
        assert re.search(rf'extra `{extra}`.*pip install "\.\[{extra}\]"', message), message

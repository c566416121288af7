import gc
import logging
import os
import shutil
import signal
import subprocess
import threading
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from aac_datasets.base.errors import DownloadError
from aac_datasets.cli.main import main
from aac_datasets.fetch.hub import resolve_model_directory
from tests.support.corpora import Publisher
from tests.support.mirror import Mirror
from tests.support.real_data import copy_metadata

_HUB_ENDPOINT = os.environ.get("HF_ENDPOINT", "")  # for pretrained models only


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, which commands under test would inherit.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Exclude the imported modules and the test items from each later garbage collection."""
    gc.freeze()


def pytest_itemcollected(item):
    fixtures = set(item.fixturenames)
    if fixtures & {"accelerator", "cuda_device"} and not fixtures & {"hub_model", "shared"}:
        item.add_marker("gpu")


def _skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    """The directory that contains the real `data/`, which is not part of the project."""
    directory = os.environ.get("AAC_DATASETS_TEST_DATA")
    if not directory:
        _skip_or_fail("needs real data: set AAC_DATASETS_TEST_DATA")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def ffmpeg():
    return shutil.which("ffmpeg") or _skip_or_fail("needs the ffmpeg program")


@pytest.fixture(scope="session")
def zip_program():
    return shutil.which("zip") or _skip_or_fail("needs the zip program")


@pytest.fixture(scope="session")
def java():
    return shutil.which("java") or _skip_or_fail("needs the java program")


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or _skip_or_fail("needs the chromium program")


@pytest.fixture(scope="session")
def hub_model():
    """A function that downloads a pretrained model into the Hub cache and returns its id."""

    @cache
    def fetch_model(model_id):
        try:
            with mock.patch.dict(os.environ, AAC_DATASETS_MIRROR="", HF_ENDPOINT=_HUB_ENDPOINT):
                resolve_model_directory(model_id)
        except DownloadError as error:
            _skip_or_fail(f"needs a pretrained model: {error}")
        return model_id

    return fetch_model


@pytest.fixture(autouse=True)
def _isolate_environment(request, monkeypatch, tmp_path_factory):
    """Isolate each test from the user's settings and from the real hosts."""
    for name in list(os.environ):
        if name.startswith("AAC_DATASETS_") and name != "AAC_DATASETS_TEST_DATA":
            monkeypatch.delenv(name)
    monkeypatch.setenv("AAC_DATASETS_CACHE_DIR", str(tmp_path_factory.mktemp("user-cache")))
    if not request.node.get_closest_marker("live"):
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_ENDPOINT", raising=False)
        proxy_exceptions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        monkeypatch.setenv("no_proxy", f"127.0.0.1,{proxy_exceptions}".rstrip(","))
        monkeypatch.setenv("AAC_DATASETS_BACKOFF", "0.01")
        monkeypatch.setenv("AAC_DATASETS_MIRROR", request.getfixturevalue("mirror").url)


@pytest.fixture
def mirror():
    with Mirror() as server:
        yield server


@pytest.fixture
def publish(mirror, tmp_path_factory, monkeypatch):
    publisher = Publisher(mirror, tmp_path_factory.mktemp("manifests"))
    monkeypatch.setenv("AAC_DATASETS_MANIFESTS", str(publisher.manifests))
    return publisher


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data root"


@pytest.fixture
def real_root(shared, root):
    """All the real metadata, and no audio."""
    return copy_metadata(shared / "data", root)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, which is faster than `run_command`."""

    def run(*arguments):
        capsys.readouterr()
        # Without pytest's handlers, so that logs reach stderr as they do for users.
        with mock.patch.object(
            logging.getLogger("aac_datasets"), "hasHandlers", return_value=False
        ):
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as exit:
                status = exit.code
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


@pytest.fixture
def emulated_device(caplog):
    """The device of `tests/support/emulated_device.py`. During the test, `auto` selects it."""
    import torch

    if torch.cuda.is_available():
        pytest.skip("torch has one accelerator per process, and here it is CUDA")
    from tests.support.emulated_device import enable_emulated_device

    with enable_emulated_device() as device:
        yield device
    # The job goes on after a comparison that could not run, which would hide that from the test.
    assert not [r for r in caplog.get_records("call") if "CPU failed" in r.getMessage()]


@pytest.fixture
def accelerator(request):
    """A CUDA device if there is one, else the emulated device."""
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return request.getfixturevalue("emulated_device")


def _get_device(request):
    import torch

    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.gpu)])
def each_device(request):
    """The CPU, and then `accelerator`."""
    return _get_device(request)


@pytest.fixture(params=["cpu", pytest.param("cuda_device", marks=pytest.mark.gpu)])
def each_real_device(request):
    """The CPU, and then `cuda_device`. For tests that are too slow on the emulated device."""
    return _get_device(request)


@pytest.fixture
def cuda_device():
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else pytest.skip("needs a GPU")


@pytest.fixture
def small_disk(tmp_path):
    """A separate tmpfs, and a function that sets its size in kB."""
    directory = tmp_path / "disk"
    directory.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")

    def resize(kilobytes):
        subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", directory], check=True)

    yield directory, resize
    subprocess.run(["umount", "--lazy", directory], check=True)

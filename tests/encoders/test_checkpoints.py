import argparse
import collections
import datetime
import fractions
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from aac_datasets.base.errors import DataError, MissingDataError
from aac_datasets.encoders.audioset import MEL_MATRIX_KEY
from aac_datasets.encoders.checkpoints import read_tensors, validate_state_dict
from aac_datasets.encoders.convnext import ConvNeXtEncoder
from tests.support.golden import create_convnext_state

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Scheduler:
    def __init__(self):
        self.rates = np.linspace(0, 1, 5)


class History(list):
    pass


class CodeOnLoad:
    """Creates the file `path` if it is unpickled unsafely."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def create_small_state():
    grid = torch.arange(24.0).view(4, 6)
    return collections.OrderedDict(
        weight=torch.nn.Parameter(grid / 7),
        transposed=grid.T,
        part=grid[1:3, 2:5],
        count=torch.tensor(3),
        mask=grid > 5,
        half=grid.half(),
        bfloat=grid.bfloat16(),
        empty=torch.empty(0),
    )


def create_training_state():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    return {
        "iteration": 75_000,
        "sampler": {"indexes": np.arange(9), "state": np.random.RandomState(0), "x": np.float32(1)},
        "optimizer": optimizer.state_dict(),
        "scheduler": Scheduler(),
        "layer": layer,
        "others": [argparse.Namespace(a=1), History([1]), {1, 2}, b"\xff", torch.float16],
        "more": [collections.defaultdict(list, a=[1]), collections.deque([1]), Scheduler],
        "still more": [datetime.date(2023, 1, 1), fractions.Fraction(1, 3)],
    }


def save_checkpoint(content, path, zipped=True, **options):
    torch.save(content, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, dict(expected), rtol=0, atol=0)


@FORMATS
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("level", ["model", "state_dict", None])
def test_read_tensors_ignores_other_objects(tmp_path, zipped, protocol, level):
    content = create_training_state() | (
        {level: create_small_state()} if level else create_small_state()
    )
    path = save_checkpoint(content, tmp_path / "a.pth", zipped, pickle_protocol=protocol)
    assert_equal(read_tensors(path), create_small_state())


def test_read_tensors_detects_safetensors_by_content(tmp_path):
    state = {
        name: tensor.detach().contiguous().clone() for name, tensor in create_small_state().items()
    }
    save_file(state, tmp_path / "a.pth")
    assert_equal(read_tensors(tmp_path / "a.pth"), state)


@FORMATS
def test_read_tensors_loads_gpu_tensors_on_cpu(tmp_path, zipped, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = save_checkpoint({"model": create_small_state()}, tmp_path / "a.pth", zipped)
    assert b"cuda:3" in path.read_bytes()
    assert_equal(read_tensors(path), create_small_state())


@FORMATS
def test_read_tensors_never_runs_pickled_code(tmp_path, zipped):
    marker = tmp_path / "ran"
    path = save_checkpoint(
        {"model": create_small_state(), "extra": CodeOnLoad(marker)}, tmp_path / "a.pth", zipped
    )
    assert_equal(read_tensors(path), create_small_state())
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()  # confirms that the payload works


@pytest.mark.parametrize("container", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("kept_fraction", [0, 0.3, 0.99])
def test_read_tensors_rejects_truncated_file(tmp_path, container, kept_fraction):
    path, state = tmp_path / "cut.pth", {"weight": torch.ones(2000)}
    save_file(state, path) if container == "safetensors" else save_checkpoint(
        state, path, container == "zip"
    )
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(DataError, match=r"cut\.pth is damaged"):
        read_tensors(path)


def test_read_tensors_rejects_other_files(tmp_path):
    with pytest.raises(MissingDataError, match="no weights file"):
        read_tensors(tmp_path / "absent.pth")
    (tmp_path / "page.pth").write_text("<!DOCTYPE html><title>Not found</title>")
    with pytest.raises(DataError, match="neither a torch checkpoint"):
        read_tensors(tmp_path / "page.pth")
    with pytest.raises(DataError, match="state_dict"):
        read_tensors(save_checkpoint(torch.nn.Linear(2, 2), tmp_path / "module.pth"))


@pytest.mark.parametrize("prefix", ["", "module.", "preprocessor.encoder."])
@pytest.mark.parametrize("scale", ["gamma", "scale_layer"])
def test_load_network_accepts_prefix_and_layer_scale_alias(prefix, scale):
    state = {
        prefix + key.replace("gamma", scale): value
        for key, value in create_convnext_state().items()
    }
    actual = ConvNeXtEncoder.load_network(state, "test").state_dict()
    del actual["bn0.num_batches_tracked"]
    assert len(actual) == 190 - 3
    assert all(tensor.is_set_to(create_convnext_state()[name]) for name, tensor in actual.items())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("stages.2.8.gamma", None, "missing: 'stages.2.8.gamma'"),
        ("head_audioset.bias", None, "missing: 'head_audioset.bias'"),
        ("downsample_layers.0.0.weight", None, "no tensor named"),
        ("ema.downsample_layers.0.0.weight", torch.ones(1), "2 encoders"),
        ("stages.2.9.gamma", torch.ones(384), "unexpected: 'stages.2.9.gamma'"),
        ("stages.0.0.scale_layer", torch.ones(96), "unexpected: 'stages.0.0.scale_layer'"),
        ("bn0.weight", torch.ones(64), "wrong shape: 'bn0.weight'"),
        (MEL_MATRIX_KEY, torch.ones(513, 64), "wrong shape"),
        ("norm.bias", torch.full((768,), torch.nan), "not finite floats: 'norm.bias'"),
        ("norm.bias", torch.ones(768, dtype=torch.int8), "not finite floats: 'norm.bias'"),
    ],
)
def test_load_network_rejects_invalid_state(key, value, message):
    state = {k: v for k, v in (create_convnext_state() | {key: value}).items() if v is not None}
    with pytest.raises(DataError, match=f"my.pth is not a checkpoint.*{message}"):
        ConvNeXtEncoder.load_network(state, "my.pth")


def test_validate_state_dict_checks_only_names_and_shapes_without_check_finite():
    expected, diverged = {"weight": torch.ones(2)}, {"weight": torch.full((2,), torch.nan)}
    validate_state_dict(diverged, expected, "a.pth", "Retry.", check_finite=False)
    with pytest.raises(DataError, match=r"^a.pth \(missing: 'weight'; unexpected: 'bias'\). Retry"):
        validate_state_dict(
            {"bias": torch.ones(2)}, expected, "a.pth", "Retry.", check_finite=False
        )

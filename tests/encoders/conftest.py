import pytest

from aac_datasets.encoders import load_encoder
from tests.support.golden import create_cnn14_state, write_convnext_checkpoint


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return write_convnext_checkpoint(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def convnext(weights):
    return load_encoder(weights=weights, device="cpu")


@pytest.fixture(scope="package")
def cnn14():
    return load_encoder("cnn14", weights=create_cnn14_state(), device="cpu")


@pytest.fixture(params=["convnext", "cnn14"])
def audioset_encoder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def untiled_layout(monkeypatch):
    """Use the GPU layout on the CPU: one tile per batch, and rounded row counts."""
    monkeypatch.setattr("aac_datasets.backends.packed.should_tile", lambda device: False)

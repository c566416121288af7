import pytest

from tests.support.retrieval import train_retriever


@pytest.fixture(scope="package")
def workspace(tmp_path_factory):
    """A directory with `train.csv`, `val.csv`, `test.csv`, the text model `bert` and `run`."""
    directory = tmp_path_factory.mktemp("retrieval")
    train_retriever(directory, "run")
    return directory

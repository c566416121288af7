from pathlib import Path

from aac_datasets.cache import EmbeddingCache
from tests.support.captioner import publish_captioners, write_run


def prepare(request):
    publish_captioners(request.getfixturevalue("publish"), request.getfixturevalue("tmp_path"))
    write_run(Path("runs/clotho"), EmbeddingCache("data/embeddings/convnext").encoder)

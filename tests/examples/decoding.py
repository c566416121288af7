from pathlib import Path

from aac_datasets.encoders import load_encoder
from tests.support.captioner import write_run


def prepare(request):
    for seed, name in enumerate(["clotho", "tuned"]):
        write_run(Path("runs", name), load_encoder("logmel").identity, seed=seed)

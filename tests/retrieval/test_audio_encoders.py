from pathlib import Path

import pytest

from aac_datasets import train
from aac_datasets.encoders import load_encoder
from aac_datasets.retrieval import Retriever
from tests.support.caption_corpus import write_clips
from tests.support.retrieval import RETRIEVAL_SETTINGS
from tests.support.speech_corpus import write_whisper
from tests.support.text_models import save_text_model

pytest.importorskip("transformers")
WHISPER = "hf:whisper,pool=4"


@pytest.fixture
def train_run(tmp_path, monkeypatch):
    """A function that trains a retriever on tones, in a new working directory."""
    monkeypatch.chdir(tmp_path)
    write_whisper(tmp_path / "whisper")
    save_text_model(tmp_path / "bert", ["a", "low", "high", "tone"])
    tables = {role: write_clips(Path(f"{role}.csv"), 4) for role in ("train", "val")}
    common = RETRIEVAL_SETTINGS | {"text_model": str(tmp_path / "bert"), "members": 1, "epochs": 6}

    def train_retriever(out, settings=None, **options):
        return train(
            out, "retrieval", **tables, settings=common | (settings or {}), **options
        ).folder

    return train_retriever


def find_best_clips(retriever):
    return {hit.file_name for hit in retriever.search("val.csv", "a high tone", top_k=2)}


def test_retriever_searches_with_fused_encoders(train_run):
    run = train_run("run", encoder=f"logmel + {WHISPER}")
    Path("whisper").rename("moved")
    Path("embeddings").rename("unused")
    retriever = Retriever.load(run)
    assert retriever.encoder_identity.dim == 224 + 32
    assert find_best_clips(retriever) == {"val-1.wav", "val-3.wav"}
    assert Retriever.load(run, encoder="logmel + hf:moved,pool=4").encoder.identity.parts


def test_retriever_searches_with_its_tuned_encoder(train_run):
    settings = {"unfrozen_stages": 1, "encoder_rate": 1e-4, "epochs": 20, "min_snr_db": None}
    run = train_run("run", settings, encoder=WHISPER)
    retriever = Retriever.load(run)
    assert find_best_clips(retriever) == {"val-1.wav", "val-3.wav"}
    assert (
        retriever.encoder.identity == retriever.encoder_identity != load_encoder(WHISPER).identity
    )

"""`caption --similarity`, with a retrieval run and with a CLAP model."""

import json
from pathlib import Path

import pytest

from aac_datasets.cache import ensure_embedded
from aac_datasets.encoders import load_encoder
from aac_datasets.retrieval import Retriever
from tests.support.caption_corpus import write_clips, write_feature_clips
from tests.support.captioner import write_run
from tests.support.hub_encoders import write_clap
from tests.support.retrieval import SOUNDS, train_retriever


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_ranked_by_similarity(cli, spec, name):
    """Compare the command's candidates with the similarities that the retriever itself gives."""
    options = "--model run --num-candidates 3 --json --set similarity_weight=1e7".split()
    records = json.loads(cli("caption", spec, "--similarity", name, *options).stdout)
    retriever = Retriever.load(name)
    assert len(records) == 2
    for record in records:
        [clip] = ensure_embedded(record["file_name"], encoder=retriever.encoder, root=".")
        texts = [candidate["caption"] for candidate in record["candidates"]]
        expected = (
            retriever.embed_texts(texts) @ retriever.embed_frames([clip.read(0)])[0]
        ).tolist()
        similarities = [candidate["similarity"] for candidate in record["candidates"]]
        assert similarities == pytest.approx(expected, abs=1e-4)
        assert similarities == sorted(similarities, reverse=True)
        assert len(similarities) == 3


def test_caption_command_reranks_by_retrieval_run(cli, tmp_path):
    train_retriever(tmp_path, "retriever", epochs=1)
    write_run(Path("run"), Retriever.load("retriever").encoder_identity, words=" ".join(SOUNDS))
    write_feature_clips(tmp_path / "clips.csv", 2, len(SOUNDS))
    assert_ranked_by_similarity(cli, "clips.csv", "retriever")


def test_caption_command_reranks_by_clap(cli, tmp_path):
    write_clips(tmp_path / "clips.csv", 2)
    write_run(Path("run"), load_encoder("logmel").identity)
    write_clap(tmp_path / "clap")
    name = f"hf:{tmp_path / 'clap'}"
    assert_ranked_by_similarity(cli, "clips.csv", name)
    refused = cli(
        "caption", "clips.csv", "--model", "run", "--similarity", name, "--decoding", "beam"
    )
    assert "similarity has no effect with the decoding beam" in refused.stderr

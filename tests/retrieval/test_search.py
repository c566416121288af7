import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from aac_datasets import AacDatasetsError, Retriever
from aac_datasets.cache import embed
from aac_datasets.retrieval.vectors import select_top
from tests.support.caption_corpus import write_clips
from tests.support.hub_encoders import write_clap
from tests.support.retrieval import train_retriever


@pytest.fixture
def library(workspace, tmp_path):
    return shutil.copytree(workspace / "test", tmp_path / "library")


@pytest.fixture
def retriever(workspace, tmp_path):
    return Retriever.load(workspace / "run", root=tmp_path, index_directory=tmp_path / "index")


def get_scores(retriever, spec, **options):
    return {
        hit.file_name: hit.score for hit in retriever.search(spec, "dog and rain", 99, **options)
    }


def count_embedded_clips(retriever, spec):
    model = retriever.model
    with mock.patch.object(model, "embed_clips", wraps=model.embed_clips) as embed_clips:
        retriever.index(spec)
    return sum(len(call.args[0]) for call in embed_clips.call_args_list)


def test_search_command_prints_best_first(workspace, library, cli):
    arguments = "search", "--model", workspace / "run", library, "--query", "bell and car"
    hits = json.loads(cli(*arguments, "--top-k", 3, "--json").stdout)
    assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
    assert (len(hits), hits[0]["file_name"]) == (3, "bell-car-0.npy")
    (library / "broken.npy").write_bytes(b"no array")
    result = cli(*arguments)
    assert result.stdout.splitlines()[0] == f"{hits[0]['score']:.4f}\tbell-car-0.npy"
    assert result.returncode == 1
    assert "broken.npy" in result.stderr


def test_index_embeds_only_changed_and_added_files(retriever, library):
    assert [count_embedded_clips(retriever, library) for _ in range(2)] == [15, 0]
    before = get_scores(retriever, library)
    for name in ("a.npy", "b.npy"):
        shutil.copy(library / "car-door-0.npy", library / name)
    (library / "dog-bell-0.npy").unlink()
    # The same size and modification time, with other content.
    path, status = library / "dog-rain-0.npy", (library / "dog-rain-0.npy").stat()
    np.save(path, np.load(path)[:, ::-1])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert count_embedded_clips(retriever, library) == 3
    after = get_scores(retriever, library)
    assert after.pop(path.name) < before.pop(path.name) - 0.2
    del before["dog-bell-0.npy"]
    expected = before | dict.fromkeys(("a.npy", "b.npy"), before["car-door-0.npy"])
    assert after == pytest.approx(expected, abs=1e-5)


def test_index_is_shared_by_spellings_of_path(retriever, library, monkeypatch):
    monkeypatch.chdir(library.parent)
    specs = library, "library", "library/../library/"
    assert [count_embedded_clips(retriever, spec) for spec in specs] == [15, 0, 0]


@pytest.mark.parametrize("scale", [1e19, 1e30])
def test_search_reports_clip_whose_features_overflow(workspace, retriever, library, cli, scale):
    frames = np.load(library / "dog-rain-0.npy") * scale
    np.save(library / "huge.npy", frames)
    arguments = "--model", workspace / "run", library, "--query", "dog", "--top-k", 99, "--json"
    for _ in range(2):  # the second search reads the stored index
        result = cli("search", *arguments)
        scores = [hit["score"] for hit in json.loads(result.stdout)]
        assert (result.returncode, len(scores), np.isfinite(scores).all()) == (1, 15, True)
        assert "huge.npy has features so large" in result.stderr
    with pytest.raises(AacDatasetsError, match="clip at index 1 has features so large"):
        retriever.embed_frames([frames / scale, frames])


def test_run_without_stored_tokenizer_gives_same_scores(workspace, retriever, library, tmp_path):
    run = shutil.copytree(workspace / "run", tmp_path / "run")
    (run / "query_tokenizer.json").unlink()
    other = Retriever.load(run, index_directory=tmp_path / "index")
    models = [each.model.network.text_encoder.model for each in (retriever, other)]
    assert [type(model).__name__ for model in models] == ["Bert", "BertModel"]
    assert get_scores(other, library) == pytest.approx(get_scores(retriever, library), abs=1e-5)
    assert other.model.digest == retriever.model.digest


def test_index_is_not_shared_with_retrained_run(workspace, retriever, library, tmp_path):
    retriever.index(library)
    other_run = train_retriever(workspace, tmp_path / "run", epochs=1).folder
    other = Retriever.load(other_run, index_directory=tmp_path / "index")
    assert count_embedded_clips(other, library) == 15


def test_index_is_rebuilt_if_truncated(retriever, library, tmp_path):
    expected = get_scores(retriever, library)
    (path,) = (tmp_path / "index").iterdir()
    os.truncate(path, path.stat().st_size - 10)
    assert get_scores(retriever, library) == pytest.approx(expected, abs=1e-5)


def test_search_succeeds_if_index_cannot_be_stored(retriever, library, tmp_path, caplog):
    (tmp_path / "index").touch()
    assert len(get_scores(retriever, library)) == 15
    assert "The index cannot be stored" in caplog.text


def test_index_raises_for_unreadable_clip_after_storing_others(retriever, library):
    (library / "broken.npy").write_bytes(b"no array")
    with pytest.raises(AacDatasetsError, match=r"1 clip.* cannot be read.*broken.npy"):
        retriever.index(library)
    (library / "broken.npy").unlink()
    assert count_embedded_clips(retriever, library) == 0


def test_index_reads_cache_without_files(retriever, library, tmp_path):
    table = tmp_path / "clips.csv"
    table.write_text("file_name\nlibrary/dog-rain-0.npy\nlibrary/car-door-0.npy\n")
    expected = get_scores(retriever, table)
    embed(table, root=tmp_path, encoder="precomputed")
    shutil.rmtree(library)
    assert get_scores(retriever, table) == pytest.approx(expected, abs=1e-5)


def test_score_is_similarity_minus_soft_maximum_over_bank(retriever, library):
    (hit,) = retriever.search(library, "dog and rain", 1)
    vector = retriever.embed_frames([np.load(hit.path)])[0]
    offset = 0.2 * (retriever.model.bank @ vector / 0.2).exp().mean().log()
    expected = retriever.embed_texts(["dog and rain"])[0] @ vector - offset
    assert (vector.norm().item(), hit.score) == pytest.approx((1, expected.item()), abs=1e-5)


@pytest.mark.parametrize(("query", "top_k"), [(" ", 1), (["dog"], 1), ("caf\udce9", 1), ("dog", 0)])
def test_search_rejects_invalid_arguments(retriever, library, query, top_k):
    with pytest.raises(AacDatasetsError, match=r"^(query|top_k) is"):
        retriever.search(library, query, top_k)


def test_select_top_orders_ties():
    scores = np.array([1, 2, 2, np.nan, 2], np.float32)
    assert select_top(scores, 2) == [1, 2]
    assert select_top(scores, 9, last=[1]) == [2, 4, 1, 0, 3]


def test_clap_searches_and_evaluates_without_training(tmp_path, cli):
    write_clap(tmp_path / "clap")
    name, table = f"hf:{tmp_path / 'clap'}", write_clips(tmp_path / "clips.csv", 3)
    retriever = Retriever.load(name, device="cpu")
    hits = retriever.search(table, "a low tone")
    frames = torch.cat([retriever.encoder.embed_file(hit.path) for hit in hits])
    expected = torch.cosine_similarity(frames, retriever.embed_texts(["a low tone"]))
    assert [hit.score for hit in hits] == pytest.approx(expected.tolist(), abs=1e-4)
    scores = json.loads(cli("evaluate", name, "--references", table, "--json").stdout)
    assert (scores["queries"], scores["recall_at_5"]) == (3, 1)

"""FENSE, with tiny random models in the published format, or with another real sentence model."""

import json
import sys

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from aac_datasets.base.errors import DownloadError, UsageError
from aac_datasets.base.manifests import RemoteFile, load_manifest
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.metrics import Scorer, write_candidates
from aac_datasets.metrics.fense import ErrorDetector
from tests.support.fense import DETECTOR_URL, install_fake_fense_models

MINILM_ID = "sentence-transformers/all-MiniLM-L6-v2"
REFERENCES = [["A dog barks.", "A puppy is yapping"], ["Rain falls"], ["A bell rings", "Ding", "x"]]
CANDIDATES = ["A hound howls!", "rain falls", "A hound howls!"]


@pytest.fixture
def detector(publish, tmp_path):
    return install_fake_fense_models(publish, tmp_path / "bert")


def compute_error_probability(network, directory, text):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(directory)(text)["input_ids"]
    hidden = network["encoder"](torch.tensor([[*ids[:-1][:63], ids[-1]]])).last_hidden_state
    return network["clf"](hidden[0, 0])[5].sigmoid().item()


def test_error_detector_strips_punctuation_and_truncates_to_64_tokens(detector, tmp_path):
    remote = RemoteFile.from_entry(load_manifest("metrics")["error_detector"])
    texts = {"A dog's bark!": "a dogs bark", "a b c d " * 40: "a b c d " * 40, "": "", "b": "b"}
    actual = ErrorDetector(remote, torch.device("cpu"))(list(texts))
    expected = [
        compute_error_probability(detector, tmp_path / "bert", text) for text in texts.values()
    ]
    np.testing.assert_allclose(
        torch.tensor(actual).logit(), torch.tensor(expected).logit(), atol=0.01
    )


def test_fense_penalizes_clips_with_fluency_errors(detector, tmp_path, mirror):
    candidates = [
        f"{a} {b}" for a in ("dog", "rain", "a", "z9") for b in ("x", "barks", "and", "q")
    ]
    references = [REFERENCES[n % 3] for n in range(len(candidates))]
    state = torch.get_rng_state()
    scores = Scorer(references, ["fense", "fer", "sbert_sim"]).score(candidates)
    assert torch.equal(torch.get_rng_state(), state)  # a seeded training run is unaffected

    flags = np.array(
        [compute_error_probability(detector, tmp_path / "bert", c) > 0.9 for c in candidates]
    )
    assert 0 < flags.sum() < len(flags)
    assert scores.per_clip["fer"].tolist() == flags.tolist()
    expected = scores.per_clip["sbert_sim"] * np.where(flags, 0.1, 1)
    np.testing.assert_allclose(scores.per_clip["fense"], expected)
    assert scores.models["sbert_sim"] == str(tmp_path / "bert")

    mirror.requests.clear()
    scorer = Scorer(references, "fense")
    assert scorer.corpus_scores(candidates) == {"fense": scores.corpus["fense"]}
    subset = scorer.score_candidates([[candidates[5]], [candidates[1]]], clips=[5, 1])
    np.testing.assert_allclose(subset["fense"][:, 0], expected[[5, 1]], atol=1e-5)
    assert mirror.requests == []


def test_sentence_model_option_reports_custom_metric(hub_model, cli, tmp_path):
    from sentence_transformers import SentenceTransformer

    names, path, references = "abc", tmp_path / "captions.csv", tmp_path / "references.csv"
    write_candidates(path, names, CANDIDATES)
    rows = [f"{name},{text}\n" for name, ts in zip(names, REFERENCES, strict=True) for text in ts]
    references.write_text("file_name,caption\n" + "".join(rows))
    command = [
        "evaluate",
        path,
        "--references",
        references,
        "--sentence-model",
        hub_model(MINILM_ID),
    ]
    assert "custom_sbert_sim" in cli(*command, "--metrics", "sbert_sim").stderr
    result = json.loads(cli(*command, "--metrics", "custom_sbert_sim", "--json").stdout)

    model = SentenceTransformer(str(resolve_model_directory(MINILM_ID)), device="cpu")
    cosines = [
        model.similarity(model.encode(c.strip("!")), model.encode([t.strip(".") for t in texts]))
        for c, texts in zip(CANDIDATES, REFERENCES, strict=True)
    ]
    expected = np.mean([values.mean().item() for values in cosines])
    assert result["custom_sbert_sim"] == pytest.approx(expected, abs=1e-5)
    assert result["models"] == {"custom_sbert_sim": MINILM_ID}
    assert "sbert_sim" not in result


def test_fense_on_accelerator_equals_cpu(detector, accelerator):
    cpu, gpu = (
        Scorer(REFERENCES, ["fense", "fer"], device=device) for device in ("cpu", str(accelerator))
    )
    assert gpu.corpus_scores(CANDIDATES) == pytest.approx(cpu.corpus_scores(CANDIDATES), abs=1e-5)


def test_error_detector_rejects_wrong_checksum(detector, mirror):
    mirror.add(DETECTOR_URL, b"something else")
    with pytest.raises(DownloadError, match=r"(?s)wrong checksum.*on another machine"):
        Scorer(REFERENCES, "fer")


def test_fense_reports_unavailable_model(publish, tmp_path):
    install_fake_fense_models(publish, tmp_path / "bert", sentence_model="nobody/nothing")
    with pytest.raises(DownloadError, match="nobody/nothing"):
        Scorer(REFERENCES, ["cider_d", "fense"])


def test_fense_reports_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UsageError, match="extra `fense`"):
        Scorer(REFERENCES, "fense")


@pytest.mark.live
def test_fense_published_models_equal_golden_scores(golden):
    scores = Scorer(golden.references, ["sbert_sim", "fer", "fense"]).score(
        golden.get_texts("candidate")
    )
    for metric, values in scores.per_clip.items():
        np.testing.assert_allclose(values, golden.get_scores(metric), atol=1e-4)


def test_fense_creates_no_float64_tensor(detector):
    """Apple's MPS device has no float64."""
    dtypes = set()

    class DtypeRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                dtypes.add(result.dtype)
            return result

    scorer = Scorer(REFERENCES, "fense")
    with DtypeRecorder():
        scorer.corpus_scores(CANDIDATES)
    assert {dtype for dtype in dtypes if dtype.is_floating_point} == {torch.float32}

"""Feature extraction, against fastText, scikit-learn, librosa and transformers."""

import gzip
from pathlib import Path

import librosa
import numpy as np
import pytest
import soundfile
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.speech.emotion.data import load_recording
from aac_datasets.speech.emotion.feature_spec import parse_feature
from aac_datasets.speech.emotion.features import FeatureExtractor
from aac_datasets.speech.emotion.text_features import TfidfModel, read_fasttext
from tests.speech.emotion.dense import to_dense

# Trained by fastText 0.9.2 on one sentence, with 3 dimensions, 50 buckets and n-grams of 1 to 4.
FASTTEXT_MODEL = Path(__file__).with_name("fasttext.bin")
EXPECTED_VECTORS = {
    "la": [-0.0307863, 0.0322115, -0.0240796],
    "colère": [-0.0027245, 0.0087702, 0.0009369],
    "inouï": [0.0002976, 0.0019979, -0.0004807],
    "日本": [0.00015, 0.0013097, -0.0003031],
}
VEC = "4 2\nPaix 9 9\npaix 1 2 \nColère 3 4\n, 5 6\n"


@pytest.fixture
def extract(write_file):
    default_transcript = write_file("a.txt", "0.1\t0.7\tPaix, bof, colère\n0.8\t1\tla paix\n")

    def extract_features(
        name, target="arousal", audio=None, transcript=default_transcript, language=None, root=None
    ):
        recording = load_recording(audio, transcript)
        extractor = FeatureExtractor([recording], torch.device("cpu"), language, None, root)
        return extractor.extract(parse_feature(name).sources[0], target).features[0]

    return extract_features


def test_control_marks_speech(extract):
    assert to_dense(extract("speaking"))[:, 0].tolist() == [0, 1, 1, 1, 1, 1, 1, 0, 1, 1, 0]


def test_lexicon_returns_target_value(extract, write_file):
    path = write_file(
        "a+b.tsv", 'word\tvalence\tarousal\n"\t5\t5\npaix\t8\t2\nColère\t1\t7\nnull\t3\t3'
    )
    arousal, valence = (extract(f"lexicon:{path}", target) for target in ("arousal", "valence"))
    assert to_dense(arousal)[:, 0].tolist() == [0, 2, 2, 0, 0, 7, 7, 0, 0, 2, 0]
    assert valence.vectors[:, 0].tolist() == [8, 0, 1, 0, 8]


def test_fasttext_reads_vec_files(extract, write_file, tmp_path):
    (tmp_path / "v.vec.gz").write_bytes(gzip.compress(VEC.encode()))
    for path in (write_file("v.vec", VEC), tmp_path / "v.vec.gz"):
        vectors = extract(f"fasttext:{path}").vectors
        assert vectors.tolist() == [[1, 2], [0, 0], [3, 4], [0, 0], [1, 2]]


def test_fasttext_model_matches_reference():
    vectors, dim = read_fasttext(FASTTEXT_MODEL, set(EXPECTED_VECTORS))
    assert dim == 3
    for word, expected in EXPECTED_VECTORS.items():
        np.testing.assert_allclose(vectors[word], expected, atol=1e-7)


@pytest.mark.parametrize(
    "content",
    [
        *(FASTTEXT_MODEL.read_bytes()[:length] for length in (0, 30, 120, 400)),
        gzip.compress(FASTTEXT_MODEL.read_bytes(), mtime=0),
        gzip.compress(VEC.encode(), mtime=0)[:-12],
        b"3 2\npaix 1 2\n",
        b"1 2\npaix 1\n",
    ],
    ids=len,
)
def test_fasttext_rejects_damaged_file(tmp_path, content):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(DataError, match="cannot be read as fastText"):
        read_fasttext(tmp_path / "v", {"paix"})


def test_tfidf_matches_scikit_learn():
    texts = ["a rose is a rose", "the rose", "it is"]
    vectorizer = TfidfVectorizer(token_pattern=r"\b\w+\b")
    matrix, columns = vectorizer.fit_transform(texts), vectorizer.vocabulary_
    expected = [
        matrix[index, columns[word]] for index, text in enumerate(texts) for word in text.split()
    ]
    values, counts = TfidfModel.fit(texts).transform(texts)
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-6)
    assert counts == [5, 2, 2]
    (common,), (unseen,) = TfidfModel.fit(texts).transform(["rose tulip"])[0]
    assert unseen / common == pytest.approx((np.log(4) + 1) / (np.log(4 / 3) + 1))


def test_logmel_matches_librosa_on_long_recording(extract, tmp_path):
    samples = np.random.default_rng(0).normal(0, np.linspace(0.01, 0.2, 70 * 16_000))
    soundfile.write(tmp_path / "a.wav", samples, 16_000, "FLOAT")
    options = {"n_fft": 400, "hop_length": 160, "n_mels": 40, "pad_mode": "reflect"}
    frames = 10 * np.log10(librosa.feature.melspectrogram(y=samples, sr=16_000, **options).T)
    actual = to_dense(extract("logmel", audio=tmp_path / "a.wav", root=tmp_path / "root"))
    np.testing.assert_allclose(actual[1:-1], frames[5:6995].reshape(-1, 10, 40).mean(1), atol=1e-3)


def test_text_encoder_matches_bert_and_caches_per_token(extract, hub_model, write_file, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    from aac_datasets.fetch.hub import resolve_model_directory

    name = hub_model("google-bert/bert-base-multilingual-cased")
    labels = write_file("b.txt", "0\t30\tC'est une catastrophe épouvantable !\n40\t41\tOui\n")
    actual = extract(f"text:{name}", transcript=labels, root=tmp_path / "root")
    tokenizer, model = (
        k.from_pretrained(resolve_model_directory(name)) for k in (AutoTokenizer, AutoModel)
    )
    expected = []
    for text in ("cest une catastrophe épouvantable", "oui"):
        outputs = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
        expected.append(torch.cat(outputs.hidden_states[-4:], 2)[0, 1:-1].detach())
    np.testing.assert_allclose(actual.vectors, torch.cat(expected), atol=1e-4)
    assert actual.vectors.shape[1] == 3072
    assert actual.indices[[0, 299, 300, 400]].tolist() == [
        0,
        len(expected[0]) - 1,
        -1,
        len(expected[0]),
    ]
    stored_bytes = sum(path.stat().st_size for path in (tmp_path / "root").rglob("*.h5"))
    assert actual.vectors.nbytes < stored_bytes < to_dense(actual).nbytes / 10


def write_tiny_model(directory, config):
    """Save a model with random weights and a token per letter. Return its feature name."""
    from tokenizers import Tokenizer, models, processors
    from transformers import AutoModel, PreTrainedTokenizerFast

    letters = ["<s>", "</s>", "?", *"abcdefghijklmnopqrstuvwxyz"]
    ids = {letter: index for index, letter in enumerate(letters)}
    tokenizer = Tokenizer(models.BPE(ids, [], unk_token="?"))
    tokenizer.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    AutoModel.from_config(config).save_pretrained(directory)
    return f"text:{directory}"


def test_text_encoder_uses_language_and_chunks_long_utterances(extract, tmp_path):
    from transformers import XLMConfig

    sizes = {"vocab_size": 30, "emb_dim": 8, "n_layers": 4, "n_heads": 2}
    languages = {"n_langs": 2, "lang2id": {"en": 0, "fr": 1}}
    name = write_tiny_model(
        tmp_path / "xlm", XLMConfig(**sizes, **languages, max_position_embeddings=10)
    )
    with pytest.raises(UsageError, match="--language, as one of: en, fr"):
        extract(name)
    english, french = (extract(name, language=c, root=tmp_path).vectors for c in ("en", "fr"))
    assert english.shape == (len("paix bof colère" + "la paix"), 32)
    assert not np.allclose(english, french)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "roberta", "flaubert"])
def test_text_encoder_supports_other_architectures(extract, tmp_path, kind):
    from transformers import AutoConfig

    sizes = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
    name = write_tiny_model(tmp_path / kind, AutoConfig.for_model(kind, vocab_size=30, **sizes))
    assert extract(name).vectors.shape == (22, 32)
    for path in (tmp_path / kind).glob("tokenizer*"):
        path.unlink()
    with pytest.raises(DataError, match="tokenizer"):
        extract(name)

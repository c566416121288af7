import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aac_datasets.encoders.bert import Bert
from aac_datasets.encoders.sentence import SentenceEncoder
from tests.support.text_models import save_text_model

TEXTS = ["rain falls on a roof", "a dog", "wind " * 400, "a dog"]


@pytest.fixture(scope="module")
def model_name(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text-model"))


def test_embed_equals_mean_of_each_text_alone(model_name):
    encoder = SentenceEncoder(model_name)
    for text, vector in zip(TEXTS, encoder.embed_texts(TEXTS), strict=True):
        inputs = encoder.tokenizer(text, truncation=True, max_length=510, return_tensors="pt")
        expected = encoder.model(**inputs).last_hidden_state[0].mean(0)
        torch.testing.assert_close(vector, expected / expected.norm())


@pytest.mark.parametrize(
    ("tuned_layers", "expected"),
    [(1, {"encoder.layer.1"}), (3, {"embeddings", "encoder.layer.0", "encoder.layer.1"})],
)
def test_sentence_encoder_tunes_top_layers(model_name, tuned_layers, expected):
    encoder = SentenceEncoder(model_name, tuned_layers).train()
    encoder(encoder.tokenize(TEXTS[:2])).square().sum().backward()
    names = [name for name, p in encoder.model.named_parameters() if p.grad is not None]
    assert {name[:15] if "layer." in name else name.partition(".")[0] for name in names} == expected
    assert encoder.model.encoder.layer[0].training == (tuned_layers == 3)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_weights(directory, convert):
    tensors = load_file(directory / "model.safetensors")
    converted = dict(convert(name, tensor.clone()) for name, tensor in tensors.items())
    save_file(converted, directory / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("edit", "is_own_model"),
    [
        (lambda d: None, True),
        (lambda d: update_json(d / "config.json", layer_norm_eps=0.1), True),
        (lambda d: update_json(d / "tokenizer_config.json", do_lower_case=False), True),
        (lambda d: update_json(d / "tokenizer_config.json", truncation_side="left"), True),
        (lambda d: rewrite_weights(d, lambda k, v: (f"bert.{k}", v.half())), True),
        (lambda d: update_json(d / "config.json", hidden_act="relu"), False),
        (lambda d: update_json(d / "config.json", is_decoder=True), False),
        (lambda d: update_json(d / "tokenizer_config.json", split_special_tokens=True), False),
        (
            lambda d: rewrite_weights(d, lambda k, v: (k.replace("Norm.bias", "Norm.beta"), v)),
            False,
        ),
    ],
)
def test_load_for_inference_equals_transformers(model_name, tmp_path, edit, is_own_model):
    directory, path = shutil.copytree(model_name, tmp_path / "model"), tmp_path / "tokenizer.json"
    # A new model's biases are 0 and its norms' weights 1, which would hide their omission.
    rewrite_weights(directory, lambda k, v: (k, v + torch.arange(v.shape[-1]).sin() / 5))
    edit(directory)
    expected = SentenceEncoder(str(directory))
    expected.export_tokenizer(path)
    actual = SentenceEncoder.load_for_inference(str(directory), 0, path, expected.compute_hash())
    assert isinstance(actual.model, Bert) == is_own_model
    texts = [*TEXTS, "", "Élan [MASK] 雨", "rain " * 100 + "dog " * 100]
    assert actual.tokenize(texts) == expected.tokenize(texts)
    torch.testing.assert_close(actual.embed_texts(texts), expected.embed_texts(texts))


def test_load_for_inference_checks_hash_and_ignores_damaged_tokenizer(model_name, tmp_path):
    encoder, path = SentenceEncoder(model_name), tmp_path / "tokenizer.json"
    encoder.export_tokenizer(path)
    assert SentenceEncoder.load_for_inference(model_name, 0, path, "another hash") is None
    path.write_text(path.read_text()[:-9])
    loaded = SentenceEncoder.load_for_inference(model_name, 0, path, encoder.compute_hash())
    assert loaded.tokenize(TEXTS) == encoder.tokenize(TEXTS)

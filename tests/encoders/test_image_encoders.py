import pytest
import torch
import transformers
from safetensors.torch import load_file

from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.encoders import load_encoder
from aac_datasets.fetch.hub import resolve_model_directory
from tests.support.images import make_image, write_clip, write_resnet

PHOTO = make_image(0, size=(75, 50))


@pytest.fixture
def photo_path(tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def compute_pixels(directory):
    processor = transformers.CLIPImageProcessorPil.from_pretrained(directory)
    return processor(PHOTO, return_tensors="pt").pixel_values


def test_clip_encoder_equals_transformers(tmp_path, photo_path):
    directory, texts = write_clip(tmp_path / "clip"), ["dog", "a longer text"]
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(texts, padding=True)
    inputs = {name: torch.tensor(tokens[name]) for name in ("input_ids", "attention_mask")}
    model = transformers.CLIPModel.from_pretrained(directory)
    expected = model(**inputs, pixel_values=compute_pixels(directory))
    encoder = load_encoder(f"hf:{directory}", device="cpu")
    for actual, embeddings in (
        (encoder.embed_file(photo_path), expected.image_embeds),
        (encoder.embed_texts(texts), expected.text_embeds),
    ):
        assert torch.allclose(torch.nn.functional.normalize(actual), embeddings, atol=1e-3)
    with pytest.raises(UsageError, match="exceeds the 77 tokens"):
        encoder.embed_texts(["dog", "x" * 100])


def test_clip_encoder_refuses_texts_without_tokenizer(tmp_path):
    for path in write_clip(tmp_path).glob("tokenizer*"):
        path.unlink()
    with pytest.raises(DataError, match="tokenizer"):
        load_encoder(f"hf:{tmp_path}", device="cpu").embed_texts(["dog"])


def test_resnet_encoder_equals_transformers(tmp_path, photo_path):
    directory = write_resnet(tmp_path / "resnet")
    expected = transformers.ResNetModel.from_pretrained(directory)(compute_pixels(directory))
    encoder = load_encoder(f"hf:{directory}", device="cpu")
    grid, pooled = (each.embed_file(photo_path) for each in (encoder, encoder.pooled(49)))
    assert torch.allclose(grid.view(4, 4, 16), expected[0][0].permute(1, 2, 0), atol=1e-2)
    assert torch.allclose(pooled, expected.pooler_output.view(1, 16), atol=1e-3)


def test_timm_resnet_feeds_its_own_classifier(hub_model, shared):
    name = hub_model("timm/resnet18.a1_in1k")
    weights = load_file(resolve_model_directory(name) / "model.safetensors")
    directory = shared / "data/vision/flickr8k"
    lines = (directory / "Flickr8k.token.txt").read_text().splitlines()
    names = [line.partition("#")[0] for line in lines if " dog " in line]
    encoder = load_encoder(f"hf:{name},pool=49", device="cpu")
    paths = [
        directory / "Flicker8k_Dataset" / n for n in dict.fromkeys(names) if names.count(n) == 5
    ]
    features = torch.cat([encoder.embed_file(path) for path in paths[:8]])
    classes = (features @ weights["fc.weight"].T + weights["fc.bias"]).argmax(1)
    assert ((classes >= 151) & (classes <= 268)).sum() >= 6  # ImageNet's dog breeds

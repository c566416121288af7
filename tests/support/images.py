"""Synthetic photographs with captions, Flickr8k's archives of them, and tiny image models."""

import io
import json

import numpy as np
from PIL import Image

from aac_datasets.base.tables import write_csv
from tests.support.archives import make_zip

COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
SIZES = (("train", 24), ("dev", 6), ("test", 9))


def make_image(seed, color=(128, 128, 128), size=(48, 40)):
    """Return a smooth random texture around `color`, of (width, height) `size`."""
    pixels = np.random.default_rng(seed).normal(color, 25, (6, 6, 3)).clip(0, 255)
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="JPEG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def iter_photographs(sizes=SIZES):
    """Yield (split, file name, JPEG bytes, captions). Two of the three captions name the color."""
    for split_index, (split, count) in enumerate(sizes):
        for index in range(count):
            name = list(COLORS)[index % len(COLORS)]
            content = encode_image(make_image([split_index, index], COLORS[name]))
            captions = [f"A {name} wall .", f"Something {name} .", "A wall ."]
            yield split, f"{split}{index}.jpg", content, captions


def write_image_corpus(directory, sizes=SIZES):
    """Write a directory of images and a CSV for each (split, image count). Return the CSVs."""
    rows = {split: [] for split, _ in sizes}
    for split, name, content, captions in iter_photographs(sizes):
        (directory / split).mkdir(parents=True, exist_ok=True)
        (directory / split / name).write_bytes(content)
        rows[split] += [(f"{split}/{name}", caption) for caption in captions]
    for split, split_rows in rows.items():
        write_csv(directory / f"{split}.csv", ("file_name", "caption"), split_rows)
    return {split: directory / f"{split}.csv" for split in rows}


def publish_flickr8k_images(publisher, sizes=SIZES):
    """Publish both zips, with the resource forks and the unlisted entries of the real ones."""
    images = {"Flicker8k_Dataset/unlisted.jpg": encode_image(make_image(0))}
    texts = {"Flickr8k.token.txt": "unlisted.jpg.1#0\tNo image has this name .\n"}
    texts |= {f"Flickr_8k.{split}Images.txt": "" for split, _ in sizes}
    for split, name, content, captions in iter_photographs(sizes):
        images[f"Flicker8k_Dataset/{name}"] = content
        texts[f"Flickr_8k.{split}Images.txt"] += f"{name}\n"
        texts["Flickr8k.token.txt"] += "".join(f"{name}#{n}\t{c}\n" for n, c in enumerate(captions))
    for corpus, suffix, members in (
        ("flickr8k_images", ".zip", images),
        ("flickr8k", ".txt", texts),
    ):
        paths = (path.rpartition("/") for path in members)
        forks = {f"__MACOSX/{parent}{slash}._{name}": b"\0\5\26\7" for parent, slash, name in paths}
        publisher.file(corpus, suffix, make_zip(members | forks))


def write_clip(directory):
    """Save a CLIP model with random weights, a byte-level vocabulary and a 32-pixel input."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{c}</w>" for c in alphabet), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": 16, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    token_ids = {"bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    config = transformers.CLIPConfig(
        text_config=sizes | token_ids | {"vocab_size": len(tokens)},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        projection_dim=8,
    )
    _save_random_model(transformers.CLIPModel, config, directory)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocabulary, []).save_pretrained(directory)
    return directory


def write_resnet(directory):
    """Save a ResNet with random weights, which maps 32 pixels a side to a 4x4 grid of 16."""
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    _save_random_model(transformers.ResNetForImageClassification, config, directory)
    return directory


def _save_random_model(model_class, config, directory):
    import torch

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model_class(config).save_pretrained(directory)
    preprocessing = {"size": 32, "crop_size": 32, "image_mean": [0.4, 0.5, 0.6]}
    preprocessing["image_std"] = [0.3, 0.25, 0.2]
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessing))

"""Frozen image encoders: the vision tower of a CLIP model, and the trunk of a ResNet."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from aac_datasets.backends.inference import optimize_for_inference
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.transformers_io import (
    load_pretrained,
    read_model_config,
    translate_loading_errors,
)

_TEXT_BATCH_SIZE = 256
_TIMM_RESNET_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
IMAGE_MODEL_TYPES = ("clip", "resnet", *_TIMM_RESNET_DEPTHS)
# Applied in order, they turn the tensor names of timm into those of transformers.
_TIMM_RENAMES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
    r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


class ImageEncoder(Encoder):
    """Scales an image by its short side, and runs `network` on its central square.

    Args:
        name: `hf:` and the model's Hub id or directory.
        dim: Number of values per frame.
        network: Its weights identify the encoder.
        preprocessing: `short_side` and `size` in pixels, and each channel's `mean` and `std`.
        device: The device that `encode` runs on.
    """

    architecture: str

    def __init__(
        self,
        name: str,
        dim: int,
        network: nn.Module,
        preprocessing: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        super().__init__(
            name,
            dim,
            weights=network.state_dict(),
            settings=preprocessing,
            architecture=self.architecture,
            device=device,
        )
        self._crop_sizes = preprocessing["short_side"], preprocessing["size"]
        self._mean, self._std = (
            255 * torch.tensor(preprocessing[key], device=self.device) for key in ("mean", "std")
        )
        self._network = optimize_for_inference(network, self.device)

    def load(self, path: Path) -> Tensor:
        """Return the uint8 pixels, of shape (size, size, 3)."""
        from aac_datasets.images import crop_center, read_image  # audio jobs need no Pillow

        return torch.from_numpy(np.array(crop_center(read_image(path), *self._crop_sizes)))

    def _run_network(self, images: Sequence[Tensor]) -> Any:
        pixels = (torch.stack(list(images)) - self._mean) / self._std
        return self._network(pixel_values=pixels.permute(0, 3, 1, 2))  # channels-last in memory


class ClipImageEncoder(ImageEncoder):
    """One frame per image, in the space that a CLIP model shares with `embed_texts`.

    Attributes:
        total_parameter_count: Of both towers.
    """

    architecture = "clip"

    def __init__(self, name: str, directory: Path, device: torch.device) -> None:
        from transformers import AutoTokenizer, CLIPModel

        model = load_pretrained(CLIPModel, str(directory))
        with translate_loading_errors(directory):
            self._tokenizer = AutoTokenizer.from_pretrained(directory)
            preprocessing = _read_preprocessing(directory, model.config.vision_config.image_size)
        self._text_model, self._text_projection = model.text_model, model.text_projection
        self._max_tokens = model.config.text_config.max_position_embeddings
        network = _ClipVisionTower(model.vision_model, model.visual_projection)
        super().__init__(name, model.config.projection_dim, network, preprocessing, device)
        self.total_parameter_count = sum(parameter.numel() for parameter in model.parameters())

    def encode(self, images: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(self._run_network(images).unsqueeze(1))

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the (texts, dim) embeddings, computed on the CPU."""
        if 2 * len(self._tokenizer) < self._text_model.config.vocab_size:
            # Without its files, transformers builds a tokenizer that has only the special tokens.
            raise DataError(
                f"{self.identity.name} lacks its tokenizer.json. Save the tokenizer too."
            )
        embeddings = []
        for start in range(0, len(texts), _TEXT_BATCH_SIZE):
            batch = list(texts[start : start + _TEXT_BATCH_SIZE])
            tokens = self._tokenizer(batch, padding=True, return_tensors="pt", verbose=False)
            if tokens.input_ids.shape[1] > self._max_tokens:
                raise UsageError(
                    f"{batch[int(tokens.attention_mask.sum(1).argmax())][:80]!r} exceeds the "
                    f"{self._max_tokens} tokens that {self.identity.name} takes. Shorten it."
                )
            pooled = self._text_model(tokens.input_ids, tokens.attention_mask).pooler_output
            embeddings.append(self._text_projection(pooled))
        return torch.cat(embeddings)


class _ClipVisionTower(nn.Module):
    def __init__(self, transformer: nn.Module, projection: nn.Module) -> None:
        super().__init__()
        self.transformer, self.projection = transformer, projection

    def forward(self, pixel_values: Tensor) -> Any:
        return self.projection(self.transformer(pixel_values=pixel_values).pooler_output)


class ResNetEncoder(ImageEncoder):
    """A frame for each cell of the last feature map, row by row: 7x7 for 224 pixels a side."""

    architecture = "resnet"
    batch_size = 8  # at 16, the allocator maps and unmaps every activation of a ResNet-50

    def encode(self, images: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(self._run_network(images).last_hidden_state.flatten(2).mT)


def load_image_encoder(directory: Path, name: str, device: torch.device) -> ImageEncoder:
    """Load the model in `directory`, whose type is one of `IMAGE_MODEL_TYPES`, as `name`."""
    from transformers import ResNetModel

    config = read_model_config(directory, "config.json")
    if config.get("model_type") == "clip":
        return ClipImageEncoder(name, directory, device)
    if config.get("model_type") == "resnet":
        model = load_pretrained(ResNetModel, str(directory))
        with translate_loading_errors(directory):
            preprocessing = _read_preprocessing(directory)
    else:
        with translate_loading_errors(directory):
            model, preprocessing = _load_timm_resnet(directory, config)
    return ResNetEncoder(name, model.config.hidden_sizes[-1], model, preprocessing, device)


def _read_preprocessing(directory: Path, size: int | None = None) -> dict[str, Any]:
    """Read the image processor's settings. `size` is the model's input size, if it is fixed."""
    if (directory / "preprocessor_config.json").exists():
        config = read_model_config(directory, "preprocessor_config.json")
    else:
        config = read_model_config(directory, "processor_config.json")["image_processor"]
    short_side = config["size"]
    if isinstance(short_side, dict):
        short_side = short_side.get("shortest_edge") or short_side["height"]
    sizes = {"short_side": short_side, "size": size or short_side}
    return sizes | {"mean": config["image_mean"], "std": config["image_std"]}


def _load_timm_resnet(directory: Path, config: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Load the weights into the same network of transformers, since timm needs torchvision."""
    from transformers import ResNetConfig, ResNetModel

    dim, settings = config["num_features"], config["pretrained_cfg"]
    architecture = ResNetConfig(
        depths=_TIMM_RESNET_DEPTHS[config["architecture"]],
        hidden_sizes=[dim // 8, dim // 4, dim // 2, dim],
        layer_type="basic" if dim == 512 else "bottleneck",
    )
    tensors = {}
    for key, tensor in load_file(directory / "model.safetensors").items():
        for pattern, replacement in _TIMM_RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if not key.startswith("fc."):
            tensors[key] = tensor
    model = ResNetModel(architecture)
    model.load_state_dict(tensors)
    size = settings["input_size"][-1]
    return model, {
        "short_side": size,
        "size": size,
        "mean": settings["mean"],
        "std": settings["std"],
    }

"""Loads an `hf:` encoder, with the class that its model type needs."""

from fnmatch import fnmatchcase

import torch

from aac_datasets.base.environment import check_extra_installed, expand_path
from aac_datasets.base.errors import UsageError
from aac_datasets.base.manifests import load_manifest
from aac_datasets.encoders.ast import AstEncoder
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.clap import ClapEncoder
from aac_datasets.encoders.identity import UNKNOWN
from aac_datasets.encoders.images import IMAGE_MODEL_TYPES, load_image_encoder
from aac_datasets.encoders.network import NetworkEncoder
from aac_datasets.encoders.transformers_io import read_model_config
from aac_datasets.encoders.wav2vec2 import Wav2Vec2Encoder
from aac_datasets.encoders.whisper import WhisperEncoder
from aac_datasets.fetch.hub import resolve_model_directory

HUB_PREFIX = "hf:"
_CLAP_TYPES = ("clap", "clap_audio_model")
_TYPES_WITHOUT_OPTIONS = {"audio-spectrogram-transformer": AstEncoder} | dict.fromkeys(
    ("wav2vec2", "hubert", "wavlm"), Wav2Vec2Encoder
)


def load_hub_encoder(
    model: str, device: torch.device, frames: str = "audio", window_seconds: int = 0
) -> Encoder:
    """Load a Whisper, wav2vec 2.0, HuBERT, WavLM, AST, CLAP, CLIP or ResNet model.

    Args:
        model: A Hub id or a directory.
        device: The device that computes.
        frames: `audio`; `all` for Whisper and CLAP; `joint` for CLAP.
        window_seconds: The length to which Whisper's window is shortened, or 0.
    """
    check_extra_installed("transformers", f"The encoder {HUB_PREFIX}{model}", "transformers")
    directory = resolve_model_directory(model)
    if directory == expand_path(model):  # an absolute path reloads from any working directory
        name, training_data = f"{HUB_PREFIX}{directory.resolve()}", UNKNOWN
    else:
        name, training_data = HUB_PREFIX + model, get_training_data(model)
    name += f",frames={frames}" * (frames != "audio")
    name += f",window={window_seconds}" * bool(window_seconds)
    config = read_model_config(directory, "config.json")
    model_type = config.get("model_type") or config.get("architecture")  # the latter is timm's
    if model_type in IMAGE_MODEL_TYPES:
        if frames != "audio" or window_seconds:
            raise UsageError(f"{model} encodes images, so its only option is pool=N.")
        return load_image_encoder(directory, name, device)
    _validate_options(model, model_type, frames, window_seconds)
    encoder: NetworkEncoder
    if model_type == "whisper":
        options = {"all_frames": frames == "all", "training_data": training_data}
        encoder = WhisperEncoder.from_directory(directory, name, device, window_seconds, **options)
    elif model_type in _CLAP_TYPES:
        encoder = ClapEncoder(directory, name, device, training_data, frames)
    else:
        encoder = _TYPES_WITHOUT_OPTIONS[str(model_type)](directory, name, device, training_data)
    encoder.model_directory = directory
    return encoder


def _validate_options(model: str, model_type: object, frames: str, window_seconds: int) -> None:
    if model_type not in ("whisper", *_CLAP_TYPES, *_TYPES_WITHOUT_OPTIONS):
        raise UsageError(
            f"{model} is a model of type {model_type!r}. hf: takes Whisper, wav2vec 2.0, HuBERT, "
            "WavLM, AST and CLAP models, and for images CLIP and ResNets; for another, "
            "subclass Encoder (see docs/encoders.md)."
        )
    if frames == "joint" and model_type not in _CLAP_TYPES:
        raise UsageError(f"frames=joint is for CLAP. {model} has no joint vectors.")
    if window_seconds and model_type != "whisper":
        raise UsageError(f"window={window_seconds} is for Whisper. Leave it out for {model}.")
    if frames == "all" and model_type in _TYPES_WITHOUT_OPTIONS:
        raise UsageError(f"frames=all is for Whisper and CLAP. Leave it out for {model}.")


def get_training_data(model_id: str) -> str:
    """Return the label of a Hub model's pretraining data. The Hub ignores the case of an id."""
    labels = load_manifest("encoders").get("hub", {})
    matches = (
        label for pattern, label in labels.items() if fnmatchcase(model_id.lower(), pattern.lower())
    )
    return next(matches, UNKNOWN)

"""LAION's CLAP (Wu et al., 2023): its audio frames, and its joint audio and text vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from aac_datasets.backends.device import exact_float32, resolve_device
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.encoders.network import NetworkEncoder, group_layers_into_stages
from aac_datasets.encoders.transformers_io import (
    load_pretrained,
    read_model_config,
    read_preprocessor_config,
    translate_loading_errors,
)
from aac_datasets.features import MelConfig, MelFilters, log_mel
from aac_datasets.fetch.hub import resolve_model_directory

_PREPROCESSOR_DEFAULTS = {
    "sampling_rate": 48_000,
    "fft_window_size": 1024,
    "hop_length": 480,
    "feature_size": 64,
    "frequency_min": 0,
    "frequency_max": 14_000,
    "max_length_s": 10,
    "padding": "repeatpad",
    "truncation": "fusion",
}
# The configuration values that change the frames without changing a tensor's name or shape.
_IDENTITY_SETTINGS = """hidden_act layer_norm_eps patch_stride projection_hidden_act
spec_size""".split()
_FUSION_CHANNEL_COUNT = 4
_TEXTS_PER_BATCH = 128


class ClapEncoder(NetworkEncoder):
    """The audio branch. Each window of 10 s is encoded alone, and a shorter one is repeated.

    Args:
        directory: The model, as `save_pretrained` writes it.
        name: The encoder's name.
        device: The device that computes.
        training_data: Label of the pretraining data.
        frames: `audio` gives the last layer's mean over frequency, for the frames that cover the
            audio: 32 in a full window. `all` also gives those of the repetitions. `joint` gives
            the joint vector of each window, with the fraction of the window that is audio as its
            norm; see `pool_joint_vectors`.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        device: torch.device,
        training_data: str,
        frames: str = "audio",
    ) -> None:
        from transformers import ClapAudioModelWithProjection

        stored = read_preprocessor_config(directory)
        preprocessor: dict[str, Any] = {
            key: stored.get(key, default) for key, default in _PREPROCESSOR_DEFAULTS.items()
        }
        network = load_pretrained(ClapAudioModelWithProjection, str(directory))
        config, swin = network.config, network.audio_model.audio_encoder
        for stage, resolution in zip(swin.layers, swin.input_resolutions, strict=True):
            for block in stage.blocks:  # else the first call would modify the layer's attributes
                block.set_shift_and_window_size(resolution)
        self._frames, self._padding = frames, preprocessor["padding"]
        self._channel_count = _FUSION_CHANNEL_COUNT if config.enable_fusion else 1
        self._is_marked_longer = preprocessor["truncation"] == "fusion"
        self._mel = MelConfig(
            *(preprocessor[key] for key in ("sampling_rate", "fft_window_size", "hop_length")),
            *(preprocessor[key] for key in ("feature_size", "frequency_min", "frequency_max")),
        )
        self.sample_rate = self._mel.sample_rate
        self.padded_samples = round(preprocessor["max_length_s"] * self.sample_rate)
        is_joint = frames == "joint"
        self.window_frames = 1 if is_joint else swin.input_resolutions[-1][1] * swin.freq_ratio
        self.frame_samples = self.padded_samples // self.window_frames
        settings = {key: getattr(config, key) for key in _IDENTITY_SETTINGS}
        super().__init__(
            network,
            name,
            config.projection_dim if is_joint else swin.num_features,
            settings=settings | preprocessor | {"frames": frames},
            training_data=training_data,
            architecture="clap",
            device=device,
        )
        self._filters = None  # those of `self._mel`, on Slaney's scale
        if preprocessor["truncation"] == "fusion":
            self._filters = MelFilters(_create_htk_filters(self._mel), self.device)

    def encode_with(self, network: Any, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        windows = torch.stack([self._fill_window(clip) for clip in waveforms])
        features = log_mel(windows, self._mel, self._filters)[:, None]
        # The feature extractor of a fusion model marks one clip of each batch as longer, and so
        # every clip that is alone.
        is_longer = features.new_full((len(waveforms), 1), self._is_marked_longer, dtype=torch.bool)
        output = network(features.expand(-1, self._channel_count, -1, -1), is_longer)
        if self._frames == "joint":
            pairs = zip(normalize(output.audio_embeds.float())[:, None], waveforms, strict=True)
            return [vector * (len(clip) / self.padded_samples) for vector, clip in pairs]
        outputs = output.last_hidden_state.mean(2).mT
        if self._frames == "all":
            return list(outputs)
        return self._remove_padding_frames(outputs, waveforms)

    def list_stages(self, network: Any) -> list[list[nn.Module]]:
        swin = network.audio_model.audio_encoder
        head = [swin.norm, network.audio_projection] if self._frames == "joint" else [swin.norm]
        return group_layers_into_stages([swin.batch_norm, swin.patch_embed], swin.layers, head)

    def _fill_window(self, waveform: Tensor) -> Tensor:
        fitting_count = self.padded_samples // len(waveform)
        count = {"repeatpad": fitting_count, "repeat": fitting_count + 1}.get(self._padding, 1)
        repeated = waveform.repeat(max(1, count))[: self.padded_samples]
        return pad(repeated, (0, self.padded_samples - len(repeated)))


def _create_htk_filters(mel: MelConfig) -> Tensor:
    """Return the unnormalized (bins, mels) filter bank on HTK's scale, which fusion models use."""
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(mel.n_fft // 2 + 1, mel.n_mels, mel.f_min, mel.f_max, mel.sample_rate)
    return torch.from_numpy(filters).float()


def pool_joint_vectors(frames: Tensor) -> Tensor:
    """Return a clip's (dim,) unit vector: the mean of its windows, weighted by their durations.

    Args:
        frames: Shape (windows, dim), from the encoder `hf:MODEL,frames=joint`.
    """
    return normalize(frames.sum(0), dim=0)


class ClapTextEncoder:
    """The text branch of a CLAP model.

    Args:
        model: A Hub id or a directory, with the tokenizer.
        device: The device that computes.
    """

    def __init__(self, model: str, device: str | torch.device = "auto") -> None:
        directory, self.device = resolve_model_directory(model), resolve_device(device)
        if (model_type := read_model_config(directory, "config.json").get("model_type")) != "clap":
            raise UsageError(f"{model} is of type {model_type!r}. Give a complete CLAP model.")
        from transformers import AutoTokenizer, ClapTextModelWithProjection

        self.network = load_pretrained(ClapTextModelWithProjection, str(directory)).to(self.device)
        with translate_loading_errors(directory):
            self._tokenizer = AutoTokenizer.from_pretrained(directory)
        # Without its files, transformers builds a tokenizer that maps every text to the same ids.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise DataError(f"{directory} has no tokenizer. Save the model's processor there too.")
        config = self.network.config
        self.dim: int = config.projection_dim
        self._max_tokens = config.max_position_embeddings - config.pad_token_id - 1

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the (texts, dim) unit vectors, on the CPU. A text is truncated to 512 tokens."""
        vectors = torch.empty(len(texts), self.dim)
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))  # less padding
        for start in range(0, len(order), _TEXTS_PER_BATCH):
            indices = order[start : start + _TEXTS_PER_BATCH]
            tokens = self._tokenizer(
                [texts[index] for index in indices],
                padding=True,
                truncation=True,
                max_length=self._max_tokens,
                return_tensors="pt",
            ).to(self.device)
            with torch.no_grad(), exact_float32(self.device):
                output = self.network(tokens["input_ids"], tokens["attention_mask"])
            vectors[indices] = normalize(output.text_embeds).cpu()
        return vectors

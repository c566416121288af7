"""The last hidden layer of a wav2vec 2.0, HuBERT or WavLM model."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.backends.device import copy_to_device
from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.network import NetworkEncoder, group_layers_into_stages
from aac_datasets.encoders.transformers_io import (
    load_pretrained,
    read_model_config,
    read_preprocessor_config,
)
from aac_datasets.nn.packing import bucket_by_length

_MAX_PADDING_RATIO = 0.2  # of a batch of the Transformer
_MODEL_CLASSES = {"wav2vec2": "Wav2Vec2Model", "hubert": "HubertModel", "wavlm": "WavLMModel"}
_TRAINING_ONLY_KEY = "masked_spec_embed"
# The configuration values that change the frames without changing a tensor's name or shape.
_IDENTITY_SETTINGS = """conv_stride do_stable_layer_norm feat_extract_activation feat_extract_norm
hidden_act layer_norm_eps num_attention_heads""".split()


class Wav2Vec2Encoder(NetworkEncoder):
    """Returns a frame every 20 ms. A clip longer than 30 s is computed in windows of 25 s.

    Args:
        directory: The model, as `save_pretrained` writes it.
        name: The encoder's name.
        device: The device that computes.
        training_data: Label of the pretraining data.
    """

    window_frames, context_frames = 1250, 250
    # No `arithmetics`: even in bfloat16, some clips fall below a cosine of 0.999.

    def __init__(
        self, directory: Path, name: str, device: torch.device, training_data: str
    ) -> None:
        import transformers

        model_type = read_model_config(directory, "config.json")["model_type"]
        model_class = getattr(transformers, _MODEL_CLASSES[model_type])
        preprocessor = read_preprocessor_config(directory)
        network = load_pretrained(model_class, str(directory), allow_missing=[_TRAINING_ONLY_KEY])
        config = network.config
        # A batch norm would turn the padding's zeros into values that the next convolution reads.
        # WavLM's attention is quadratic in memory, and pairs a mask with its bias only by a
        # deprecated conversion.
        is_paddable = model_type != "wavlm" and not getattr(config, "conv_pos_batch_norm", False)
        self._max_padding_ratio = _MAX_PADDING_RATIO if is_paddable else 0
        if getattr(config, "add_adapter", False):
            raise UsageError(f"{name} ends in a downsampling adapter. Choose a model without one.")
        self.sample_rate = preprocessor.get("sampling_rate", 16_000)
        self.frame_samples = math.prod(config.conv_stride)
        for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
            self.min_samples = (self.min_samples - 1) * stride + kernel
        self._normalizes = preprocessor.get("do_normalize", True)
        settings = {key: getattr(config, key) for key in _IDENTITY_SETTINGS}
        if model_type == "wavlm":
            settings["max_bucket_distance"] = config.max_bucket_distance
        super().__init__(
            network,
            name,
            config.hidden_size,
            settings=settings | {"do_normalize": self._normalizes},
            training_data=training_data,
            architecture=model_type,
            device=device,
        )

    def encode_with(self, network: Any, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._normalizes:
            waveforms = [layer_norm(clip, clip.shape, eps=1e-7) for clip in waveforms]
        if network is self._state.module:  # customized, so its own `forward` and hooks must run
            return [network(clip[None]).last_hidden_state[0] for clip in waveforms]
        # One clip at a time, because the first layer normalizes over a clip's entire time axis.
        features = [network.feature_extractor(clip[None])[0].T for clip in waveforms]
        lengths = [len(clip) for clip in features]
        projection = network.feature_projection(torch.cat(features))  # a tuple, except in HuBERT
        projected = (projection if isinstance(projection, Tensor) else projection[0]).split(lengths)
        outputs: dict[int, Tensor] = {}
        for bucket in bucket_by_length(lengths, max_padding_ratio=self._max_padding_ratio):
            padded = pad_sequence([projected[index] for index in bucket], batch_first=True)
            is_audio = np.arange(padded.shape[1]) < np.take(lengths, bucket)[:, None]
            mask = None if is_audio.all() else copy_to_device(is_audio, padded.device)
            hidden = network.encoder(padded, attention_mask=mask).last_hidden_state
            for index, frames in zip(bucket, hidden, strict=True):
                outputs[index] = frames[: lengths[index]]
        return [outputs[index] for index in range(len(lengths))]

    def list_stages(self, network: Any) -> list[list[nn.Module]]:
        encoder = network.encoder
        stem = [network.feature_extractor, network.feature_projection, encoder.pos_conv_embed]
        head: list[nn.Module] = []
        (head if network.config.do_stable_layer_norm else stem).append(encoder.layer_norm)
        return group_layers_into_stages(stem, encoder.layers, head)

    def _optimize(self, network: nn.Module) -> Any:
        optimized = super()._optimize(network)
        if self._identity.architecture == "wavlm":  # its attention reads the layers' weights itself
            for name, layer in network.named_modules():
                if isinstance(layer, nn.Linear) and ".attention." in name:
                    optimized.set_submodule(name, copy.deepcopy(layer).to(self.device).float())
        return optimized

    def _select_hashed_weights(self, network: nn.Module) -> Mapping[str, Tensor]:
        weights = network.state_dict()
        weights.pop(_TRAINING_ONLY_KEY, None)
        return weights

"""What ConvNeXt and CNN14 share: their front end, their checkpoint format and AudioSet's tags."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from aac_datasets.acquire.metadata import download_metadata_files
from aac_datasets.backends.device import exact_float32
from aac_datasets.backends.packed import pack_waveforms
from aac_datasets.backends.precision import BFLOAT16, INT8
from aac_datasets.base.environment import PathLike, resolve_root
from aac_datasets.base.errors import DataError, UsageError
from aac_datasets.corpora import AudioLayout, Split
from aac_datasets.corpora.audioset import read_class_names
from aac_datasets.encoders.checkpoints import validate_state_dict
from aac_datasets.encoders.identity import UNKNOWN
from aac_datasets.encoders.logmel import MelEncoder
from aac_datasets.encoders.network import NetworkEncoder
from aac_datasets.features import MelConfig, MelFilters, log_mel, mel_matrix
from aac_datasets.fetch.http import HttpClient
from aac_datasets.nn.packing import bucket_by_length

CLASS_COUNT = 527
MEL_MATRIX_KEY = "logmel_extractor.melW"
TAG_THRESHOLD = 0.3  # as in CoNeTTE
_BATCH_COUNT_SUFFIX = ".num_batches_tracked"
# An FFT replaces the two DFT kernels, and inference does not use the batch counts.
_IGNORED_SUFFIXES = ("stft.conv_real.weight", "stft.conv_imag.weight", _BATCH_COUNT_SUFFIX)


class AudioSetNetwork(nn.Module, ABC):
    """A log-Mel spectrogram, a batch norm over its bands, a 2-D network and a tagging head."""

    def __init__(self, mel: MelConfig) -> None:
        super().__init__()
        self.logmel_extractor = LogMelExtractor(mel)
        self.bn0 = nn.BatchNorm1d(mel.n_mels)

    def forward(self, waveforms: Tensor) -> Tensor:
        """Map (batch, samples) mono audio at 32 kHz to (batch, frames, dim) embeddings."""
        x = self.logmel_extractor(waveforms)  # (batch, time, mels)
        x = self.bn0(x.mT).mT
        return self.forward_features(x[:, None]).mean(3).mT

    def classify(self, frames: Tensor) -> Tensor:
        """Map (..., frames, dim) embeddings to (..., 527) AudioSet logits."""
        return self.forward_head(frames.amax(-2) + frames.mean(-2))

    @abstractmethod
    def forward_features(self, x: Tensor) -> Tensor:
        """Map (batch, 1, time, mels) to (batch, dim, frames, bands)."""

    @abstractmethod
    def list_stages(self) -> list[list[nn.Module]]:
        """Return the modules of each stage of `forward_features`."""

    @abstractmethod
    def forward_head(self, x: Tensor) -> Tensor:
        """Map (..., dim) pooled embeddings to (..., 527) logits."""


class LogMelExtractor(nn.Module):
    """Maps (batch, samples) to (batch, time, mels) decibels, with the (bins, mels) `melW`."""

    melW: Tensor

    def __init__(self, config: MelConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("melW", mel_matrix(config))

    def forward(self, waveforms: Tensor) -> Tensor:
        filters = MelFilters(self.melW.float(), waveforms.device)
        return log_mel(waveforms, self.config, filters).to(self.melW.dtype)


class AudioSetEncoder(NetworkEncoder, MelEncoder):
    """The encoder of an `AudioSetNetwork`.

    Args:
        network: The result of `load_network`.
        device: The device that computes.
        name: A published checkpoint's name. Defaults to `<family>-<weights hash>`.
        training_data: Label of the pretraining data.
    """

    family: str
    architecture: str
    title: str  # in messages
    network_class: Callable[[], AudioSetNetwork]
    marker_key: str  # a tensor name that no other architecture has
    dim: int
    arithmetics = (BFLOAT16, INT8)

    def __init__(
        self,
        network: AudioSetNetwork,
        device: torch.device,
        name: str | None = None,
        training_data: str = UNKNOWN,
    ) -> None:
        super().__init__(
            network,
            self.family,
            self.dim,
            training_data=training_data,
            architecture=self.architecture,
            device=device,
        )
        name = name or self._get_modified_name(self._identity.weights_hash)
        self._identity = replace(self._identity, name=name)

    @classmethod
    def load_network(cls, checkpoint: Mapping[str, Tensor], origin: object) -> AudioSetNetwork:
        """Return the network in float32 and evaluation mode, on the CPU.

        Args:
            checkpoint: Its tensors, whose memory the network may share. Their names may have a
                common prefix, and may call the layer scale `scale_layer`. Tensors outside that
                prefix are ignored.
            origin: Names the checkpoint in errors.

        Raises:
            DataError: If a tensor is missing, unexpected, of the wrong shape or not finite.
        """
        problem = f"{origin} is not a checkpoint of {cls.title}"
        advice = "Give one that is, name its --encoder, or omit --weights for the published one."
        marker = cls.marker_key
        prefixes = [key.removesuffix(marker) for key in checkpoint if key.endswith(marker)]
        if len(prefixes) != 1:
            reason = f"{len(prefixes)} encoders" if prefixes else f"no tensor named {marker!r}"
            raise DataError(f"{problem} (it has {reason}). {advice}")
        state: dict[str, Tensor] = {}
        for key, tensor in checkpoint.items():
            if key.startswith(prefixes[0]) and not key.endswith(_IGNORED_SUFFIXES):
                name = key.removeprefix(prefixes[0]).replace(".scale_layer", ".gamma")
                state[key if name in state else name] = tensor  # a duplicate is unexpected
        state.setdefault(MEL_MATRIX_KEY, mel_matrix(cls.mel))

        with torch.device("meta"):  # skips initialization, and draws no random numbers
            network = cls.network_class()
        expected = network.state_dict()
        counts = {
            name: torch.zeros((), dtype=torch.long)
            for name in expected
            if name.endswith(_BATCH_COUNT_SUFFIX)
        }
        validate_state_dict(state | counts, expected, problem, advice)
        state = {name: tensor.detach().cpu().float().contiguous() for name, tensor in state.items()}
        network.load_state_dict(state | counts, assign=True)
        return network.eval()

    def encode_with(self, network: Any, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        if isinstance(network, _PackedEncoder):
            return network(waveforms)
        if network is self._state.module:  # customized: its hooks see one clip at a time
            return [network(waveform[None])[0] for waveform in waveforms]
        outputs: dict[int, Tensor] = {}
        # Only clips of equal length share a batch, because padding would alter their frames.
        for bucket in bucket_by_length(list(map(len, waveforms)), max_padding_ratio=0):
            frames = network(torch.stack([waveforms[index] for index in bucket]))
            outputs.update(zip(bucket, frames, strict=True))
        return [outputs[index] for index in range(len(waveforms))]

    def list_stages(self, network: Any) -> list[list[nn.Module]]:
        first_stage, *stages = network.list_stages()
        return [[network.bn0, *first_stage], *stages]

    def tags(self, frames: Tensor) -> Tensor:
        if self.pool > 1:
            raise UsageError("AudioSet tags need every frame. Leave ,pool= out of the encoder.")
        network: Any = self._state.module
        if network.training:  # dropout would make the probabilities random
            raise UsageError("AudioSet tags need evaluation mode. Call encoder.network.eval().")
        weight = network.bn0.weight
        with torch.no_grad(), exact_float32(weight.device):
            logits: Tensor = network.classify(frames.to(weight))
        return logits.float().sigmoid().cpu()

    def _optimize(self, network: Any) -> "_PackedEncoder":
        filters = MelFilters(network.logmel_extractor.melW.float().cpu(), self.device)
        return _PackedEncoder(super()._optimize(network), self.mel, filters)

    def _select_hashed_weights(self, network: nn.Module) -> Mapping[str, Tensor]:
        state = network.state_dict()
        weights = {name: state[name] for name in state if not name.endswith(_BATCH_COUNT_SUFFIX)}
        # The standard Mel matrix is not hashed, so its presence and rounding change no identity.
        matrix = weights[MEL_MATRIX_KEY].float().cpu()
        if torch.allclose(matrix, mel_matrix(self.mel), rtol=0, atol=1e-7):
            del weights[MEL_MATRIX_KEY]
        return weights

    def _get_modified_name(self, weights_hash: str) -> str:
        _, comma, options = self._identity.name.partition(",")
        return f"{self.family}-{weights_hash[:12]}{comma}{options}"


class _PackedEncoder:
    """Computes one packed spectrogram for a batch, and runs the packed `network` on it."""

    def __init__(self, network: nn.Module, mel: MelConfig, filters: MelFilters) -> None:
        self.network, self._mel, self._filters = network, mel, filters

    def __call__(self, waveforms: Sequence[Tensor]) -> Sequence[Tensor]:
        signal, layout = pack_waveforms(waveforms, self._mel.hop_length, self._mel.n_fft)
        frames: Sequence[Tensor] = self.network(log_mel(signal, self._mel, self._filters), layout)
        return frames


def tag_names(root: PathLike | None = None) -> list[str]:
    """Return the 527 AudioSet class names, in the order of `Encoder.tags`.

    Args:
        root: The data directory, into which the class list is downloaded once.
    """
    split = Split(
        "audioset", "unbalanced_train", "", resolve_root(root), AudioLayout(with_tags=True)
    )
    file = split.get_file("classes")
    if not file.path.is_file():
        with HttpClient() as client:
            download_metadata_files(client, [file], split.root)
    names = read_class_names(split)
    if sorted(names) != list(range(CLASS_COUNT)):
        raise file.make_error(f"it does not number {CLASS_COUNT} classes")
    return [names[index] for index in range(CLASS_COUNT)]


def named_tags(
    probabilities: Tensor, names: Sequence[str], threshold: float = TAG_THRESHOLD
) -> dict[str, float]:
    """Return the probability of each detected class by name, in descending order.

    Args:
        probabilities: Shape (527,), from `Encoder.tags`.
        names: The result of `tag_names`.
        threshold: Minimum probability. The most probable class is returned even below it.
    """
    count = max(1, int((probabilities >= threshold).sum()))
    values, indices = probabilities.topk(count)
    return {names[i]: value for i, value in zip(indices.tolist(), values.tolist(), strict=True)}

"""The base class of encoders that are defined by a plain `nn.Module`."""

import copy
import logging
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aac_datasets.backends.inference import get_module_structure, optimize_for_inference
from aac_datasets.base.errors import UsageError
from aac_datasets.encoders.base import Encoder
from aac_datasets.encoders.identity import UNKNOWN, EncoderIdentity, hash_tensors

log = logging.getLogger(__name__)


class _NetworkState:
    """An encoder's module and everything derived from it. The encoder's copies share one."""

    def __init__(self, module: nn.Module, weights_hash: str) -> None:
        self.module, self.weights_hash = module, weights_hash
        self.lock = threading.RLock()
        self.optimized: dict[str, Any] = {}  # by arithmetic
        self.original_structure = self.structure = get_module_structure(module)
        # The tensors that `weights_hash` describes. None until the module is exposed to the user.
        self.snapshot: dict[str, Tensor] | None = None

    @property
    def is_customized(self) -> bool:
        """Whether a hook was added, a layer replaced or an attribute of a layer changed."""
        return self.structure != self.original_structure

    def take_snapshot(self) -> None:
        self.structure = get_module_structure(self.module)
        self.snapshot = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}

    def has_changed(self) -> bool:
        """Compare values: version counters miss `.data` writes and batch norm statistics."""
        if self.snapshot is None:
            return False
        tensors = self.module.state_dict()
        return (
            get_module_structure(self.module) != self.structure
            or tensors.keys() != self.snapshot.keys()
            or not all(
                torch.equal(tensors[name].to(saved.device), saved)
                for name, saved in self.snapshot.items()
            )
        )


class NetworkEncoder(Encoder):
    """An encoder whose `network` can be tuned, hooked and moved.

    `encode` normally runs a copy from `optimize_for_inference`. That copy is built on first use,
    so a job that finds every clip cached neither packs nor moves the weights. Once `network` has
    been accessed, each batch and each read of `identity` first checks it for changes:

    - After its tensors change, the copy is rebuilt, and the identity has their hash.
    - While it has hooks or modified layers, the plain module runs. No hash can describe that code,
      so the identity gets a random one, which matches no other cache or model.
    """

    uses_autocast = False
    model_directory: Path | None = None  # of a transformers model

    def __init__(self, network: nn.Module, name: str, dim: int, **options: Any) -> None:
        super().__init__(name, dim, weights=self._select_hashed_weights(network), **options)
        self._state = _NetworkState(network, self._identity.weights_hash)
        self.parameter_count = sum(parameter.numel() for parameter in network.parameters())

    @property
    def network(self) -> nn.Module:
        """The plain module. It starts in evaluation mode, on `device`."""
        state = self._state
        with state.lock:
            if state.snapshot is None:
                state.module.to(self.device)
                state.take_snapshot()
        return state.module

    @property  # type: ignore[misc]
    def identity(self) -> EncoderIdentity:
        weights_hash = self._refresh_state().weights_hash
        if weights_hash == self._identity.weights_hash:
            return self._identity
        name = self._get_modified_name(weights_hash)
        return replace(self._identity, weights_hash=weights_hash, name=name, training_data=UNKNOWN)

    def encode(self, batch: Sequence[Any], /) -> Sequence[Tensor]:
        return self.encode_with(self._get_inference_network(), batch)

    def encode_with(self, network: Any, waveforms: Sequence[Tensor], /) -> Sequence[Tensor]:
        """Compute `encode` with `network`: the fast path, or a plain module for gradients."""
        raise NotImplementedError

    @property
    def has_stages(self) -> bool:
        """Whether `list_stages` names any, so that the encoder can be trained."""
        return bool(self.list_stages(self._state.module))

    def copy_network(self) -> Any:
        """Return an independent copy of the plain module, in evaluation mode, on `device`."""
        with self._state.lock:
            return copy.deepcopy(self._state.module).to(self.device, torch.float32).eval()

    def list_stages(self, network: Any) -> list[list[nn.Module]]:
        """Return the modules of each stage of the plain `network`, from its input to its frames."""
        return []

    def _remove_padding_frames(self, outputs: Tensor, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """Cut each row of the (batch, frames, dim) `outputs` to the frames that cover its audio."""
        counts = [-(-len(waveform) // self.frame_samples) for waveform in waveforms]
        return [frames[:count] for frames, count in zip(outputs, counts, strict=True)]

    def _select_hashed_weights(self, network: nn.Module) -> Mapping[str, Tensor]:
        """Return the tensors of `network` that `identity.weights_hash` covers."""
        return network.state_dict()

    def _get_modified_name(self, weights_hash: str) -> str:
        """Return the encoder's name after its network changed to `weights_hash`."""
        return self._identity.name

    def _optimize(self, network: nn.Module) -> Any:
        """Build the fast path of `network`, which has the same interface."""
        return optimize_for_inference(network, self.device, self.arithmetic)

    def _get_inference_network(self) -> Any:
        """Return the result of `_optimize`, or the plain module if it was customized."""
        with self._state.lock:
            state = self._refresh_state()
            if state.is_customized:
                self._validate_plain_network()
                return state.module
            if self.arithmetic not in state.optimized:
                state.optimized[self.arithmetic] = self._optimize(state.module)
            return state.optimized[self.arithmetic]

    def _refresh_state(self) -> _NetworkState:
        state = self._state
        with state.lock:
            if state.has_changed():
                state.take_snapshot()
                state.optimized.clear()
                if state.is_customized:
                    state.weights_hash = secrets.token_hex(32)
                    log.warning(
                        "The network of %s has hooks or modified layers, so it runs without the "
                        "fast path, and its embeddings match no existing cache or model.",
                        self._identity.name,
                    )
                else:
                    state.weights_hash = hash_tensors(self._select_hashed_weights(state.module))
        return state

    def _validate_plain_network(self) -> None:
        module = self._state.module
        is_training = any(layer.training for layer in module.modules())
        placements = {(parameter.device, parameter.dtype) for parameter in module.parameters()}
        if is_training or placements != {(self.device, torch.float32)}:
            raise UsageError(
                "A network with hooks or modified layers runs as it is. Call "
                f"encoder.network.to('{self.device}', torch.float32).eval() first."
            )


def group_layers_into_stages(
    stem: list[nn.Module], layers: Iterable[nn.Module], head: list[nn.Module]
) -> list[list[nn.Module]]:
    """Return `stem` as the first stage, then a stage per layer. `head` joins the last stage."""
    *stages, last_stage = [stem, *([layer] for layer in layers)]
    return [*stages, last_stage + head]

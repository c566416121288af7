"""FENSE's two models: the sentence encoder and the fluency error detector."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import torch

from aac_datasets.backends.device import exact_float32
from aac_datasets.base.environment import get_cache_directory
from aac_datasets.base.errors import DataError
from aac_datasets.base.manifests import RemoteFile
from aac_datasets.encoders.checkpoints import read_checkpoint
from aac_datasets.encoders.transformers_io import translate_loading_errors
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.fetch.weights import download_weights
from aac_datasets.metrics.bootstrap import FloatArray

_BATCH_SIZE = 128
_DETECTOR_MAX_TOKENS = 64
_PUNCTUATION = re.compile(r"[^\w\s]")


class SentenceModel:
    """A sentence-transformers model. `name` is a Hugging Face id or a directory."""

    def __init__(self, name: str, device: torch.device) -> None:
        directory = resolve_model_directory(name)  # may fail, so it precedes the slow import
        from sentence_transformers import SentenceTransformer

        self.description, self._device = name, device
        with translate_loading_errors(directory):
            self._model = SentenceTransformer(
                str(directory), device=str(device), model_kwargs={"use_kernels": False}
            ).float()

    def __call__(self, texts: Sequence[str]) -> FloatArray:
        """Return the (texts, dim) L2-normalized embeddings of `texts`."""
        return _compute_unique(self._embed, texts, self._device)

    def _embed(self, texts: list[str]) -> FloatArray:
        vectors = self._model.encode(texts, batch_size=_BATCH_SIZE, show_progress_bar=False)
        normalized: FloatArray = vectors / np.linalg.norm(
            vectors.astype(np.float64), axis=1, keepdims=True
        )
        return normalized


class ErrorDetector:
    """BERT with a linear classifier on its first token, from the checkpoint `remote`."""

    def __init__(self, remote: RemoteFile, device: torch.device) -> None:
        path = download_weights(remote, get_cache_directory() / "metrics", "FENSE's error detector")
        from transformers import AutoConfig, AutoModel, AutoTokenizer

        state, metadata = read_checkpoint(path)
        if "clf.weight" not in state or "model_type" not in metadata:
            raise DataError(f"{path} is not a FENSE error detector. Check metrics.toml.")
        state.pop("encoder.embeddings.position_ids", None)  # only old transformers stored it
        directory = resolve_model_directory(metadata["model_type"], weights=False)
        self.description, self._device = f"{path.name} ({remote.checksum})", device
        with translate_loading_errors(path):
            self._tokenizer = AutoTokenizer.from_pretrained(directory)
            encoder = AutoModel.from_config(AutoConfig.from_pretrained(directory))
            classifier = torch.nn.Linear(encoder.config.hidden_size, len(state["clf.weight"]))
            self._network = torch.nn.ModuleDict({"encoder": encoder, "clf": classifier})
            self._network.load_state_dict(state)
        self._network.to(device, torch.float32).eval()

    def __call__(self, texts: Sequence[str]) -> FloatArray:
        """Return the (texts,) probabilities that `texts` have a fluency error."""
        stripped = [_PUNCTUATION.sub("", text.lower()) for text in texts]
        return _compute_unique(self._predict_probabilities, stripped, self._device)

    def _predict_probabilities(self, texts: list[str]) -> FloatArray:
        logits = []
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = self._tokenizer(
                texts[start : start + _BATCH_SIZE],
                padding=True,
                truncation=True,
                max_length=_DETECTOR_MAX_TOKENS,
                return_tensors="pt",
            )
            hidden = self._network["encoder"](**batch.to(self._device)).last_hidden_state
            logits.append(self._network["clf"](hidden[:, 0])[:, -1])  # last class: any error
        return torch.cat(logits).sigmoid().cpu().numpy().astype(np.float64)  # MPS has no float64


def _compute_unique(
    compute: Callable[[list[str]], FloatArray], texts: Sequence[str], device: torch.device
) -> FloatArray:
    """Apply `compute` once per distinct text, in order of length to reduce padding."""
    unique_texts = sorted(dict.fromkeys(texts), key=len)
    rows = {text: row for row, text in enumerate(unique_texts)}
    with torch.inference_mode(), exact_float32(device):
        return compute(unique_texts)[[rows[text] for text in texts]]

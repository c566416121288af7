"""A pretrained sentence model: a Hugging Face text encoder with mean pooling, frozen or tunable."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.backends.device import copy_to_device, exact_float32
from aac_datasets.base.errors import UsageError
from aac_datasets.base.files import write_atomically
from aac_datasets.encoders.bert import is_supported_config, serialize_tokenizer, try_load_bert
from aac_datasets.encoders.identity import hash_tensors
from aac_datasets.encoders.transformers_io import (
    get_max_token_count,
    load_text_model,
    silence_transformers,
)
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.nn.packing import bucket_by_length

DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

TokenIds = Sequence[Sequence[int]]  # of each text, with its special tokens

_MAX_BATCH_TOKENS = 4096


class SentenceEncoder(nn.Module):
    """Maps texts to the mean of their token vectors. It is loaded on the CPU, in evaluation mode.

    Args:
        name: A Hugging Face id or a directory.
        tuned_layers: Number of top Transformer layers that require gradients. A number above
            the model's depth also includes its embeddings. 0 freezes the model.
        loaded: The model and the tokenizer of `name`. By default transformers loads them.

    Attributes:
        dim: Size of a token vector.
        tokenizer: The model's tokenizer.
    """

    def __init__(
        self,
        name: str = DEFAULT_SENTENCE_MODEL,
        tuned_layers: int = 0,
        loaded: tuple[Any, Any] | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.model, self.tokenizer = loaded or load_text_model(name)
        self.dim: int = self.model.config.hidden_size
        self.max_token_count = get_max_token_count(self.model.config, self.tokenizer)
        self._tuned_modules = self._find_tuned_modules(tuned_layers)
        self.model.requires_grad_(False)
        for module in self._tuned_modules:
            module.requires_grad_(True)
        if getattr(self.model, "pooler", None) is not None:  # unused, and possibly random
            self.model.pooler = None
        self.eval()

    @classmethod
    def load_for_inference(
        cls, name: str, tuned_layers: int, tokenizer_path: Path, expected_hash: str
    ) -> Self | None:
        """Load the model, without importing transformers if it is a BERT. It cannot be saved.

        Args:
            name, tuned_layers: As in the constructor.
            tokenizer_path: The argument of an earlier `export_tokenizer`. It may be absent.
            expected_hash: An earlier result of `compute_hash`.

        Returns:
            The encoder, or None if its weights have another hash.
        """
        if loaded := try_load_bert(resolve_model_directory(name), tokenizer_path):
            encoder = cls(name, tuned_layers, loaded)
            if encoder.compute_hash() == expected_hash:
                return encoder
        encoder = cls(name, tuned_layers)
        return encoder if encoder.compute_hash() == expected_hash else None

    def export_tokenizer(self, path: Path) -> None:
        """Write the tokenizer to `path` for `load_for_inference`, if the model is a BERT."""
        if is_supported_config(self.model.config.to_dict()) and (
            text := serialize_tokenizer(self.tokenizer, self.max_token_count)
        ):
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text, "utf-8")

    def _find_tuned_modules(self, tuned_layers: int) -> list[nn.Module]:
        depth = self.model.config.num_hidden_layers
        if tuned_layers == 0 or tuned_layers > depth:
            return [self.model] if tuned_layers else []
        for module in self.model.modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth:
                return list(module)[-tuned_layers:]
        raise UsageError(
            f"{self.name} has no list of {depth} layers, so it cannot be tuned in part. "
            f"Tune 0 layers, or {depth + 1} for the entire model."
        )

    def train(self, mode: bool = True) -> "SentenceEncoder":
        """Enable dropout in the tuned layers only."""
        super().train(False)
        self.training = mode
        for module in self._tuned_modules:
            module.train(mode)
        return self

    @property
    def word_embeddings(self) -> nn.Embedding:
        """The model's first layer, which maps a token id to a vector without context."""
        embeddings: nn.Embedding = self.model.get_input_embeddings()
        return embeddings

    def save(self, directory: Path) -> None:
        """Write the model and its tokenizer to `directory`, which then serves as a `name`."""
        with silence_transformers():
            self.model.save_pretrained(directory)
            self.tokenizer.save_pretrained(directory)

    def compute_hash(self) -> str:
        """Return a digest of the current weights."""
        state: Mapping[str, Any] = self.model.state_dict()
        return hash_tensors(state)[:16]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, truncated to `max_token_count`."""
        if not texts:
            return []
        encoded = self.tokenizer(list(texts), truncation=True, max_length=self.max_token_count)
        return list(encoded["input_ids"])

    def encode_tokens(self, token_ids: TokenIds) -> tuple[Tensor, Tensor]:
        """Return the (texts, longest, dim) token vectors and the (texts, longest) validity mask."""
        rows, device = [torch.tensor(ids) for ids in token_ids], self.model.device
        padded = copy_to_device(pad_sequence(rows, True, self.tokenizer.pad_token_id or 0), device)
        mask = copy_to_device(pad_sequence([torch.ones_like(row) for row in rows], True), device)
        return self.model(input_ids=padded, attention_mask=mask).last_hidden_state, mask.bool()

    def forward(self, token_ids: TokenIds) -> Tensor:
        """Return the (texts, dim) mean token vectors, not normalized. Batches by length."""
        batches = bucket_by_length(list(map(len, token_ids)), _MAX_BATCH_TOKENS)
        means = []
        for batch in batches:
            vectors, mask = self.encode_tokens([token_ids[index] for index in batch])
            means.append((vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        order = torch.tensor([index for batch in batches for index in batch]).argsort()
        return torch.cat(means)[copy_to_device(order, self.model.device)]

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the (texts, dim) unit vectors of one or more `texts`, without gradients."""
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        with torch.no_grad(), exact_float32(self.model.device):
            vectors = nn.functional.normalize(self(self.tokenize(list(rows))), dim=1)
        return vectors[copy_to_device(torch.tensor([rows[text] for text in texts]), vectors.device)]

"""BERT for inference without the transformers library, whose import dominates a short command.

`Bert` and `StoredTokenizer` have the members of transformers' classes that `SentenceEncoder` uses.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional

from aac_datasets.base.errors import DataError
from aac_datasets.encoders.transformers_io import read_model_config

# The values that `Bert` implements. They are also transformers' defaults.
_FIXED_SETTINGS = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "quantization_config": None,
}
_PROBE_TEXTS = ("A dog's bark, 2 times.", " Café  STRASSE 雨の音 🐕\t[SEP] <s>\x00", "a b " * 600)


class Bert(nn.Module):
    """transformers' `BertModel` without its pooler and dropout, with the same tensor names.

    Args:
        config: The content of config.json.
        tensors: The checkpoint's tensors by name. They are not copied if they are float32.
    """

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config = SimpleNamespace(**config)
        tables = {
            name: nn.Embedding(len(weight), weight.shape[1], _weight=weight.float())
            for name in ("word_embeddings", "position_embeddings", "token_type_embeddings")
            for weight in [tensors[f"embeddings.{name}.weight"]]
        }
        with torch.device("meta"):
            self.embeddings = nn.ModuleDict(tables | {"LayerNorm": _create_norm(self.config)})
            layers = (_Layer(self.config) for _ in range(self.config.num_hidden_layers))
            self.encoder = nn.ModuleDict({"layer": nn.ModuleList(layers)})
        self.load_state_dict({k: tensors[k].float() for k in self.state_dict()}, assign=True)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings["word_embeddings"]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> SimpleNamespace:
        """Map (texts, tokens) ids and mask to a (texts, tokens, dim) `last_hidden_state`."""
        embeddings: Any = self.embeddings
        hidden = embeddings.word_embeddings(input_ids) + embeddings.token_type_embeddings.weight[0]
        hidden = hidden + embeddings.position_embeddings.weight[: input_ids.shape[1]]
        hidden, mask = embeddings.LayerNorm(hidden), attention_mask.bool()[:, None, None]
        for layer in self.encoder["layer"].children():
            hidden = layer(hidden, mask)
        return SimpleNamespace(last_hidden_state=hidden)


class _Layer(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        dim, width = config.hidden_size, config.intermediate_size
        self.head_count = config.num_attention_heads
        projections = nn.ModuleDict({n: nn.Linear(dim, dim) for n in ("query", "key", "value")})
        self.attention = nn.ModuleDict({"self": projections, "output": _Output(dim, config)})
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(dim, width)})
        self.output = _Output(width, config)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = (
            projection(hidden).unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for projection in self.attention["self"].children()
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, mask)
        hidden = self.attention["output"](attended.transpose(1, 2).flatten(2), hidden)
        output: Tensor = self.output(functional.gelu(self.intermediate["dense"](hidden)), hidden)
        return output


class _Output(nn.Module):
    def __init__(self, input_dim: int, config: SimpleNamespace) -> None:
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(input_dim, config.hidden_size), _create_norm(config)

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        output: Tensor = self.LayerNorm(self.dense(hidden) + residual)
        return output


def _create_norm(config: SimpleNamespace) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


class StoredTokenizer:
    """A tokenizer of the tokenizers library, parsed from the `text` of `serialize_tokenizer`."""

    pad_token_id = 0  # padding is masked, so any id gives the same vectors

    def __init__(self, text: str) -> None:
        from tokenizers import Tokenizer

        self._backend = Tokenizer.from_str(text)
        self.model_max_length: int = dict(self._backend.truncation or ())["max_length"]

    def __call__(self, texts: Sequence[str], **_: Any) -> dict[str, list[list[int]]]:
        """Return the `input_ids` of `texts`. The truncation is the stored one."""
        return {"input_ids": [encoding.ids for encoding in self._backend.encode_batch(texts)]}


def serialize_tokenizer(tokenizer: Any, max_token_count: int) -> str | None:
    """Return the JSON of transformers' `tokenizer`, or None if `StoredTokenizer` differs from it.

    A model's own tokenizer.json may differ, because transformers overrides parts of it.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    # The call also sets the backend's truncation and padding.
    expected = tokenizer(list(_PROBE_TEXTS), truncation=True, max_length=max_token_count)
    try:
        text: str = tokenizer.backend_tokenizer.to_str()
    except Exception:  # the library raises no subclass; here, for a component written in Python
        return None
    is_equal = StoredTokenizer(text)(_PROBE_TEXTS)["input_ids"] == expected["input_ids"]
    return text if is_equal else None


def is_supported_config(config: Mapping[str, Any]) -> bool:
    """Return whether `Bert` implements the model that `config`, from config.json, describes."""
    return config.get("model_type") == "bert" and all(
        config.get(key, value) == value for key, value in _FIXED_SETTINGS.items()
    )


def try_load_bert(directory: Path, tokenizer_path: Path) -> tuple[Bert, StoredTokenizer] | None:
    """Return the model in `directory` and the tokenizer that `serialize_tokenizer` wrote.

    Return None for another architecture, weights format or tensor naming, and for an absent or
    damaged file. transformers then loads the model, or reports the error.
    """
    try:
        tokenizer = StoredTokenizer(tokenizer_path.read_text("utf-8"))
    except Exception:  # the tokenizers library raises no subclass
        return None
    try:
        if not is_supported_config(config := read_model_config(directory, "config.json")):
            return None
        with safe_open(directory / "model.safetensors", "pt") as file:
            names = file.keys()
            tensors = {name.removeprefix("bert."): file.get_tensor(name) for name in names}
        return Bert(config, tensors), tokenizer
    except (AttributeError, DataError, KeyError, OSError, RuntimeError, SafetensorError):
        return None

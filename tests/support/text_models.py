"""A tiny text model with random weights."""

import string

import torch

_LETTERS = string.ascii_lowercase + string.digits
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def save_text_model(directory, words=(), seed=0):
    """Save a two-layer BERT whose tokens are letters and `words`, and return its directory."""
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = dict.fromkeys([*_SPECIAL_TOKENS, *_LETTERS, *(f"##{x}" for x in _LETTERS), *words])
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        initializer_range=0.2,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        BertModel(config).save_pretrained(directory)
    BertTokenizer({token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    return str(directory)

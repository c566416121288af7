"""Loads models of the transformers library, with strict checks and without its console output."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from aac_datasets.base.environment import check_extra_installed
from aac_datasets.base.errors import DataError, UsageError, format_names
from aac_datasets.fetch.hub import resolve_model_directory

_MAX_TOKEN_COUNT = 512


def load_pretrained(
    model_class: Any, name: str, *, allow_missing: Collection[str] = (), **options: Any
) -> Any:
    """Return the model in float32 and evaluation mode, on the CPU.

    Args:
        model_class: A transformers class with `from_pretrained`, which gets `options`.
        name: A Hub id or a directory.
        allow_missing: Prefixes of the tensor names that may be absent. Any other absence is an
            error, because transformers would initialize that tensor randomly.
    """
    directory = resolve_model_directory(name)
    with translate_loading_errors(directory):
        model, info = model_class.from_pretrained(
            directory,
            use_kernels=False,  # on a GPU, it would download and run compiled code from the Hub
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    missing = sorted(
        key for key in info["missing_keys"] if not key.startswith(tuple(allow_missing))
    )
    if missing:
        raise DataError(
            f"The weights in {directory} lack {format_names(missing)}. Choose another model."
        )
    return model.eval()


def load_text_model(name: str, encoder_only: bool = True) -> tuple[Any, Any]:
    """Return the text model `name`, as `load_pretrained` does, and its tokenizer.

    With `encoder_only`, the decoder of an encoder-decoder model is omitted.
    """
    check_extra_installed("transformers", f"The text model {name}", "transformers")
    from transformers import AutoModel

    model = load_pretrained(AutoModel, name, allow_missing=["pooler"])
    if model.main_input_name != "input_ids":
        raise UsageError(f"{name} is not a text model. For audio, use hf:<model>.")
    if encoder_only and model.config.is_encoder_decoder:
        model = model.get_encoder()
    return model, load_tokenizer(name)


def load_tokenizer(model_name: str) -> Any:
    """Return the tokenizer of the Hub id or directory `model_name`."""
    from transformers import AutoTokenizer

    directory = resolve_model_directory(model_name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(directory)
    except Exception as error:  # includes the ImportError of a tokenizer-specific library
        reason = " ".join(str(error).split())[:300]
        raise DataError(f"The tokenizer of {model_name} cannot be loaded: {reason}") from error
    # Without these files, transformers returns a tokenizer that maps every word to <unk>.
    names = {"tokenizer.json", *tokenizer.vocab_files_names.values()}
    if tokenizer.vocab_files_names and not any((directory / name).is_file() for name in names):
        raise DataError(f"{model_name} has no tokenizer files. Save the tokenizer with the model.")
    return tokenizer


def get_max_token_count(config: Any, tokenizer: Any) -> int:
    """Return the longest sequence that a text model accepts, at most 512 tokens."""
    # RoBERTa's position ids start at 2. XLNet reports -1 for no limit.
    limits = tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0) - 2
    return int(min(limit for limit in (_MAX_TOKEN_COUNT, *limits) if limit > 0))


def read_model_config(directory: Path, file_name: str) -> dict[str, Any]:
    """Parse the JSON file `file_name`, such as config.json, of the model in `directory`."""
    try:
        return dict(json.loads((directory / file_name).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise DataError(
            f"{directory} is not a complete Hugging Face model: its {file_name} cannot be read "
            f"({error}). Give the directory that save_pretrained wrote, or fetch the model again."
        ) from error


def read_preprocessor_config(directory: Path) -> dict[str, Any]:
    """Return the feature extractor's settings, which a saved processor nests in its own file."""
    own_file, processor_file = "preprocessor_config.json", "processor_config.json"
    if not (directory / own_file).exists() and (directory / processor_file).exists():
        settings = read_model_config(directory, processor_file).get("feature_extractor")
        if isinstance(settings, dict):
            return settings
    return read_model_config(directory, own_file)


@contextmanager
def translate_loading_errors(directory: Path) -> Iterator[None]:
    """Turn any error from reading the model in `directory` into a DataError.

    Also silences transformers, and restores the CPU's random state.
    """
    try:
        with silence_transformers(), torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:  # each weights format raises different types
        reason = str(error).strip().partition("\n")[0][:200]
        raise DataError(
            f"The model in {directory} cannot be loaded ({type(error).__name__}: {reason}). "
            "Fetch or save it again."
        ) from error


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable the progress bars and warnings of transformers, such as its unused-tensor report."""
    from transformers.utils import logging

    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()

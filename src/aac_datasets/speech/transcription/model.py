"""A transformers Whisper model with its front end and its tokenizer."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from aac_datasets.audio import Samples
from aac_datasets.backends.linear import replace_linear_layers
from aac_datasets.backends.workload import get_activation_budget, get_inference_chunk_size
from aac_datasets.base.environment import check_extra_installed
from aac_datasets.base.errors import DataError, UsageError, validate_choice
from aac_datasets.encoders.transformers_io import (
    load_pretrained,
    read_model_config,
    silence_transformers,
)
from aac_datasets.encoders.whisper import compute_whisper_features
from aac_datasets.fetch.hub import resolve_model_directory
from aac_datasets.speech.transcription.config import TranscriptionConfig

SAMPLE_RATE, HOP_LENGTH = 16_000, 160
FRAMES_PER_SECOND = 50  # of the encoder's output


class PretrainedWhisper:
    """Loads, configures and saves a Whisper model, and converts its inputs and outputs.

    Args:
        name: A Hub id, or a directory in transformers' format.

    Attributes:
        model: The `WhisperForConditionalGeneration` module.
        generation_config: Holds the ids of the special tokens.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.model, self.processor = _load_model_and_processor(name)
        self.encoder, self.decoder = self.model.model.encoder, self.model.model.decoder
        self.generation_config: Any = self.model.generation_config
        self.eos_id: int = self.processor.tokenizer.eos_token_id

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def window_seconds(self) -> int:
        """The encoder's input length. Shorter audio is padded to it."""
        return int(self.model.config.max_source_positions // FRAMES_PER_SECOND)

    @property
    def trainable_parameter_count(self) -> int:
        return sum(p.numel() for p in self.model.parameters() if p.requires_grad)

    @cached_property
    def language_ids(self) -> dict[str, int]:
        """The token id of each language code. Empty for an English-only model."""
        if not getattr(self.generation_config, "is_multilingual", False):
            return {}
        ids = self.generation_config.lang_to_id
        return {token.strip("<|>"): token_id for token, token_id in ids.items()}

    @property
    def default_language(self) -> str | None:
        """The code of the language that the model was fine-tuned on, if it records one."""
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        # transformers allows "fr", "<|fr|>" and "french".
        name = str(getattr(self.generation_config, "language", None)).lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(name, name)
        return code if code in self.language_ids else None

    def configure(self, config: TranscriptionConfig) -> None:
        """Set the language and the window, and reinitialize or freeze the encoder and decoder.

        Reinitialization uses torch's global generator.
        """
        if self.language_ids:  # fine-tuning does not train language detection
            self.generation_config.language = config.language
            self.generation_config.task = "transcribe"
        # Without training, the model cannot adapt to another window.
        if config.window and config.is_trainable:
            self._shorten_window(config.window)
        for module, component in ((self.encoder, config.encoder), (self.decoder, config.decoder)):
            if component.start == "random":
                module.load_state_dict(type(module)(self.model.config).state_dict())
            module.requires_grad_(not component.frozen)
        self.encoder.embed_positions.requires_grad_(False)  # fixed sinusoids

    def compute_features(self, waveforms: Sequence[Samples | Tensor]) -> Tensor:
        """Convert mono 16 kHz `waveforms` that fit the window to (clips, mels, frames) log-Mels."""
        sample_count = self.window_seconds * SAMPLE_RATE  # resampling may exceed it by one
        clips = [torch.as_tensor(waveform[:sample_count]).to(self.device) for waveform in waveforms]
        features = compute_whisper_features(clips, self.model.config.num_mel_bins)
        return features[:, :, : sample_count // HOP_LENGTH]

    def encode(self, features: Tensor) -> Tensor:
        """Map (clips, mels, frames) `features` to (clips, frames / 2, dim) encoder states."""
        config = self.model.config
        frame_count = config.max_source_positions
        if not torch.is_grad_enabled():
            chunk_size = get_inference_chunk_size(self.device, len(features), frame_count)
            return torch.cat([self._run_encoder(c) for c in torch.split(features, chunk_size)])
        values_per_frame = config.encoder_layers * (8 * config.d_model + 2 * config.encoder_ffn_dim)
        bytes_per_clip = 4 * values_per_frame * frame_count
        chunk_size = max(1, get_activation_budget(self.device) // bytes_per_clip)
        # Gradient checkpointing: only the last chunk keeps its activations.
        *chunks, last_chunk = torch.split(features, chunk_size)
        states = [checkpoint(self._run_encoder, chunk, use_reentrant=False) for chunk in chunks]
        return torch.cat([*states, self._run_encoder(last_chunk)])

    def compute_logits(self, states: Tensor) -> Tensor:
        """Map (..., dim) decoder `states` to (..., vocabulary size)."""
        logits: Tensor = self.model.proj_out(states)
        return logits

    def build_prompt(self, language: str) -> list[int]:
        """Return the token ids that start a transcription in `language`, without timestamps."""
        validate_choice(f"language for {self.name}:", language, self.language_ids or ["en"])
        config = self.generation_config
        prompt = [config.decoder_start_token_id]
        if self.language_ids:
            prompt += [self.language_ids[language], config.task_to_id["transcribe"]]
        return [*prompt, config.no_timestamps_token_id]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each of `texts`, with Whisper's leading space and with EOS."""
        encoded = self.processor.tokenizer(
            [f" {text}" for text in texts],
            add_special_tokens=False,
            split_special_tokens=True,
            verbose=False,
        )
        return [[*token_ids, self.eos_id] for token_ids in encoded["input_ids"]]

    def detokenize(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids`, without special tokens."""
        text_ids = [token_id for token_id in token_ids if token_id < self.eos_id]
        text = self.processor.tokenizer.decode(text_ids, clean_up_tokenization_spaces=False)
        return " ".join(text.split())

    def save(self, directory: Path) -> None:
        """Create `directory` atomically, in transformers' format."""
        temporary_directory = directory.with_name(f".{directory.name}.tmp")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        with silence_transformers():
            self.model.save_pretrained(temporary_directory)
            self.processor.save_pretrained(temporary_directory)
        for path in temporary_directory.glob("*.safetensors"):  # may have been created as 0600
            shutil.copymode(temporary_directory / "config.json", path)
        temporary_directory.rename(directory)

    def _run_encoder(self, features: Tensor) -> Tensor:
        states: Tensor = self.encoder(features).last_hidden_state
        return states

    def _shorten_window(self, seconds: int) -> None:
        if seconds > self.window_seconds:
            raise UsageError(
                f"window is {seconds}, but {self.name} accepts at most {self.window_seconds} s."
            )
        frame_count = seconds * FRAMES_PER_SECOND
        positions = self.encoder.embed_positions.weight[:frame_count].clone()
        self.encoder.embed_positions = torch.nn.Embedding.from_pretrained(positions)  # type: ignore[no-untyped-call]
        self.model.config.max_source_positions = frame_count
        extractor = self.processor.feature_extractor
        extractor.chunk_length, extractor.n_samples = seconds, seconds * SAMPLE_RATE
        extractor.nb_max_frames = extractor.n_samples // HOP_LENGTH


def _load_model_and_processor(name: str) -> tuple[Any, Any]:
    check_extra_installed("speech", "Transcription", "transformers")
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    directory = resolve_model_directory(name)
    if (model_type := read_model_config(directory, "config.json").get("model_type")) != "whisper":
        raise UsageError(f"{name} is a model of type {model_type!r}. Give a Whisper model.")
    if "no_timestamps_token_id" not in read_model_config(directory, "generation_config.json"):
        raise DataError(
            f"{directory}/generation_config.json lacks Whisper's special tokens. Copy that file "
            "from the base model."
        )
    model = load_pretrained(WhisperForConditionalGeneration, name)
    try:
        with silence_transformers():
            processor = WhisperProcessor.from_pretrained(directory)
        if processor.tokenizer.eos_token_id != model.config.eos_token_id:
            raise ValueError("its eos_token_id differs from the model's")
    except Exception as error:  # the exception type depends on which file is damaged
        reason = str(error).strip().partition("\n")[0][:200]
        raise DataError(
            f"The tokenizer in {directory} cannot be used ({reason}). Save the processor there."
        ) from error
    replace_linear_layers(model)
    return model, processor

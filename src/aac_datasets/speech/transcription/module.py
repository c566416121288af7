"""The training module of Whisper: its examples, augmentation, loss and validation."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.audio import Samples
from aac_datasets.backends.device import allocate_host_buffer, copy_to_device
from aac_datasets.backends.linear import compute_linear_cross_entropy
from aac_datasets.base.errors import UsageError, format_names
from aac_datasets.base.parallel import map_parallel
from aac_datasets.base.progress import format_bytes
from aac_datasets.cache import ClipEmbeddings, ensure_embedded
from aac_datasets.encoders.whisper import WhisperEncoder
from aac_datasets.metrics.wer import word_error_rate
from aac_datasets.nn.augmentation import sample_masks
from aac_datasets.speech.transcription.config import AugmentationConfig, TranscriptionConfig
from aac_datasets.speech.transcription.data import UtteranceSet
from aac_datasets.speech.transcription.decoding import CachedDecoder, WhisperGenerator
from aac_datasets.speech.transcription.model import HOP_LENGTH, PretrainedWhisper
from aac_datasets.training import Course, Ranks
from aac_datasets.training.module import Examples, compute_inverse_sqrt_decay, split_into_batches

log = logging.getLogger(__name__)

AudioBatch = list[Samples] | Tensor  # waveforms, or cached (clips, frames, dim) encoder states

_MAX_WARMUP_UPDATES = 25_000
_MAX_PROMPT_LENGTH = 4
_IGNORE_INDEX = -1


class ExampleSet:
    """The tokens and the audio of the utterances in `sets` that fit `whisper`.

    Attributes:
        targets: Each example's token ids, with EOS and without the prompt.
        dropped_count: Number of utterances that exceed the window or the token limit.
    """

    def __init__(
        self,
        whisper: PretrainedWhisper,
        sets: Sequence[UtteranceSet],
        augmentation: AugmentationConfig | None = None,
    ) -> None:
        self._whisper, self._augmentation = whisper, augmentation
        self._sets = [_drop_long_utterances(whisper, each) for each in sets]
        self.items = [item for each in self._sets for item in each.items]
        self.dropped_count = sum(len(each.items) for each in sets) - len(self.items)
        self.targets = whisper.tokenize([item.text for item in self.items])
        self._cache_rows: list[tuple[ClipEmbeddings, int]] = []

    def __len__(self) -> int:
        return len(self.items)

    def cache_encoder_states(self, root: Path, ranks: Ranks) -> None:
        """Run the frozen encoder once, into the embedding cache under `root`."""
        log.info(
            "The frozen encoder's output takes %s under %s. Reduce it with a shorter `window`, or "
            "disable it with cache=false.",
            *(format_bytes(4 * math.prod(self._get_states_shape(len(self)))), root / "embeddings"),
        )
        encoder = WhisperEncoder.for_decoder(self._whisper.encoder, self._whisper.device)
        tables = [each.table for each in self._sets]
        cached_sets = ensure_embedded(*tables, encoder=encoder, root=root, ranks=ranks)
        self._cache_rows = [(each, row) for each in cached_sets for row in range(len(each.table))]

    def load_audio(self, indices: Examples, rng: np.random.Generator | None = None) -> AudioBatch:
        """Read the examples `indices` on the CPU. `rng` samples their speeds, if augmenting."""
        if self._cache_rows:
            states = allocate_host_buffer(
                self._get_states_shape(len(indices)), self._whisper.device
            )
            for position, (embeddings, row) in enumerate(self._cache_rows[i] for i in indices):
                embeddings.read_padded([row], states[position : position + 1])
            return states
        items = [self.items[index] for index in indices]
        jobs = [(item.clip, self._sample_speed(item.duration, rng)) for item in items]
        return map_parallel(lambda job: job[0].read(speed=job[1]), jobs)

    def encode_audio(self, audio: AudioBatch) -> Tensor:
        """Map a result of `load_audio` to (clips, frames, dim) encoder states on the device."""
        whisper = self._whisper
        if isinstance(audio, Tensor):
            return copy_to_device(audio, whisper.device)
        features = self.compute_features(audio)
        if whisper.encoder.conv1.weight.requires_grad:
            return whisper.encode(features)
        whisper.encoder.eval()
        with torch.no_grad():
            return whisper.encode(features)

    def compute_features(self, waveforms: list[Samples]) -> Tensor:
        """Return the (clips, mels, frames) log-Mels of `waveforms`, masked if augmenting."""
        features = self._whisper.compute_features(waveforms)
        if self._augmentation is None:
            return features
        lengths = torch.tensor([len(waveform) // HOP_LENGTH for waveform in waveforms])
        return _apply_masks(features, lengths.clamp(1, features.shape[2]), self._augmentation)

    def _sample_speed(self, duration: float, rng: np.random.Generator | None) -> float:
        """Exclude speeds at which the end of the clip would exceed the window."""
        speeds = self._augmentation.speeds if self._augmentation else ()
        valid = [speed for speed in speeds if duration / speed <= self._whisper.window_seconds]
        return float(rng.choice(valid)) if rng and valid else 1

    def _get_states_shape(self, clip_count: int) -> tuple[int, int, int]:
        config = self._whisper.model.config
        return clip_count, config.max_source_positions, config.d_model


class WhisperModule(Course):
    """Fine-tunes the unfrozen components of `whisper` with token-level cross-entropy."""

    def __init__(
        self,
        whisper: PretrainedWhisper,
        train_set: ExampleSet,
        val_set: ExampleSet,
        config: TranscriptionConfig,
        ranks: Ranks,
    ) -> None:
        self.model, self._whisper, self._config = whisper.model, whisper, config
        self._train_set, self._val_set, self._ranks = train_set, val_set, ranks
        self._prompt = whisper.build_prompt(config.language)
        updates_per_epoch = math.ceil(len(train_set) / config.batch_size / config.accumulation)
        default_warmup = min(config.epochs * updates_per_epoch // 10, _MAX_WARMUP_UPDATES)
        self._warmup_updates = default_warmup if config.warm_up is None else config.warm_up
        components = {whisper.encoder: config.encoder, whisper.decoder: config.decoder}
        parameter_groups = [
            {
                "params": [p for p in module.parameters() if p.requires_grad],
                "lr": config.random_rate if component.start == "random" else config.rate,
            }
            for module, component in components.items()
            if not component.frozen
        ]
        self.optimizer = torch.optim.Adam(parameter_groups, fused=True)
        self._peak_rate = max(group["lr"] for group in self.optimizer.param_groups)

    def batches(self, epoch: int, random: np.random.Generator) -> Sequence[Examples]:
        return split_into_batches(random.permutation(len(self._train_set)), self._config.batch_size)

    def load_batch(
        self, examples: Examples, random: np.random.Generator
    ) -> tuple[AudioBatch, list[list[int]]]:
        targets = [self._train_set.targets[index] for index in examples]
        return self._train_set.load_audio(examples, random), targets

    def loss(self, batch: tuple[AudioBatch, list[list[int]]]) -> Tensor:
        audio, targets = batch
        with self._create_autocast():
            return self._compute_nll(self._train_set.encode_audio(audio), targets)

    def weight(self, examples: Examples) -> float:
        return sum(len(self._train_set.targets[index]) for index in examples)

    def rate(self, epoch: int, update: int) -> float:
        return float(self._peak_rate * compute_inverse_sqrt_decay(update, self._warmup_updates))

    def validate(self, epoch: int) -> Mapping[str, float]:
        val_set, config = self._val_set, self._config
        rank_indices = np.arange(len(val_set))[self._ranks.get_rank_slice(len(val_set))]
        total_loss, texts = 0.0, []
        for indices in split_into_batches(rank_indices, config.batch_size):
            with self._create_autocast():
                states = val_set.encode_audio(val_set.load_audio(indices))
                targets = [val_set.targets[index] for index in indices]
                total_loss += float(self._compute_nll(states, targets))
                if config.select_by == "wer":
                    durations = [val_set.items[index].duration for index in indices]
                    generator = WhisperGenerator(self._whisper, states)
                    texts += generator.generate([config.language] * len(indices), durations, 1)
        rank_losses, rank_texts = zip(*self._ranks.gather((total_loss, texts)), strict=True)
        scores = {"loss": sum(rank_losses) / sum(map(len, val_set.targets))}
        if config.select_by == "wer":
            references = [item.text for item in val_set.items]
            transcriptions = [text for each in rank_texts for text in each]
            scores["wer"] = word_error_rate(references, transcriptions, config.language)
        return scores

    def _compute_nll(self, encoder_states: Tensor, targets: list[list[int]]) -> Tensor:
        """Return the summed negative log-likelihood of `targets`. The prompt is not scored."""
        whisper, device = self._whisper, encoder_states.device
        rows = [torch.tensor(self._prompt + token_ids) for token_ids in targets]
        padded = pad_sequence(rows, batch_first=True, padding_value=_IGNORE_INDEX)
        decoder = CachedDecoder(whisper.decoder, encoder_states, [len(row) - 1 for row in rows])
        states = decoder.decode(padded[:, :-1].clamp(min=0).to(device))
        padded[:, : len(self._prompt)] = _IGNORE_INDEX
        labels = padded[:, 1:].flatten()
        positions = (labels != _IGNORE_INDEX).nonzero()[:, 0]
        scored_states = states.flatten(0, 1)[positions.to(device)]
        weight = whisper.model.proj_out.weight
        return compute_linear_cross_entropy(scored_states, weight, labels[positions].to(device))

    def _create_autocast(self) -> torch.autocast:
        is_enabled = self._config.precision == "bfloat16"
        return torch.autocast(self._whisper.device.type, torch.bfloat16, enabled=is_enabled)


def _apply_masks(features: Tensor, lengths: Tensor, config: AugmentationConfig) -> Tensor:
    """Apply SpecAugment in place. The padding stays unmasked: it marks the end of the clip."""
    clip_count, mel_count, _ = features.shape
    time_mask = sample_masks(lengths, config.time_masks, config.time_share)
    mel_counts = torch.full((clip_count,), mel_count)
    frequency_mask = sample_masks(mel_counts, config.frequency_masks, config.frequency_share)
    is_padding = torch.arange(time_mask.shape[1]) >= lengths[:, None]
    mask = (time_mask[:, None] & frequency_mask[:, :, None]) | is_padding[:, None]
    features[:, :, : mask.shape[2]] *= mask.to(features.device)
    return features


def _drop_long_utterances(whisper: PretrainedWhisper, utterances: UtteranceSet) -> UtteranceSet:
    """Truncating instead would leave words in the target that are absent from the audio."""
    items = utterances.items
    max_tokens = whisper.model.config.max_target_positions - _MAX_PROMPT_LENGTH
    is_valid = [
        item.duration <= whisper.window_seconds and len(token_ids) <= max_tokens
        for item, token_ids in zip(items, whisper.tokenize(utterances.texts), strict=True)
    ]
    if all(is_valid):
        return utterances
    names = utterances.table.take(~np.array(is_valid)).values("fname")
    message = (
        f"{len(names):,} of the {len(items):,} clips of {utterances.name} are longer than "
        f"{whisper.window_seconds} s or {max_tokens} tokens"
    )
    if 10 * len(names) > len(items):
        raise UsageError(
            f"{message}: {format_names(names)}. Split them into sentences with the columns `start` "
            "and `end`, or, if you set `window`, increase it."
        )
    log.warning("%s, and are skipped: %s", message, format_names(names))
    return utterances.select(is_valid)

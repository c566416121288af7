"""Run Whisper's decoder with a key/value cache, and generate text by beam search.

Projecting 1,500 audio frames to keys and values dominates the cost of a short sentence. The
products can be reassociated, q(WX) = (qW)X, which costs in proportion to the number of queries
instead. So the frames are projected only once a clip's query count reaches the head dimension.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from aac_datasets.backends.agreement import check_against_cpu
from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.linear import linear
from aac_datasets.backends.workload import should_drop_finished_rows, should_skip_padding
from aac_datasets.nn.decoding import StepInput, TokenSearch, run_beam_search
from aac_datasets.speech.transcription.model import SAMPLE_RATE, PretrainedWhisper

# The token limit is above any speaking rate. It ends a hypothesis that is stuck in a loop.
_BASE_TOKEN_LIMIT, _TOKENS_PER_SECOND = 16, 30
# Whisper's published thresholds. A chunk is silence only if it passes both.
_NO_SPEECH_THRESHOLD, _LOG_PROBABILITY_THRESHOLD = 0.6, -1.0


class WhisperGenerator:
    """Detects the language of a batch of clips, and generates their text.

    Args:
        whisper: The model.
        encoder_states: (clips, frames, dim).
    """

    def __init__(self, whisper: PretrainedWhisper, encoder_states: Tensor) -> None:
        self._whisper, self._encoder_states = whisper, encoder_states
        start_id = whisper.generation_config.decoder_start_token_id
        start_ids = torch.full((len(encoder_states), 1), start_id, device=encoder_states.device)
        states = CachedDecoder(whisper.decoder, encoder_states).decode(start_ids)
        # The first step's distribution has the language tokens and the no-speech token.
        self._first_probabilities = whisper.compute_logits(states[:, 0]).float().softmax(1).cpu()

    def detect_languages(self) -> list[str]:
        """Return the most probable language code of each clip."""
        language_ids = self._whisper.language_ids or {"en": 0}
        indices = self._first_probabilities[:, list(language_ids.values())].argmax(1)
        codes = list(language_ids)
        return [codes[index] for index in indices.tolist()]

    def generate(
        self, languages: Sequence[str], durations: Sequence[float], beam_size: int
    ) -> list[str]:
        """Return the text of each clip, which is empty if the model detects no speech.

        Args:
            languages: The language code of each clip.
            durations: The seconds of each clip, which limit its token count.
            beam_size: Number of hypotheses per clip.
        """
        whisper = self._whisper
        prompts = torch.tensor([whisper.build_prompt(language) for language in languages])
        max_tokens = whisper.model.config.max_target_positions - prompts.shape[1]
        token_limits = (_BASE_TOKEN_LIMIT + _TOKENS_PER_SECOND * torch.tensor(durations)).long()
        settings = TokenSearch(beam=beam_size, min_tokens=0, max_tokens=max_tokens, ban="none")
        step = _BeamSearchStep(whisper, self._encoder_states, prompts[:, :-1], token_limits)
        start_ids = copy_to_device(prompts[:, -1], self._encoder_states.device)
        beams = run_beam_search(step, start_ids, settings, whisper.eos_id)
        no_speech_id = whisper.generation_config.no_timestamps_token_id - 1
        no_speech = self._first_probabilities[:, no_speech_id].tolist()
        return [
            ""
            if probability > _NO_SPEECH_THRESHOLD and best.score < _LOG_PROBABILITY_THRESHOLD
            else whisper.detokenize(best.tokens)
            for (best, *_), probability in zip(beams, no_speech, strict=True)
        ]


def check_whisper_device(whisper: PretrainedWhisper) -> None:
    """Compare the encoder states and the first logits for a second of noise with the CPU's."""

    def compute_outputs() -> list[Tensor]:
        noise = 0.1 * torch.randn(SAMPLE_RATE, generator=torch.Generator().manual_seed(0))
        encoder_states = whisper.encode(whisper.compute_features([noise]))
        start_id = whisper.generation_config.decoder_start_token_id
        start_ids = torch.full((1, 2), start_id, device=whisper.device)
        states = CachedDecoder(whisper.decoder, encoder_states).decode(start_ids)
        return [encoder_states, whisper.compute_logits(states)]

    check_against_cpu(compute_outputs, whisper.model, whisper.device, "transcription")


class _BeamSearchStep:
    """The search's step function."""

    def __init__(
        self,
        whisper: PretrainedWhisper,
        encoder_states: Tensor,
        prompts: Tensor,
        token_limits: Tensor,
    ) -> None:
        device, config = encoder_states.device, whisper.generation_config
        self._whisper, self._token_limits = whisper, copy_to_device(token_limits, device)
        self._suppressed_ids, self._first_suppressed_ids = (
            copy_to_device(torch.tensor(ids or [], dtype=torch.long), device)
            for ids in (config.suppress_tokens, config.begin_suppress_tokens)
        )
        self._min_token_limit, self._step_count = int(token_limits.min()), 0
        self._decoder = CachedDecoder(whisper.decoder, encoder_states)
        self._decoder.decode(copy_to_device(prompts, device))
        self._has_ragged_rows = should_drop_finished_rows(device)
        self._active_clips = torch.arange(len(encoder_states))
        self._decoder_rows = torch.arange(len(encoder_states))  # of each active hypothesis

    def __call__(self, step: StepInput) -> Tensor:
        """Return (rows, vocabulary size) logits."""
        if self._has_ragged_rows:
            states = self._decode_ragged_rows(step)
        else:
            self._decoder.reorder_cache(step.parent_indices)
            states = self._decoder.decode(step.tokens[:, None])[:, 0]
        self._step_count += 1
        return self._suppress_tokens(self._whisper.compute_logits(states), step.sequence_indices)

    def _decode_ragged_rows(self, step: StepInput) -> Tensor:
        """Drop the finished clips, and pad the beams of the others to equal counts."""
        active_clips, counts = torch.unique_consecutive(step.sequence_indices, return_counts=True)
        beams = torch.arange(int(counts.max()))
        offsets = counts.cumsum(0) - counts
        padded_indices = (offsets[:, None] + beams.minimum(counts[:, None] - 1)).flatten()
        clip_mask = None
        if len(active_clips) < len(self._active_clips):
            clip_mask = torch.isin(self._active_clips, active_clips)
        parent_rows = self._decoder_rows[step.parent_indices[padded_indices]]
        self._decoder.reorder_cache(parent_rows, clip_mask)
        self._active_clips = active_clips
        self._decoder_rows = (beams < counts[:, None]).flatten().nonzero()[:, 0]
        return self._decoder.decode(step.tokens[padded_indices, None])[self._decoder_rows, 0]

    def _suppress_tokens(self, logits: Tensor, clip_indices: Tensor) -> Tensor:
        eos_id = self._whisper.eos_id
        logits[:, eos_id + 1 :].fill_(-torch.inf)  # language, task and timestamp tokens
        logits.index_fill_(1, self._suppressed_ids, -torch.inf)
        if self._step_count == 1:
            logits.index_fill_(1, self._first_suppressed_ids, -torch.inf)
        if self._step_count > self._min_token_limit:
            is_over_limit = self._token_limits[clip_indices, None] < self._step_count
            logits[:, :eos_id].masked_fill_(is_over_limit, -torch.inf)
        return logits


class CachedDecoder:
    """Runs the layers of a transformers `WhisperDecoder`, with a key/value cache.

    Every clip has the same number of rows (beams). Of the config's dropout rates, which are all 0
    in Whisper, only `dropout` is applied.

    Args:
        decoder: The module whose layers are called.
        encoder_states: (clips, frames, dim).
        lengths: In training, each row's token count without padding.
    """

    def __init__(
        self, decoder: Any, encoder_states: Tensor, lengths: list[int] | None = None
    ) -> None:
        self._decoder, self._encoder_states = decoder, encoder_states
        self._lengths = lengths if should_skip_padding(encoder_states.device) else None
        self._head_count: int = decoder.config.decoder_attention_heads
        self._position = self._queries_per_clip = 0
        # Keys and values, by layer index
        self._self_cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._cross_cache: dict[int, tuple[Tensor, Tensor]] = {}

    def decode(self, token_ids: Tensor) -> Tensor:
        """Map (rows, length) `token_ids` to (rows, length, dim). Later calls need length 1."""
        decoder, (row_count, length) = self._decoder, token_ids.shape
        positions = decoder.embed_positions.weight[self._position : self._position + length]
        query_count = sum(self._lengths or [row_count * length])
        self._queries_per_clip += query_count // len(self._encoder_states)
        x = self._apply_dropout(decoder.embed_tokens(token_ids) + positions)
        for index, layer in enumerate(decoder.layers):
            y = self._apply_self_attention(index, layer.self_attn, layer.self_attn_layer_norm(x))
            x = x + self._apply_dropout(y)
            y = layer.encoder_attn_layer_norm(x)
            x = x + self._apply_dropout(self._apply_cross_attention(index, layer.encoder_attn, y))
            y = layer.activation_fn(layer.fc1(layer.final_layer_norm(x)))
            x = x + self._apply_dropout(layer.fc2(y))
        self._position += length
        states: Tensor = decoder.layer_norm(x)
        return states

    def reorder_cache(self, rows: Tensor, clip_mask: Tensor | None = None) -> None:
        """Continue from the row indices `rows`, and drop the clips where `clip_mask` is false."""
        self._self_cache = {i: (k[rows], v[rows]) for i, (k, v) in self._self_cache.items()}
        if clip_mask is not None:
            self._encoder_states = self._encoder_states[clip_mask]
            self._cross_cache = {
                i: (k[clip_mask], v[clip_mask]) for i, (k, v) in self._cross_cache.items()
            }

    def _apply_self_attention(self, layer_index: int, attention: Any, x: Tensor) -> Any:
        keys = self._split_heads(attention.k_proj(x))
        values = self._split_heads(attention.v_proj(x))
        if self._position:
            past_keys, past_values = self._self_cache[layer_index]
            keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
        self._self_cache[layer_index] = keys, values
        queries = self._split_heads(attention.q_proj(x))
        output = scaled_dot_product_attention(queries, keys, values, is_causal=not self._position)
        return attention.out_proj(output.transpose(1, 2).flatten(2))

    def _apply_cross_attention(self, layer_index: int, attention: Any, x: Tensor) -> Any:
        states = self._encoder_states
        # A clip's beams become additional queries, so its encoder states are never repeated.
        queries = self._split_heads(attention.q_proj(x).reshape(len(states), -1, x.shape[2]))
        if self._queries_per_clip < queries.shape[3]:
            output = _compute_unprojected_attention(attention, queries, states, self._lengths)
        else:
            if layer_index not in self._cross_cache:
                keys, values = attention.k_proj(states), attention.v_proj(states)
                self._cross_cache[layer_index] = self._split_heads(keys), self._split_heads(values)
            output = scaled_dot_product_attention(queries, *self._cross_cache[layer_index])
        return attention.out_proj(output.transpose(1, 2).reshape(x.shape))

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], self._head_count, -1).transpose(1, 2)

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return dropout(x, self._decoder.config.dropout, self._decoder.training)


def _compute_unprojected_attention(
    attention: Any, queries: Tensor, encoder_states: Tensor, lengths: list[int] | None
) -> Tensor:
    """Cross-attention of (clips, heads, length, head_dim) `queries`, without projecting frames.

    The key projection has no bias. The value bias is added last, as the weights sum to 1.
    """
    clip_count, head_count, length, head_dim = queries.shape
    key_weight, value_weight = (
        layer.weight.view(head_count, head_dim, -1)
        for layer in (attention.k_proj, attention.v_proj)
    )
    projected = torch.einsum("chqw,hwd->cqhd", queries * head_dim**-0.5, key_weight).flatten(1, 2)
    if lengths is None:
        context = (projected @ encoder_states.mT).softmax(2) @ encoder_states
    else:
        contexts = [
            linear(linear(rows[: count * head_count], frames).softmax(1), frames.T)
            for rows, frames, count in zip(projected, encoder_states, lengths, strict=True)
        ]
        context = pad_sequence(contexts, batch_first=True)
    context = context.view(clip_count, length, head_count, -1)
    values = torch.einsum("cqhd,hwd->chqw", context, value_weight)
    output: Tensor = values + attention.v_proj.bias.view(head_count, 1, head_dim)
    return output

"""Batched beam search and nucleus sampling over any autoregressive decoder.

Both run one loop over a (sequences, width) grid of slots, each of which holds a hypothesis. The
grid stays on the decoder's device and is updated in place. On an accelerator the decoder computes
a row for every slot, so a step has constant shapes and needs no synchronization. On a CPU it
computes a row only for each distinct unfinished prefix.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, NamedTuple

import torch
from annotated_types import Interval
from torch import Tensor

from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.selection import SortedRows, select_top_k
from aac_datasets.backends.workload import should_drop_finished_rows
from aac_datasets.base.config import Config
from aac_datasets.base.errors import DataError, UsageError

MAX_BEAM = 64
# With constant shapes, the host reads whether all slots have finished after this many steps.
_STEPS_PER_SYNCHRONIZATION = 4
_TOKEN_ID_LIMIT = 2**32


@dataclass(frozen=True)
class TokenSearch(Config):
    """The beam width, and the constraints on every generated sequence.

    Attributes:
        beam: Number of hypotheses per sequence.
        min_tokens: Minimum number of tokens before the end-of-sequence token.
        max_tokens: Maximum number of tokens, including the end-of-sequence token.
        ban: Tokens that must not repeat: `content` (all but the stop words), `all` or `none`.
    """

    beam: Annotated[int, Interval(ge=1, le=MAX_BEAM)] = 3
    min_tokens: Annotated[int, Interval(ge=0, le=512)] = 3
    max_tokens: Annotated[int, Interval(ge=1, le=512)] = 20
    ban: Literal["content", "all", "none"] = "content"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_tokens > self.max_tokens:
            raise UsageError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). "
                "Change one of them."
            )


class Hypothesis(NamedTuple):
    """A finished token sequence and its mean log-probability per token."""

    tokens: list[int]  # excludes the start token; ends in EOS unless truncated at `max_tokens`
    score: float


class StepInput(NamedTuple):
    """The rows of one decoding step, ordered by sequence. All tensors are on the device.

    Unless `should_drop_finished_rows` is true for the device, every sequence has the same number
    of rows at every step.
    """

    tokens: Tensor  # (rows,) the newest token
    parent_indices: Tensor  # (rows,) the row that it extends; in the first step, its sequence
    sequence_indices: Tensor  # (rows,)
    position: Tensor  # (1,) number of earlier steps


# Returns (rows, vocabulary) next-token logits, which the search may overwrite.
StepFunction = Callable[[StepInput], Tensor]


def run_beam_search(
    step: StepFunction,
    start_ids: Tensor,
    settings: TokenSearch,
    eos_id: int,
    repeatable_ids: Collection[int] = (),
    *,
    excluded_ids: Collection[int] = (),
) -> list[list[Hypothesis]]:
    """Decode a batch of sequences. Each finished hypothesis narrows its sequence's beam by one.

    Args:
        step: Computes the next-token logits.
        start_ids: (sequences,) first token of each sequence, on the decoder's device.
        settings: Beam width, length limits and repetition rule.
        eos_id: The end-of-sequence token.
        repeatable_ids: Tokens that may repeat if `settings.ban` is `content`.
        excluded_ids: Tokens that are never generated. The others keep their probabilities.

    Returns:
        The finished hypotheses of each sequence, best first.

    Raises:
        DataError: A sequence has no hypothesis with a finite score.
    """
    penalties = create_repetition_penalties(settings, repeatable_ids, start_ids.device)
    slots = _create_beam_slots(start_ids, settings, eos_id, penalties)
    beams = _run_steps(slots, step, _select_best_continuations, excluded_ids)
    return [sorted(beam, key=lambda each: (-each.score, len(each.tokens))) for beam in beams]


def run_static_beam_search(
    step: StepFunction,
    start_ids: Tensor,
    settings: TokenSearch,
    eos_id: int,
    penalties: Tensor,
    step_count: int,
) -> tuple[Tensor, Tensor]:
    """Run `step_count` steps of `run_beam_search`, so that an accelerator can capture them.

    `penalties` is from `create_repetition_penalties`.

    Returns:
        The (sequences, step_count) best hypotheses, padded with `eos_id`, and the (sequences,)
        number of steps that each search needs. That is `max_tokens` if a hypothesis has not ended,
        and 0 where `run_beam_search` raises. The tokens are valid if it is 1 to `step_count`.
    """
    slots = _create_beam_slots(start_ids, settings, eos_id, penalties)
    for _ in range(step_count):
        _run_step(slots, step, _select_best_continuations)
    lengths = slots.lengths.masked_fill(slots.lengths == 0, settings.max_tokens)
    best_slots = (slots.log_probs / lengths).argmax(1)
    is_padding = torch.arange(step_count, device=lengths.device) >= lengths[..., None]
    tokens = slots.prefixes[..., 1 : 1 + step_count].masked_fill(is_padding, eos_id)
    required_steps = (lengths * slots.log_probs.isfinite()).amax(1)
    return tokens.flatten(0, 1)[slots.indices[:, 0] + best_slots], required_steps


def create_repetition_penalties(
    settings: TokenSearch, repeatable_ids: Collection[int], device: torch.device
) -> Tensor:
    """Return 0 or -inf for each token id. The last entry stands for all higher ids."""
    exempt_ids = list(repeatable_ids) if settings.ban == "content" else []
    penalties = torch.full((max(exempt_ids, default=-1) + 2,), -torch.inf, dtype=torch.float32)
    penalties[exempt_ids] = 0
    return copy_to_device(penalties, device)


def run_sampling(
    step: StepFunction,
    start_ids: Tensor,
    settings: TokenSearch,
    eos_id: int,
    repeatable_ids: Collection[int] = (),
    *,
    quantiles: Tensor,
    temperature: float = 1.0,
    top_p: float = 1.0,
    excluded_ids: Collection[int] = (),
) -> list[list[Hypothesis]]:
    """Draw independent samples of a batch of sequences. See `run_beam_search` for the rest.

    Each token is the inverse distribution function of its quantile, with the tokens ordered by
    probability. So a sample depends neither on the batch nor on the order of the vocabulary.

    Args:
        quantiles: (sequences, samples, max_tokens) uniform numbers in [0, 1).
        temperature: Divides the logits.
        top_p: Only the fewest tokens whose probabilities sum to `top_p` can be drawn.

    Returns:
        The samples of each sequence, in the order of `quantiles`. Their scores are those of beam
        search: they do not include `temperature` and `top_p`.
    """
    penalties = create_repetition_penalties(settings, repeatable_ids, start_ids.device)
    slots = _Slots(start_ids, quantiles.shape[1], settings, eos_id, penalties)
    quantiles = copy_to_device(quantiles, start_ids.device)
    select = partial(_sample_continuations, quantiles, temperature, top_p)
    return _run_steps(slots, step, select, excluded_ids)


class _Rows(NamedTuple):
    """Maps the decoder's rows in one step to slots, and back."""

    slot_indices: Tensor  # (rows,) flat index of a slot that has this row's prefix
    by_slot: Tensor  # (sequences, width) row of each slot; arbitrary for an inactive slot


class _Continuations(NamedTuple):
    """The next content of the slots. Each tensor has the shape (sequences, width)."""

    parent_slots: Tensor  # the slot of the same sequence that it extends, or copies if finished
    tokens: Tensor
    log_probs: Tensor


class _Slots:
    """The state of a search. A finished hypothesis keeps its slot.

    Attributes:
        prefixes: (sequences, width, 1 + max_tokens), filled with the start token.
        log_probs: (sequences, width) sum over the prefix, or -inf for an empty slot.
        lengths: (sequences, width) token count of a hypothesis that has ended, else 0.
        parent_rows: (sequences, width) the decoder's row that each slot extends.
        position: (1,) number of steps taken.
    """

    def __init__(
        self,
        start_ids: Tensor,
        width: int,
        settings: TokenSearch,
        eos_id: int,
        repetition_penalties: Tensor,
    ) -> None:
        self.settings, self.eos_id, self.width = settings, eos_id, width
        device, shape = start_ids.device, (len(start_ids), width)
        self.drops_finished_rows = should_drop_finished_rows(device)
        self.prefixes = start_ids[:, None, None].repeat(1, width, 1 + settings.max_tokens)
        self.log_probs = torch.zeros(shape, dtype=torch.float32, device=device)
        self.lengths, self.position = start_ids.new_zeros(shape), start_ids.new_zeros(1)
        self.indices = torch.arange(self.lengths.numel(), device=device).view(shape)
        self.parent_rows = self.indices // width
        self._repetition_penalties = repetition_penalties

    @property
    def is_active(self) -> Tensor:
        """(sequences, width), true for a hypothesis that has not ended."""
        return (self.log_probs > -torch.inf) & (self.lengths == 0)

    def select_rows(self) -> tuple[_Rows, StepInput]:
        """Choose the rows that the decoder computes in this step."""
        tokens = self.prefixes.index_select(2, self.position).flatten()
        parent_rows, rows = self.parent_rows.flatten(), _Rows(self.indices.flatten(), self.indices)
        if self.drops_finished_rows:
            active = rows.slot_indices[self.is_active.flatten()]
            prefix_keys = (parent_rows * _TOKEN_ID_LIMIT + tokens)[active]
            distinct_keys, row_indices = torch.unique(prefix_keys, return_inverse=True)
            rows = _Rows(
                torch.empty_like(distinct_keys).scatter_(0, row_indices, active),
                torch.zeros_like(self.indices).put_(active, row_indices),
            )
            tokens, parent_rows = tokens[rows.slot_indices], parent_rows[rows.slot_indices]
        return rows, StepInput(tokens, parent_rows, rows.slot_indices // self.width, self.position)

    def suppress_tokens(self, logits: Tensor, rows: _Rows) -> None:
        """Mask EOS below `min_tokens`, and the banned tokens of each prefix (start included)."""
        logits[:, self.eos_id].masked_fill_(self.position < self.settings.min_tokens, -torch.inf)
        if self.settings.ban != "none":
            ids, penalties = (
                self.prefixes.flatten(0, 1)[rows.slot_indices],
                self._repetition_penalties,
            )
            logits.scatter_add_(1, ids, penalties[ids.clamp(max=len(penalties) - 1)])

    def advance(self, rows: _Rows, continuations: _Continuations) -> None:
        """Replace the hypotheses with `continuations`, in place."""
        parent_slots, tokens, log_probs = continuations
        self.position += 1
        prefixes = self.prefixes.gather(1, parent_slots[..., None].expand_as(self.prefixes))
        self.prefixes.copy_(prefixes).index_copy_(2, self.position, tokens[..., None])
        lengths = self.lengths.gather(1, parent_slots)
        self.lengths.copy_(lengths + self.position * ((lengths == 0) & (tokens == self.eos_id)))
        self.parent_rows.copy_(rows.by_slot.gather(1, parent_slots))
        self.log_probs.copy_(log_probs)

    def read_hypotheses(self) -> list[list[Hypothesis]]:
        """Copy the hypotheses to the host. One that has not ended has `max_tokens` tokens."""
        lengths = self.lengths.masked_fill(self.lengths == 0, self.settings.max_tokens)
        records = torch.cat([lengths[..., None], self.prefixes[..., 1:]], 2).tolist()
        return [
            [
                Hypothesis(record[1 : 1 + record[0]], log_prob / record[0])
                for record, log_prob in zip(*sequence, strict=True)
                if log_prob > -torch.inf
            ]
            for sequence in zip(records, self.log_probs.tolist(), strict=True)
        ]


def _create_beam_slots(
    start_ids: Tensor, settings: TokenSearch, eos_id: int, penalties: Tensor
) -> _Slots:
    slots = _Slots(start_ids, settings.beam, settings, eos_id, penalties)
    slots.log_probs[:, 1:].fill_(-torch.inf)  # the slots are equal, so only one is extended
    return slots


# Maps the slots, their rows, and the (rows, vocabulary) log-probabilities to the next hypotheses.
_Selector = Callable[[_Slots, _Rows, Tensor], _Continuations]


def _run_step(
    slots: _Slots, step: StepFunction, select: _Selector, excluded_ids: Tensor | None = None
) -> None:
    rows, step_input = slots.select_rows()
    logits = step(step_input).float().contiguous()
    slots.suppress_tokens(logits, rows)
    log_probs = torch.log_softmax(logits, 1, out=logits)
    if excluded_ids is not None:
        log_probs.index_fill_(1, excluded_ids, -torch.inf)
    slots.advance(rows, select(slots, rows, log_probs))


def _run_steps(
    slots: _Slots,
    step: StepFunction,
    select: _Selector,
    excluded_ids: Collection[int],
) -> list[list[Hypothesis]]:
    """Extend `slots` until all have ended, and return each sequence's hypotheses."""
    excluded = None
    if excluded_ids:
        excluded = copy_to_device(torch.tensor([*excluded_ids]), slots.position.device)
    settings = slots.settings
    check_interval = 1 if slots.drops_finished_rows else _STEPS_PER_SYNCHRONIZATION
    for position in range(settings.max_tokens):
        if position and position % check_interval == 0 and not slots.is_active.any():
            break
        _run_step(slots, step, select, excluded)
    if not all(hypotheses := slots.read_hypotheses()):
        raise DataError(
            "The search found no caption. Either the frames or the model's output are not finite, "
            f"or it has too few words to reach min_tokens ({settings.min_tokens}) without "
            "repeating one."
        )
    return hypotheses


def _select_best_continuations(slots: _Slots, rows: _Rows, log_probs: Tensor) -> _Continuations:
    """Keep each finished hypothesis, and fill the other slots with the best continuations."""
    top_scores, top_ids = (part[rows.by_slot] for part in select_top_k(log_probs, slots.width))
    scores = (top_scores + slots.log_probs[..., None]).nan_to_num_(-torch.inf, neginf=-torch.inf)
    scores.masked_fill_(~slots.is_active[..., None], -torch.inf)
    is_finished = (slots.lengths > 0) & (slots.log_probs > -torch.inf)
    scores[..., 0].masked_fill_(is_finished, torch.inf)
    best_scores, columns = scores.flatten(1).topk(slots.width)
    parent_slots = columns // scores.shape[2]
    return _Continuations(
        parent_slots,
        top_ids.flatten(1).gather(1, columns),
        best_scores.where(best_scores < torch.inf, slots.log_probs.gather(1, parent_slots)),
    )


def _sample_continuations(
    quantiles: Tensor,
    temperature: float,
    top_p: float,
    slots: _Slots,
    rows: _Rows,
    log_probs: Tensor,
) -> _Continuations:
    """Extend each active slot by the token at its quantile of the nucleus."""
    surprisals = SortedRows(log_probs.neg_().nan_to_num_(torch.inf, posinf=torch.inf))
    masses = torch.sub(surprisals.values[:, :1], surprisals.values).div_(temperature).exp_()
    masses = masses.cumsum_(1)
    max_rank = masses.shape[1] - 1
    last_ranks = torch.searchsorted(masses, top_p * masses[:, -1:]).clamp_(max=max_rank)
    # A row may serve several slots, so it is evaluated at all the quantiles of its sequence.
    row_quantiles = quantiles.index_select(2, slots.position)[
        rows.slot_indices // slots.width, :, 0
    ]
    ranks = torch.searchsorted(masses, row_quantiles * masses.gather(1, last_ranks))
    own_slots = slots.indices % slots.width
    ranks = ranks.minimum(last_ranks)[rows.by_slot, own_slots]
    token_surprisals = surprisals.values[rows.by_slot, ranks].masked_fill_(~slots.is_active, 0)
    tokens = surprisals.get_columns(rows.by_slot, ranks)
    return _Continuations(own_slots, tokens, slots.log_probs - token_surprisals)

"""The beam search of a validation set as one CUDA graph, which every epoch replays."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from aac_datasets.backends.cuda import start_copy_to_host
from aac_datasets.backends.device import copy_to_device
from aac_datasets.backends.graphs import GraphedFunction
from aac_datasets.backends.workload import get_key_value_capacity
from aac_datasets.captioner.model import Model
from aac_datasets.captioner.search import create_network_step
from aac_datasets.captioner.vocabulary import EOS
from aac_datasets.nn.decoding import create_repetition_penalties, run_static_beam_search
from aac_datasets.nn.packing import PackedSize
from aac_datasets.recipes.frames import Indices

_MAX_STEPS = 64  # the graphs' total size is quadratic in `max_tokens`
_STEP_MULTIPLE = 4  # each step count has its own graph


def can_capture_search(model: Model, frame_counts: Indices) -> bool:
    """Return whether clips of (clips,) `frame_counts` fit one key/value cache, in few steps."""
    settings, capacity = model.search, get_key_value_capacity(model.network.device)
    cache_length = int(frame_counts.max()) + settings.beam * settings.max_tokens
    return settings.max_tokens <= _MAX_STEPS and len(frame_counts) * cache_length <= capacity


class GraphedSearch:
    """Captions a fixed batch of clips with the current weights of `model`, on an accelerator.

    A graph cannot stop early, so each search runs a few more steps than the previous one needed.
    If that is too few, it is repeated with `max_tokens` steps. The captions do not depend on this.

    Args:
        model: Its network is in evaluation mode during each call, and keeps its tensors.
        frames: (total frames, dim), the clips concatenated, on the device.
        lengths: (clips,) frame count of each clip, on the CPU.
        tasks: Task of each clip.
        autocast: Returns the context in which the network runs.
    """

    def __init__(
        self,
        model: Model,
        frames: Tensor,
        lengths: Tensor,
        tasks: Sequence[str | None],
        autocast: Callable[[], AbstractContextManager[object]],
    ) -> None:
        network, settings, device = model.network, model.search, frames.device
        size = PackedSize.measure(lengths, device)._replace(row_count=len(frames))
        lengths = copy_to_device(lengths, device)
        start_ids = copy_to_device(torch.tensor(list(map(model.get_start_id, tasks))), device)
        penalties = create_repetition_penalties(settings, model.vocabulary.repeatable, device)

        @torch.no_grad()
        def search_beams(step_count: int) -> tuple[Tensor, Tensor]:
            with autocast():  # entered here, so that the graph includes the casts of the weights
                memory = network.encode(frames, lengths, size)
                step = create_network_step(network, memory, settings.beam, settings.max_tokens)
                return run_static_beam_search(step, start_ids, settings, EOS, penalties, step_count)

        self._vocabulary, self._search = model.vocabulary, GraphedFunction(search_beams, device)
        self._step_count = self._max_steps = settings.max_tokens

    def start(self) -> Callable[[], list[str] | None]:
        """Launch the search, and return a function that waits for it, but not for later kernels.

        That function returns the best caption of each clip, or None if a clip has none.
        """
        step_count = self._step_count
        wait_for_tokens, wait_for_steps = map(start_copy_to_host, self._search(step_count))

        def wait_for_captions() -> list[str] | None:
            required_steps = wait_for_steps()
            if not required_steps.all():
                return None
            longest = int(required_steps.max())
            self._step_count = min(
                self._max_steps, (longest // _STEP_MULTIPLE + 1) * _STEP_MULTIPLE
            )
            if longest > step_count:
                return self.start()()
            return list(map(self._vocabulary.decode, wait_for_tokens().tolist()))

        return wait_for_captions

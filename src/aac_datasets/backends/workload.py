"""Device-dependent choices of how to divide work into chunks, batches, threads and processes."""

import torch

from aac_datasets.backends.device import get_total_memory
from aac_datasets.base.environment import get_cpu_count

_MAX_WORKERS = 16  # more threads contend for the interpreter lock
_MAX_IDLE_FRACTION = 0.1  # of the cores; with 0, a prime number of cores would get one worker
_SIZE_BITS = 4  # significant bits of a padded size
_CPU_ACTIVATION_BYTES = 3 * 2**30
_CPU_SHARED_KEY_COUNT = 640
_CPU_CHUNK_FRAMES = 1500  # the activations of so many transformer frames fit the CPU's cache


def get_activation_budget(device: torch.device) -> int:
    """Return the bytes of activations that one forward pass on `device` may keep for backward."""
    total_bytes = get_total_memory(device) if device.type == "cuda" else None
    return total_bytes // 4 if total_bytes else _CPU_ACTIVATION_BYTES


def get_inference_chunk_size(device: torch.device, batch_size: int, frame_count: int) -> int:
    """Return how many of `batch_size` sequences of `frame_count` frames to encode per call."""
    return max(1, _CPU_CHUNK_FRAMES // frame_count) if device.type == "cpu" else batch_size


def should_skip_padding(device: torch.device) -> bool:
    """Return whether a matmul per unpadded sequence beats one padded matmul on `device`."""
    return device.type == "cpu"


def should_interleave_heads(device: torch.device) -> bool:
    """Return whether attention on `device` reads strided heads, so padding copies entire rows."""
    return device.type != "cpu"


def get_training_process_count(device: torch.device) -> int:
    """Return how many small models to train at once on `device`, each in its own process."""
    return get_cpu_count() if device.type == "cpu" else 1


def allocate_workers(
    device: torch.device, thread_count: int | None, task_count: int
) -> tuple[int, int]:
    """Return (worker threads, torch threads per worker) for `task_count` inputs on `device`.

    Many workers are preferred to many threads per worker, because workers do not synchronize.
    `thread_count` is the total number of CPU threads, or None for the default.
    """
    max_workers = max(1, min(task_count, _MAX_WORKERS))
    if device.type != "cpu":  # the workers only decode and launch kernels
        return min(max_workers, thread_count or get_cpu_count()), 1
    core_count = thread_count or min(torch.get_num_threads(), get_cpu_count())
    worker_count = max(
        count
        for count in range(1, max_workers + 1)
        if core_count % count <= _MAX_IDLE_FRACTION * core_count
    )
    return worker_count, core_count // worker_count


def should_drop_finished_rows(device: torch.device) -> bool:
    """Return whether decoding only unfinished hypotheses beats constant shapes on `device`."""
    return device.type == "cpu"


def get_key_value_capacity(device: torch.device) -> int:
    """Return the number of padded positions per layer that one key/value cache should hold."""
    return 2**18 if device.type == "cuda" else 2**14


def get_max_sample_width(device: torch.device, max_tokens: int) -> int:
    """Return how many samples of `max_tokens` tokens should share one list of cached keys.

    They share the work on equal prefixes, but each attends to the keys of all.
    """
    return max(1, min(32, _CPU_SHARED_KEY_COUNT // max_tokens)) if device.type == "cpu" else 32


def get_max_pending_hypotheses(device: torch.device) -> int:
    """Return how many hypotheses to collect clips for, which is a few seconds of decoding."""
    return 2**16 if device.type == "cuda" else 2**12


def get_tile_scale(device: torch.device) -> int:
    """Return the factor by which `device` enlarges a cache-sized tile, to save kernel launches."""
    return 1 if device.type == "cpu" else 128


def get_evaluation_batch_limits(device: torch.device) -> tuple[int, int]:
    """Return how many input frames, and how many logits, an evaluation batch should hold."""
    return (2**15, 2**24) if device.type == "cpu" else (2**18, 2**29)


def should_merge_batches(device: torch.device) -> bool:
    """Return whether the batches of an update are faster in one pass, which saves launches."""
    return device.type != "cpu"


def should_round_sizes(device: torch.device) -> bool:
    """Return whether `device` plans kernels and captures graphs per shape, so few are best."""
    return device.type != "cpu"


def round_up_size(size: int, alignment: int = 1) -> int:
    """Round up by at most an eighth to one of few values, and to a power-of-two `alignment`."""
    multiple = max(alignment, 2 ** max(0, size.bit_length() - _SIZE_BITS))
    return size + -size % multiple

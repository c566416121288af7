import numpy as np
import pytest
import torch

from aac_datasets.backends.batch_memory import BufferPool


@pytest.mark.parametrize(
    "create_array",
    [
        lambda buffer: np.frombuffer(buffer, np.uint8),
        lambda buffer: np.ndarray(len(buffer), np.uint8, buffer),  # drops the memoryview
    ],
    ids=["frombuffer", "ndarray"],
)
def test_buffer_pool_reuses_only_unreferenced_memory(create_array):
    pool, random, live_arrays = BufferPool(), np.random.default_rng(0), {}
    reused_count = 0
    for value in range(200):
        array = create_array(pool.allocate(3_000_001))
        reused_count += 0 < array[0] == array[-1] < value  # it still has an earlier value
        array.fill(value)
        live_arrays[value] = torch.from_numpy(array[1:]) if value % 2 else array[1:]
        if len(live_arrays) > 6:
            expected = random.choice(list(live_arrays))
            assert (live_arrays.pop(expected)[::1000] == expected).all()
    assert reused_count > 140


def test_buffer_pool_allocates_more_than_a_slab():
    assert len(BufferPool().allocate(2**24 + 1)) == 2**24 + 1

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import linear, scaled_dot_product_attention

from aac_datasets.backends.cpu import QuantizedLinear, compute_attention
from tests.encoders.helpers import requires_x86


@requires_x86
@pytest.mark.parametrize("rectified", [False, True])
def test_quantized_linear_keeps_precision_for_any_row_scale(rectified):
    generator = torch.Generator().manual_seed(0)
    weight, rows = torch.randn(48, 96, generator=generator), torch.randn(5, 96, generator=generator)
    rows = rows.relu() if rectified else rows
    rows *= torch.tensor([1e-6, 1, 1e6, 0, -1])[:, None]
    weight[0] = 0
    actual = QuantizedLinear(weight, torch.zeros(48), rectified=rectified)(rows)
    expected = linear(rows, weight)
    limits = torch.tensor([0.03, 0.03, 0.03, 0, 0.1 if rectified else 0.03])
    assert ((actual - expected).norm(dim=1) <= limits * expected.norm(dim=1)).all()


AVX2_SCRIPT = """
import torch
from aac_datasets.backends.precision import get_fast_arithmetics, get_supported_arithmetics
from aac_datasets.backends.cpu import QuantizedLinear
assert get_supported_arithmetics(torch.device("cpu")) == ["int8"]
assert get_fast_arithmetics(torch.device("cpu")) == []
actual = QuantizedLinear(torch.ones(32, 64), torch.zeros(32), rectified=True)(torch.ones(8, 64))
torch.testing.assert_close(actual, torch.full((8, 32), 64.0))
"""


@requires_x86
def test_int8_without_vnni_is_correct_but_not_selected():
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run([sys.executable, "-c", AVX2_SCRIPT], env=limited, check=True)


@pytest.mark.parametrize("query_length", [3, 9], ids=["embedding_bag", "matmul"])
def test_compute_attention_matches_torch(query_length):
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(2, 4, query_length, 8, generator=generator)
    keys, values = torch.randn(2, 2, 4, 7, 8, generator=generator)
    mask = torch.zeros(2, 1, 1, 7)
    mask[0, ..., 5:] = -torch.inf
    with torch.no_grad():
        actual = compute_attention(queries, keys.mT.contiguous().mT, values, mask)
    torch.testing.assert_close(actual, scaled_dot_product_attention(queries, keys, values, mask))

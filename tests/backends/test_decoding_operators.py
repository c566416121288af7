import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from aac_datasets.backends.cpu import compute_attention, optimize_key_value_layout
from aac_datasets.backends.selection import SortedRows, select_top_k


@pytest.mark.parametrize("size", [2, 100, 768, 1100])
def test_select_top_k_equals_torch(size):
    torch.manual_seed(size)
    scores = torch.randn(5, size)
    scores[0, -2:] += 10  # beyond the last complete block
    torch.testing.assert_close(tuple(select_top_k(scores, 3)), tuple(scores.topk(min(3, size))))


@torch.no_grad()
def test_compute_attention_with_optimized_layout_equals_torch():
    torch.manual_seed(0)
    queries, (keys, values) = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 4, 11, 8)
    mask = torch.randn(2, 1, 1, 11)
    actual = compute_attention(queries, *optimize_key_value_layout(keys, values), mask)
    torch.testing.assert_close(actual, scaled_dot_product_attention(queries, keys, values, mask))


def test_sorted_rows_finds_every_column_despite_ties():
    torch.manual_seed(0)
    matrix = torch.randint(6, (3, 20)).float()
    matrix[0, :4] = torch.inf
    rows = SortedRows(matrix)
    columns = rows.get_columns(
        torch.arange(3)[:, None].expand(3, 20), torch.arange(20).expand(3, 20)
    )
    assert torch.equal(rows.values, matrix.sort().values)
    assert torch.equal(matrix.gather(1, columns), rows.values)
    assert columns.sort().values.tolist() == [list(range(20))] * 3

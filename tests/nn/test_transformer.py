import pytest
import torch
from torch import nn

from aac_datasets.nn.transformer import DecoderLayer, Dropout


def test_decoder_layer_initialization_equals_pytorch():
    torch.manual_seed(0)
    actual = DecoderLayer(16, 2, 24, 0.1).state_dict()
    torch.manual_seed(0)
    expected = nn.TransformerDecoderLayer(16, 2, 24).state_dict()
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("rate", [0.1, 0.2, 0.5])
def test_dropout_has_given_rate_and_preserves_mean(rate):
    torch.manual_seed(0)
    inputs = torch.ones(50_001, 4)
    outputs = Dropout(rate)(inputs)
    assert (outputs == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.01)
    assert outputs.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(Dropout(rate).eval()(inputs), inputs)

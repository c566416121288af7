import platform

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.golden import generate_waveform

# Depends on the processor alone, so that a torch without the private operators fails the test.
requires_x86 = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86-64 processor"
)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def compute_mean_cosine(actual, expected):
    return float(torch.cosine_similarity(actual, expected).mean())


def generate_clips(*counts, rate=32_000):
    return [(generate_waveform(count, rate, str(count)), rate) for count in counts]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **kwargs or {})

    @property
    def onednn_call_count(self):
        return self.names.count("mkldnn::_linear_pointwise")

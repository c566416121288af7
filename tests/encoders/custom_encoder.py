"""A custom audio encoder, written as docs/encoders.md describes."""

import torch

from aac_datasets.encoders import Encoder


class Projection(Encoder):
    sample_rate, frame_samples, min_samples = 8000, 80, 80

    def __init__(self, device="cpu"):
        self.matrix = torch.randn(80, 16, generator=torch.Generator().manual_seed(0))
        super().__init__("projection", 16, weights={"matrix": self.matrix}, device=device)

    def encode(self, waveforms):
        return [clip.unfold(0, 80, 80) @ self.matrix.to(clip.device) for clip in waveforms]

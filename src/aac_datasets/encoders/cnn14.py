"""CNN14 of PANNs (Kong et al., 2020)."""

from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, dropout, relu

from aac_datasets.encoders.audioset import CLASS_COUNT, AudioSetEncoder, AudioSetNetwork
from aac_datasets.features import mel_config

_MEL = mel_config("cnn14")
_DIM = 2048


class Cnn14(AudioSetNetwork):
    """The network, with the tensor names of the published checkpoint."""

    def __init__(self) -> None:
        super().__init__(_MEL)
        self.conv_block1 = ConvBlock(1, 64)
        self.conv_block2 = ConvBlock(64, 128)
        self.conv_block3 = ConvBlock(128, 256)
        self.conv_block4 = ConvBlock(256, 512)
        self.conv_block5 = ConvBlock(512, 1024)
        self.conv_block6 = ConvBlock(1024, _DIM, pool_size=1)
        self.fc1 = nn.Linear(_DIM, _DIM)
        self.fc_audioset = nn.Linear(_DIM, CLASS_COUNT)

    @property
    def conv_blocks(self) -> list[nn.Module]:
        return [self.get_submodule(f"conv_block{number}") for number in range(1, 7)]

    def forward_features(self, x: Tensor) -> Tensor:
        """Map (batch, 1, time, 64) to (batch, 2048, time // 32, 2)."""
        for block in self.conv_blocks:
            x = dropout(block(x), 0.2, self.training)
        return x

    def list_stages(self) -> list[list[nn.Module]]:
        return [[block] for block in self.conv_blocks]

    def forward_head(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc_audioset(relu(self.fc1(dropout(x, 0.5, self.training))))
        return logits


class ConvBlock(nn.Module):
    """Two 3x3 convolutions, each with batch norm and ReLU, then average pooling."""

    def __init__(self, in_channels: int, out_channels: int, pool_size: int = 2) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, kernel_size=3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.pool_size = pool_size

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.bn1(self.conv1(x)))
        x = relu(self.bn2(self.conv2(x)))
        return avg_pool2d(x, self.pool_size)


class Cnn14Encoder(AudioSetEncoder):
    """Returns (frames, 2048), a frame every 0.32 s."""

    family, architecture, title = "cnn14", "cnn14", "PANNs' CNN14"
    network_class, marker_key = Cnn14, "conv_block1.conv1.weight"
    mel, dim = _MEL, _DIM
    # Each block extends the receptive field by 2 positions: 126/32 frames, plus 2/32 for the STFT.
    window_frames, context_frames = 192, 4
    min_samples = 31 * mel.hop_length  # the shortest input that gives a frame

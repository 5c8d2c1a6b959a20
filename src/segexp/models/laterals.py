"""How a decoder level joins the signal from below with the encoder's."""

import torch
from torch import Tensor, nn

from segexp.models.layers import PLANE, Level


class Lateral(nn.Module):
    """`forward(below, lateral)` gives `out_channels`, which starts as the decoder's channels."""

    def __init__(self, channels: int, lateral_channels: int) -> None:
        super().__init__()
        self.out_channels = channels


class NoLateral(Lateral):
    def forward(self, below: Tensor, lateral: Tensor | None) -> Tensor:
        return below


class Concat(Lateral):
    def __init__(self, channels: int, lateral_channels: int) -> None:
        super().__init__(channels, lateral_channels)
        self.out_channels = channels + lateral_channels

    def forward(self, below: Tensor, lateral: Tensor) -> Tensor:
        return torch.cat([below, lateral], dim=1)


class Add(Lateral):
    def __init__(self, channels: int, lateral_channels: int, level: Level = PLANE) -> None:
        super().__init__(channels, lateral_channels)
        same = channels == lateral_channels
        self.match = (
            nn.Identity() if same else level.conv(lateral_channels, channels, 1, bias=False)
        )

    def forward(self, below: Tensor, lateral: Tensor) -> Tensor:
        return below + self.match(lateral)


class AttentionGate(Concat):
    """Oktay et al. 2018: the signal from below weighs each pixel of the lateral one."""

    def __init__(self, channels: int, lateral_channels: int, level: Level = PLANE) -> None:
        super().__init__(channels, lateral_channels)
        hidden = max(channels // 2, 4)
        self.gate = nn.Sequential(
            level.conv(self.out_channels, hidden, 1),
            nn.ReLU(inplace=True),
            level.conv(hidden, 1, 1),
            nn.Sigmoid(),
        )

    def forward(self, below: Tensor, lateral: Tensor) -> Tensor:
        attention = self.gate(super().forward(below, lateral))
        return super().forward(below, lateral * attention)


LATERALS: dict[str, type[Lateral]] = {
    "concat": Concat,
    "add": Add,
    "attention": AttentionGate,
    "none": NoLateral,
}

"""The box head (REC) and the mask head (RES)."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from edgeyard.models.nanomvg.layers import depthwise, pointwise, separable

# CenterNet starts every cell at this confidence, so that the background does not swamp the loss.
_PRIOR = 0.1


class CentreHead(nn.Module):
    """REC: CenterNet's heatmap, log size and offset of each box."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heatmap, self.size, self.offset = (
            nn.Sequential(*separable(channels, channels), nn.Conv2d(channels, outputs, 1))
            for outputs in (1, 2, 2)
        )
        nn.init.constant_(self.heatmap[-1].bias, math.log(_PRIOR / (1 - _PRIOR)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.heatmap(x), self.size(x), self.offset(x)


class MultiScaleRep(nn.Module):
    """MS-Rep, with MobileOne's three branches."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.wide = depthwise(channels, 3)
        self.narrow = depthwise(channels, 1)
        self.identity = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return (self.wide(x) + self.narrow(x) + self.identity(x)).relu()


class MaskHead(nn.Module):
    """RES: merges the pyramid from its deepest level up, into the mask's logits."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.entry = nn.Conv2d(widths[-1], widths[-1], 1, groups=widths[-1])
        self.rep = nn.ModuleList(map(MultiScaleRep, widths))
        self.narrow = nn.ModuleList(
            pointwise(deep, fine) for fine, deep in itertools.pairwise(widths)
        )
        self.classify = nn.Conv2d(widths[0], 2, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        x = self.rep[-1](self.entry(levels[-1]))
        for index in reversed(range(len(levels) - 1)):
            upsampled = functional.interpolate(self.narrow[index](x), levels[index].shape[2:])
            x = self.rep[index](levels[index] + upsampled)
        return self.classify(x)

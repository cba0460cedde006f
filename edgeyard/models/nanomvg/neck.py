"""The feature pyramid, and the Edge-Neighbour Mixture of Experts (equations 10 to 12)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyard.models.nanomvg.layers import depthwise, pointwise


class FeaturePyramid(nn.Module):
    """FPN: adds each upsampled level to the next finer one."""

    def __init__(self, inputs: Sequence[int], widths: Sequence[int]) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(map(pointwise, inputs, widths))
        self.narrow = nn.ModuleList(
            pointwise(deep, fine) for fine, deep in itertools.pairwise(widths)
        )
        self.smooth = nn.ModuleList(depthwise(width, 3) for width in widths)

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for index in reversed(range(len(stages))):
            x = self.lateral[index](stages[index])
            if levels:
                x = x + functional.interpolate(self.narrow[index](levels[0]), x.shape[2:])
            levels.insert(0, self.smooth[index](x).relu())
        return levels


class Sobel(nn.Module):
    """Fixed depthwise filters: the horizontal gradient plus the vertical one."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        across = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]).repeat(channels, 1, 1, 1)
        self.register_buffer("across", across, persistent=False)
        self.register_buffer("down", across.mT.contiguous(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        across = functional.conv2d(x, self.across, padding=1, groups=len(self.across))
        return across + functional.conv2d(x, self.down, padding=1, groups=len(self.down))


class EdgeNeighbourExperts(nn.Module):
    """EN-MoE: gates the features by an edge expert and a neighbourhood expert."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.edge = nn.Sequential(Sobel(channels), *depthwise(channels, 1))
        self.neighbour = depthwise(channels, 5)
        self.edge_gate = nn.Conv2d(channels, channels, 1)
        self.neighbour_gate = nn.Conv2d(channels, channels, 1)
        self.value = nn.Conv2d(channels, channels, 1)
        self.theta = nn.Parameter(torch.zeros(2))

    def forward(self, x: Tensor) -> Tensor:
        edge = self.edge_gate(functional.silu(self.edge(x))).sigmoid()
        neighbour = self.neighbour_gate(functional.silu(self.neighbour(x))).sigmoid()
        value, theta = self.value(x), self.theta.sigmoid()
        return theta[0] * (edge * value) + theta[1] * (neighbour * value) + x

"""Pieces that WaSR and eWaSR share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def global_mean(features: Tensor) -> Tensor:
    """Global average pooling, to (N, C, 1, 1)."""
    return features.mean((2, 3), keepdim=True)


def with_horizon(features: Tensor, imu: Tensor | None) -> Tensor:
    """Append the horizon mask, (N, H, W) or (N, 1, H, W), as the last channel."""
    if imu is None:
        raise ValueError("This model needs `imu`, a mask that is non-zero below the horizon.")
    mask = (imu[:, None] if imu.dim() == 3 else imu).to(features.dtype)
    return torch.cat([features, functional.interpolate(mask, features.shape[2:])], 1)


class AttentionRefinement(nn.Module):
    """ARM: scales each channel by a gate computed from the map's global average."""

    def __init__(self, channels: int, last: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 1)
        self.bn1 = nn.BatchNorm2d(channels)
        self.last = last

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.bn1(self.conv1(global_mean(x))).sigmoid()
        return x * global_mean(x) if self.last else x

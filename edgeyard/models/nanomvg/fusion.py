"""Triplet-Modal Dynamic Fusion: the paper's equations 1 to 9."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import DeformConv2d


class EfficientChannelAttention(nn.Module):
    """ECA: channel attention by a 1-D convolution over the channels' averages."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        kernel = int((math.log2(channels) + 1) / 2) | 1  # ECA-Net's rule: the nearest odd size
        self.conv = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.conv(x.mean((2, 3))[:, None]).sigmoid()
        return x * weights.reshape(len(x), -1, 1, 1)


class DeformableConv(nn.Module):
    """A 3x3 deformable convolution that predicts its own offsets."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(channels, 2 * 9, 3, padding=1)
        self.conv = DeformConv2d(channels, channels, 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)  # so that it starts as a plain convolution

    def forward(self, x: Tensor) -> Tensor:
        learning = self.training or torch.is_autocast_enabled(x.device.type)
        return (self._by_sampling if learning else self.conv)(x, self.offsets(x))

    def _by_sampling(self, x: Tensor, offsets: Tensor) -> Tensor:
        """The same by `grid_sample`: torchvision's kernel lacks BF16, and trains slowly on CPUs."""
        count, channels, height, width = x.shape
        down, across, rows, columns = torch.meshgrid(
            *(torch.arange(size, device=x.device) for size in (3, 3, height, width)), indexing="ij"
        )
        taps = torch.stack([columns + across, rows + down], -1).flatten(0, 1) - 0.5
        places = taps + offsets.float().unflatten(1, (9, 2)).flip(2).permute(0, 1, 3, 4, 2)
        grid = 2 * places.flatten(1, 2) / places.new_tensor([width, height]) - 1
        sampled = functional.grid_sample(x.float(), grid, align_corners=False)
        weight = self.conv.weight.flatten(1).expand(count, -1, -1)
        y = weight @ sampled.reshape(count, channels * 9, height * width)
        return (y + self.conv.bias[:, None]).unflatten(2, (height, width))


class PositionEncoding(nn.Module):
    """One learned vector for each position. It is resized to fit a checkpoint or an input."""

    def __init__(self, channels: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(1, channels, *size))

    def forward(self, x: Tensor) -> Tensor:
        return x + _resized(self.table, x)

    def fit_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Resize the table in a checkpoint's `state` to this module's size."""
        stored = state.get(f"{prefix}table")
        if stored is not None and stored.dim() == 4:
            state[f"{prefix}table"] = _resized(stored, self.table)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        self.fit_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def _resized(table: Tensor, like: Tensor) -> Tensor:
    if table.shape[2:] == like.shape[2:]:
        return table
    return functional.interpolate(table.float(), like.shape[2:], mode="bilinear")


class TripletFusion(nn.Module):
    """TMDF: fuses one stage of the image and of the radar, then attends to the text."""

    def __init__(
        self, channels: int, size: tuple[int, int], text_channels: int, radar: bool
    ) -> None:
        super().__init__()
        self.image = nn.Conv2d(channels, channels, 1, groups=channels)
        if radar:
            self.radar = nn.Conv2d(channels, channels, 1, groups=channels)
            self.eca = EfficientChannelAttention(channels)
        self.deform = DeformableConv(channels)
        self.position = PositionEncoding(channels, size)
        self.text = nn.Linear(text_channels, channels)

    def forward(self, image: Tensor, radar: Tensor | None, text: Tensor, real: Tensor) -> Tensor:
        """`real` (N, 1, tokens) is false for padding."""
        sensors = self.image(image)
        if radar is not None:
            sensors = sensors + self.eca(self.radar(radar))
        query = self.position(self.deform(sensors)).flatten(2)
        words = self.text(text).transpose(1, 2).masked_fill(~real, -1e4)
        # Equations 6 and 7 pool the same features, so the keys are the values.
        keys = functional.max_pool1d(words, 3, 2, 1) * functional.max_pool1d(real.float(), 3, 2, 1)
        similarity = keys.transpose(1, 2) @ query / math.sqrt(query.shape[1])
        return (keys @ similarity).reshape(image.shape)

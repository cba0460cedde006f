"""eWaSR's metaformer block and its four token mixers."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyard.errors import InputError
from edgeyard.models.maritime import AttentionRefinement


class ChannelMixer(nn.Module):
    """C: channel attention."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.arm = AttentionRefinement(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.arm(x)


class SpatialMixer(nn.Module):
    """S: spatial attention, from each pixel's mean and maximum over the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        summary = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * self.conv(summary).sigmoid()


class PoolingMixer(nn.Module):
    """P: PoolFormer's average pooling, minus the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()

    def forward(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x


class AttentionMixer(nn.Module):
    """A: multi-head self-attention over the pixels."""

    HEAD_CHANNELS = 32

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = max(1, channels // self.HEAD_CHANNELS)
        self.qkv = nn.Linear(channels, 3 * self.heads * self.HEAD_CHANNELS, bias=False)
        self.proj = nn.Linear(self.heads * self.HEAD_CHANNELS, channels)

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.flatten(2).transpose(1, 2)
        projected = self.qkv(pixels).unflatten(2, (3, self.heads, self.HEAD_CHANNELS))
        q, k, v = projected.permute(2, 0, 3, 1, 4).unbind(0)
        weights = (q @ k.transpose(2, 3) * self.HEAD_CHANNELS**-0.5).softmax(-1)
        mixed = self.proj((weights @ v).transpose(1, 2).flatten(2))
        return mixed.transpose(1, 2).reshape(x.shape)


MIXERS: dict[str, Callable[[int], nn.Module]] = {
    "A": AttentionMixer,
    "C": ChannelMixer,
    "P": PoolingMixer,
    "S": SpatialMixer,
}


class MetaformerBlock(nn.Module):
    """A token mixer and an MLP, each with a norm, a layer scale and a residual connection."""

    def __init__(self, channels: int, mixer: str) -> None:
        super().__init__()
        self.layer_scale_1 = nn.Parameter(torch.full((channels,), 1e-5))
        self.layer_scale_2 = nn.Parameter(torch.full((channels,), 1e-5))
        self.norm1 = nn.BatchNorm2d(channels)
        self.token_mixer = MIXERS[mixer](channels)
        self.norm2 = nn.BatchNorm2d(channels)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Conv2d(channels, 4 * channels, 1),
                act=nn.ReLU(),
                fc2=nn.Conv2d(4 * channels, channels, 1),
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.layer_scale_1[:, None, None] * self.token_mixer(self.norm1(x))
        return x + self.layer_scale_2[:, None, None] * self.mlp(self.norm2(x))


def metaformers(channels: int, letters: str | None) -> nn.Sequential:
    """A sequence of blocks, with the mixer that each letter names."""
    letters = str(letters or "")
    if not set(letters) <= set(MIXERS):
        raise InputError(
            f"'{letters}' is not a sequence of mixers. Use the letters {''.join(MIXERS)}."
        )
    return nn.Sequential(*(MetaformerBlock(channels, letter) for letter in letters))

"""Convolutions with their norm."""

from torch import nn


def depthwise(channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """A depthwise convolution and BatchNorm."""
    conv = nn.Conv2d(channels, channels, kernel, stride, kernel // 2, groups=channels, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels))


def pointwise(inputs: int, outputs: int) -> nn.Sequential:
    """A 1x1 convolution and BatchNorm."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))


def separable(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """A depthwise 3x3 and a pointwise convolution, each with BatchNorm and ReLU."""
    return nn.Sequential(
        *depthwise(inputs, 3, stride), nn.ReLU(), *pointwise(inputs, outputs), nn.ReLU()
    )

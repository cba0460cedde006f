"""WaSR (Bovcon and Kristan, 2021) and WaSR-Light. Names follow the published checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyard.models.backbones import create_backbone
from edgeyard.models.maritime import AttentionRefinement, global_mean, with_horizon

WIDE_DILATIONS = (6, 12, 18, 24)


class FeatureFusion(nn.Module):
    """FFM: concatenates two maps, and applies channel attention to the result."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 3, padding=1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 1)
        self.conv3 = nn.Conv2d(width, width, 1)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        if fine.shape[2:] != coarse.shape[2:]:
            coarse = functional.interpolate(coarse, fine.shape[2:])
        y = self.bn1(self.conv1(torch.cat([fine, coarse], 1))).relu()
        return y + y * self.conv3(self.conv2(global_mean(y))).sigmoid()


class AtrousPyramid(nn.Module):
    """ASPP: the sum of dilated convolutions."""

    def __init__(self, channels: int, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, width, 3, padding=dilation, dilation=dilation))
            for dilation in dilations
        )

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (conv(x) for conv in self.convs)
        return sum(others, first)


class PlainDecoder(nn.Module):
    """WaSR's decoder without the IMU."""

    def __init__(self, channels: Sequence[int], num_classes: int) -> None:
        super().__init__()
        c1, c2, _, c4 = channels
        self.arm1 = AttentionRefinement(c4)
        self.arm2 = nn.Sequential(AttentionRefinement(c2, last=True), nn.Conv2d(c2, c4, 1))
        self.ffm = FeatureFusion(c1 + c4, c4 // 2)
        self.aspp = AtrousPyramid(c4 // 2, num_classes, WIDE_DILATIONS)

    def forward(self, stages: list[Tensor], imu: Tensor | None) -> Tensor:
        c1, c2, _, c4 = stages
        return self.aspp(self.ffm(c1, self.arm1(c4) + self.arm2(c2)))


class HorizonDecoder(nn.Module):
    """WaSR's decoder with the IMU. `light` upsamples the stages of an undilated encoder."""

    def __init__(self, channels: Sequence[int], num_classes: int, light: bool) -> None:
        super().__init__()
        c1, c2, c3, c4 = channels
        self.light = light
        self.arm1 = AttentionRefinement(c4 + 1)
        self.aspp1 = AtrousPyramid(c4, 32, WIDE_DILATIONS[:3])
        self.ffm1 = FeatureFusion(c4 + 1 + 32, c3)
        self.arm2 = nn.Sequential(
            AttentionRefinement(c2 + 1, last=True), nn.Conv2d(c2 + 1, c3, 1, bias=False)
        )
        self.ffm = FeatureFusion(c1 + 1 + c3, c3)
        self.aspp = AtrousPyramid(c3, num_classes, WIDE_DILATIONS)

    def forward(self, stages: list[Tensor], imu: Tensor | None) -> Tensor:
        c1, c2, _, c4 = stages
        deep = self.ffm1(self.arm1(with_horizon(c4, imu)), self.aspp1(c4))
        mixed = self._upsample(deep, c2) + self.arm2(with_horizon(c2, imu))
        return self.aspp(self.ffm(with_horizon(c1, imu), self._upsample(mixed, c1)))

    def _upsample(self, x: Tensor, like: Tensor) -> Tensor:
        if not self.light:
            return x
        return functional.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True)


class WaSR(nn.Module):
    """Takes a normalised RGB image and its horizon mask. Gives logits at a quarter of the size."""

    def __init__(self, imu: bool = True, depth: int = 101, num_classes: int = 3) -> None:
        super().__init__()
        dilated = [False, True, True]
        self.backbone = create_backbone(f"resnet{depth}", replace_stride_with_dilation=dilated)
        channels = self.backbone.channels
        self.decoder = (
            HorizonDecoder(channels, num_classes, light=False)
            if imu
            else PlainDecoder(channels, num_classes)
        )

    def forward(self, image: Tensor, imu: Tensor | None = None) -> Tensor:
        return self.decoder(self.backbone(image), imu)


class WaSRLight(nn.Module):
    """WaSR's decoder with IMU, on an undilated encoder."""

    def __init__(self, backbone: str = "resnet18", num_classes: int = 3) -> None:
        super().__init__()
        self.backbone = create_backbone(backbone)
        self.decoder = HorizonDecoder(self.backbone.channels, num_classes, light=True)

    def forward(self, image: Tensor, imu: Tensor) -> Tensor:
        return self.decoder(self.backbone(image), imu)

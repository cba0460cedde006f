"""eWaSR (Teršek, Žust and Kristan, 2023). Attribute names follow the published checkpoints."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyard.models.backbones import create_backbone
from edgeyard.models.maritime import with_horizon
from edgeyard.models.metaformer import metaformers

DECODER_CHANNELS = 256


class SemanticInjection(nn.Module):
    """SIM: gates one stage's features by its share of the tokens."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_lc = nn.Conv2d(channels, DECODER_CHANNELS, 1)
        self.bn_lc = nn.BatchNorm2d(DECODER_CHANNELS)
        self.conv_gc = nn.Conv2d(channels, DECODER_CHANNELS, 1)
        self.bn_gc = nn.BatchNorm2d(DECODER_CHANNELS)
        self.conv_gc1 = nn.Conv2d(channels, DECODER_CHANNELS, 1)
        self.bn_gc1 = nn.BatchNorm2d(DECODER_CHANNELS)

    def forward(self, local: Tensor, tokens: Tensor) -> Tensor:
        tokens = functional.interpolate(tokens, local.shape[2:])
        gate = self.bn_gc(self.conv_gc(tokens)).sigmoid()
        return self.bn_lc(self.conv_lc(local)) * gate + self.bn_gc1(self.conv_gc1(tokens))


class Decoder(nn.Module):
    """eWaSR's decoder. It takes the stages deepest first, as the checkpoints number them."""

    def __init__(
        self,
        channels: Sequence[int],
        num_classes: int,
        imu: bool,
        mixer: str,
        enricher: str,
        project: bool,
    ) -> None:
        super().__init__()
        self.imu, self.project = imu, project
        self.channels = [width // 2 if project else width for width in channels]
        if project:
            for number, width in enumerate(channels, 1):
                self.add_module(f"convs_project{number}", nn.Conv2d(width, width // 2, 1))
        self.metaformers = metaformers(sum(self.channels), mixer)
        self.metaformers_skip2 = metaformers(self.channels[2], enricher)
        for number, width in enumerate(self.channels, 1):
            self.add_module(f"sim{number}", SemanticInjection(width))
        width = DECODER_CHANNELS + imu
        self.seg_head = nn.Sequential(
            OrderedDict(
                conv=nn.Conv2d(width, width, 1),
                bn=nn.BatchNorm2d(width),
                act=nn.ReLU6(),
                conv1=nn.Conv2d(width, num_classes, 1),
            )
        )

    def forward(self, stages: list[Tensor], imu: Tensor | None) -> Tensor:
        if self.project:
            stages = [getattr(self, f"convs_project{n}")(x) for n, x in enumerate(stages, 1)]
        c4, c3, c2, c1 = stages
        token_size = [(side + 1) // 2 for side in c4.shape[2:]]
        pooled = [functional.adaptive_avg_pool2d(stage, token_size) for stage in stages]
        t4, t3, t2, t1 = self.metaformers(torch.cat(pooled, 1)).split(self.channels, 1)
        deeper = [self.sim1(c4, t4), self.sim2(c3, t3), self.sim3(self.metaformers_skip2(c2), t2)]
        fused = self.sim4(c1, t1)
        for features in deeper:
            fused = fused + functional.interpolate(features, c1.shape[2:], mode="bilinear")
        return self.seg_head(with_horizon(fused, imu) if self.imu else fused)


class EWaSR(nn.Module):
    """Takes a normalised RGB image and its horizon mask. Gives logits at a quarter of the size."""

    def __init__(
        self,
        imu: bool = True,
        backbone: str = "resnet18",
        num_classes: int = 3,
        mixer: str = "CCCCSS",
        enricher: str = "SS",
        project: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = create_backbone(backbone)
        deepest_first = self.backbone.channels[::-1]
        self.decoder = Decoder(deepest_first, num_classes, imu, mixer, enricher, project)

    def forward(self, image: Tensor, imu: Tensor | None = None) -> Tensor:
        return self.decoder(self.backbone(image)[::-1], imu)

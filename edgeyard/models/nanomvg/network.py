"""The whole of NanoMVG."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from edgeyard.errors import InputError
from edgeyard.models.backbones import STRIDES, create_backbone
from edgeyard.models.nanomvg.encoders import RadarEncoder, TextEncoder
from edgeyard.models.nanomvg.fusion import TripletFusion
from edgeyard.models.nanomvg.heads import CentreHead, MaskHead
from edgeyard.models.nanomvg.layers import pointwise
from edgeyard.models.nanomvg.neck import EdgeNeighbourExperts, FeaturePyramid


class Prediction(NamedTuple):
    """Maps at a quarter of the input's size. Pairs are (x, y), in cells."""

    heatmap: Tensor  # the logit of a box's centre lying in the cell
    log_size: Tensor
    offset: Tensor  # of the centre, from the cell's corner
    mask_logits: Tensor  # background, object


class NanoMVG(nn.Module):
    """Takes an image, a tokenised prompt and a radar map. Gives a `Prediction`."""

    def __init__(
        self,
        backbone: str = "timm/mobilenetv4_conv_small",
        text_encoder: str = "mobilebert",
        text_layers: int | None = None,
        radar: bool = True,
        size: Sequence[int] = (640, 640),
        stage_widths: Sequence[int] = (32, 64, 96, 128),
        fpn_widths: Sequence[int] = (64, 96, 192, 912),
    ) -> None:
        super().__init__()
        if any(side % STRIDES[-1] for side in size):
            raise InputError(f"NanoMVG's sides are multiples of {STRIDES[-1]}. Change the size.")
        self.backbone = create_backbone(
            backbone, **{"img_size": size} if "swin" in backbone else {}
        )
        self.project = nn.ModuleList(
            nn.Identity() if channels == width else pointwise(channels, width)
            for channels, width in zip(self.backbone.channels, stage_widths, strict=True)
        )
        self.radar_encoder = RadarEncoder(stage_widths) if radar else None
        self.text_encoder = TextEncoder(text_encoder, text_layers)
        self.fusion = nn.ModuleList(
            TripletFusion(
                width, (size[0] // stride, size[1] // stride), self.text_encoder.channels, radar
            )
            for width, stride in zip(stage_widths, STRIDES, strict=True)
        )
        self.fpn = FeaturePyramid(stage_widths, fpn_widths)
        self.experts = nn.ModuleList(map(EdgeNeighbourExperts, fpn_widths))
        self.box_head = CentreHead(fpn_widths[0])
        self.mask_head = MaskHead(fpn_widths)

    def forward(
        self, image: Tensor, input_ids: Tensor, attention_mask: Tensor, radar: Tensor | None = None
    ) -> Prediction:
        if (radar is None) != (self.radar_encoder is None):
            raise ValueError("Give `radar` if, and only if, the model was built with it.")
        text, real = self.text_encoder(input_ids, attention_mask), attention_mask[:, None] > 0
        echoes = self.radar_encoder(radar) if self.radar_encoder else [None] * len(STRIDES)
        stages = zip(self.fusion, self.project, self.backbone(image), echoes, strict=True)
        fused = [fuse(project(seen), echo, text, real) for fuse, project, seen, echo in stages]
        levels = [experts(x) for experts, x in zip(self.experts, self.fpn(fused), strict=True)]
        heatmap, log_size, offset = self.box_head(levels[0])
        return Prediction(heatmap, log_size, offset, self.mask_head(levels))

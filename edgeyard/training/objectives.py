"""Each task's loss, and the training settings of its paper."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeyard.manifest import TaskSpec
from edgeyard.training import losses

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Schedule:
    """The optimiser and the learning-rate schedule."""

    optimizer: str
    lr: float
    decay: Literal["polynomial", "cosine"]
    epochs: int
    momentum: float = 0.9
    weight_decay: float = 1e-4
    # The image encoder's rate, as a share of `lr`.
    backbone_share: float = 1.0
    # Epochs without a better validation loss before it stops.
    patience: int | None = None
    batch_size: int = 16


class Objective(nn.Module):
    """Called with the model, its inputs and the targets; returns the loss."""

    schedule: Schedule

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__()
        self.spec = spec


def _upsampled(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.interpolate(logits.float().contiguous(), labels.shape[1:], mode="bilinear")


class SegmentationObjective(Objective):
    """WaSR's loss: focal loss, plus the separation of water's features from obstacles'."""

    schedule = Schedule(
        "rmsprop", 1e-5, "polynomial", 200, weight_decay=1e-6, backbone_share=0.1, patience=20
    )
    SEPARATION = 0.01

    def forward(self, model: nn.Module, inputs: Batch, targets: Batch) -> Tensor:
        stages: list[Tensor] = []
        with model.backbone.register_forward_hook(lambda _, __, found: stages.extend(found)):
            logits = model(**inputs)
        labels, classes = targets["mask"].long(), self.spec.classes
        loss = losses.focal(_upsampled(logits, labels), labels)
        if "water" not in classes or "obstacle" not in classes:
            return loss
        water, obstacle = (labels == classes.index(name) for name in ("water", "obstacle"))
        return loss + self.SEPARATION * losses.separation(stages[2].float(), water, obstacle)


class GroundingObjective(Objective):
    """NanoMVG's loss: box and mask terms, weighted by their learned uncertainty."""

    schedule = Schedule("sgd", 1e-3, "cosine", 80, momentum=0.937, weight_decay=5e-4)
    OFFSET = 0.1

    def __init__(self, spec: TaskSpec) -> None:
        super().__init__(spec)
        self.log_sigma = nn.Parameter(torch.zeros(2))

    def forward(self, model: nn.Module, inputs: Batch, targets: Batch) -> Tensor:
        heatmap, log_size, offset, mask_logits = (y.float() for y in model(**inputs))
        centres = targets["heatmap"][:, 0] == 1
        rows = (maps.permute(0, 2, 3, 1)[centres] for maps in (offset, log_size, targets["boxes"]))
        shift, size = losses.offset_and_size(*rows)
        boxes = losses.centre_focal(heatmap, targets["heatmap"]) + self.OFFSET * shift + size
        labels = targets["mask"].long()
        logits = _upsampled(mask_logits, labels)
        masks = losses.dice(logits, labels) + losses.focal(logits, labels)
        return losses.by_uncertainty(torch.stack([boxes, masks]), self.log_sigma)


class ClassificationObjective(Objective):
    """Cross-entropy."""

    schedule = Schedule("adamw", 3e-4, "cosine", 30, batch_size=32)

    def forward(self, model: nn.Module, inputs: Batch, targets: Batch) -> Tensor:
        return functional.cross_entropy(model(inputs["image"]), targets["label"])

"""The terms of WaSR's and NanoMVG's objectives."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import complete_box_iou_loss

from edgeyard.data.labels import IGNORED

FEWEST_CELLS = 5


def focal(logits: Tensor, labels: Tensor, gamma: float = 2.0) -> Tensor:
    """Focal loss, averaged over the labelled pixels. NanoMVG's equation 18."""
    surprise = functional.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="none")
    weighted = (1 - (-surprise).exp()) ** gamma * surprise
    return weighted.sum() / (labels != IGNORED).sum().clamp(min=1)


def separation(features: Tensor, water: Tensor, obstacle: Tensor) -> Tensor:
    """WaSR's separation loss: the variance of water's features, over obstacles' distance.

    The masks `water` and `obstacle` are (N, H, W).
    """
    masks = torch.stack([water, obstacle], 1).to(features.dtype)
    water, obstacle = functional.adaptive_avg_pool2d(masks, features.shape[2:]).split(1, 1)
    if min(water.sum(), obstacle.sum()) < FEWEST_CELLS:
        return features.new_zeros(())

    def mean(values: Tensor, over: Tensor) -> Tensor:
        return (values * over).sum((0, 2, 3), keepdim=True) / over.sum()

    distances = (features - mean(features, water)).square()
    return (mean(distances, water) / (mean(distances, obstacle) + 1e-6)).mean()


def centre_focal(logits: Tensor, target: Tensor, alpha: float = 2.0, beta: float = 4.0) -> Tensor:
    """CenterNet's focal loss, equation 13. `target` is a Gaussian with 1 at each centre."""
    score, centres = logits.sigmoid(), target == 1
    hits = (1 - score) ** alpha * functional.logsigmoid(logits)
    misses = (1 - target) ** beta * score**alpha * functional.logsigmoid(-logits)
    return -torch.where(centres, hits, misses).sum() / centres.sum().clamp(min=1)


def offset_and_size(offset: Tensor, log_size: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The L1 and CIoU losses of equations 14 and 15. `boxes` has offsets and sizes, in cells."""

    def corners(centre: Tensor, size: Tensor) -> Tensor:
        return torch.cat([centre - size / 2, centre + size / 2], 1)

    true_offset, true_size = boxes.split(2, 1)
    predicted = corners(offset, log_size.clamp(max=10).exp())
    overlap = complete_box_iou_loss(predicted, corners(true_offset, true_size), "sum")
    count = max(1, len(boxes))
    return (offset - true_offset).abs().sum() / count, overlap / count


def dice(logits: Tensor, labels: Tensor) -> Tensor:
    """Dice loss of the second class, averaged over the samples. Equation 17."""
    score, true = logits.softmax(1)[:, 1] * (labels != IGNORED), labels == 1
    total = score.sum((1, 2)) + true.sum((1, 2))
    return (1 - (2 * (score * true).sum((1, 2)) + 1e-6) / (total + 1e-6)).mean()


def by_uncertainty(losses: Tensor, log_sigma: Tensor) -> Tensor:
    """The sum of losses weighted by their learned uncertainty. Equation 20."""
    return (losses / (2 * (2 * log_sigma).exp()) + log_sigma).sum()

"""Samples as the tensors that a model and its objective take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from edgeyard.data import frames
from edgeyard.data.labels import IGNORED
from edgeyard.data.samples import Samples
from edgeyard.errors import InputError
from edgeyard.manifest import FrameSpec
from edgeyard.models.backbones import STRIDES
from edgeyard.tasks.base import FrameTask
from edgeyard.training.augment import augmented

# CenterNet sizes each peak so that a box centred anywhere on it keeps about this IoU.
_OVERLAP = 0.7


@dataclass(eq=False)
class Examples(Dataset):
    """A data set of inputs and targets. The task preprocesses them, exactly as the bundle will."""

    samples: Samples
    indices: Sequence[int]
    task: FrameTask
    augment: bool

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        try:
            return self._example(self.indices[index])
        except InputError as error:  # raised in a worker, it would come wrapped in a traceback
            return error

    def _example(self, index: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        (sample,) = self.samples.read([index], truth=True)
        if self.augment:
            random = np.random.RandomState(torch.randint(2**31, ()).item())
            sample = augmented(sample, self.task.auxiliary, random)
        truth, frame, shape = sample.truth or {}, self.task.spec.frame, sample.inputs["image"].shape
        inputs = self.task.source_inputs(sample.inputs)
        inputs = {name: x[0].copy() for name, x in inputs.items()}
        if "label" in truth:
            return inputs, truth
        mask = truth.get("mask", np.full(shape[:2], IGNORED, np.uint8))
        targets = {"mask": frames.fit(mask, frame, "nearest-centre", fill=IGNORED)}
        if "boxes" in truth:
            targets |= centre_targets(truth["boxes"], shape, frame)
        return inputs, targets


def collate(examples: list[Any]) -> Any:
    """Stack examples into a batch, or pass on the first error among them."""
    errors = (example for example in examples if isinstance(example, InputError))
    return next(errors, None) or default_collate(examples)


def centre_targets(
    boxes: np.ndarray, shape: tuple[int, ...], frame: FrameSpec
) -> dict[str, np.ndarray]:
    """A Gaussian peak for each box, and at its centre the offset and the size, in cells."""
    place, cells = frames.placement(shape, frame), np.array(frame.size[::-1]) // STRIDES[0]
    scale = np.array([place.width, place.height]) / shape[1::-1]
    corners = (boxes.reshape(-1, 2, 2) * scale + (place.left, place.top)) / STRIDES[0]
    heatmap, maps = np.zeros(cells[::-1], np.float32), np.zeros((4, *cells[::-1]), np.float32)
    rows, columns = np.ogrid[: cells[1], : cells[0]]
    for low, high in corners:
        centre, size = (low + high) / 2, np.maximum(high - low, 0.1)
        x, y = cell = centre.astype(int).clip(0, cells - 1)
        reach = _OVERLAP * size.sum()
        radius = math.sqrt(reach**2 + 4 * _OVERLAP * (1 - _OVERLAP) * size.prod()) - reach
        sigma = (2 * int(radius) + 1) / 6
        peak = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma**2))
        np.maximum(heatmap, peak, out=heatmap)
        maps[:, y, x] = *(centre - cell), *size
    return {"heatmap": heatmap[None], "boxes": maps}

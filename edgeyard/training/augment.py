"""Augmentation: one random warp for a frame, its auxiliary inputs and its labels."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from edgeyard.data import frames
from edgeyard.data.auxiliary import AuxiliaryInput
from edgeyard.data.labels import IGNORED
from edgeyard.data.samples import Sample


def augmented(
    sample: Sample, auxiliary: Sequence[AuxiliaryInput], random: np.random.RandomState
) -> Sample:
    """The sample scaled, rotated, shifted, perhaps mirrored, and lit differently."""
    inputs, truth = dict(sample.inputs), dict(sample.truth or {})
    shape = inputs["image"].shape
    whole = any(each.needs_whole_frame for each in auxiliary)
    mirror = all(each.can_mirror(inputs[each.name]) for each in auxiliary)
    warp = _random_warp(random, shape, whole, mirror)
    image = frames.warp(inputs["image"], warp, cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)
    # The hue stays, since a sentence or a class can name a colour.
    gain = random.uniform(0.8, 1.2) * random.uniform(0.95, 1.05, 3)
    inputs["image"] = cv2.transform(image, np.c_[np.diag(gain), [random.uniform(-15, 15)] * 3])
    inputs |= {each.name: each.warp(inputs[each.name], warp, shape) for each in auxiliary}
    if "mask" in truth:
        fill = 0 if "boxes" in truth else IGNORED  # no labelled object lies outside the frame
        truth["mask"] = frames.warp(
            truth["mask"], warp, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, fill
        )
    if "boxes" in truth:
        corners = truth["boxes"].reshape(-1, 2, 2) @ warp[:, :2].T + warp[:, 2]
        truth["boxes"] = np.sort(corners, 1).reshape(-1, 4)
    return replace(sample, inputs=inputs, truth=truth)


def _random_warp(
    random: np.random.RandomState, shape: tuple[int, ...], whole: bool, mirror: bool
) -> np.ndarray:
    """A 2x3 affine matrix. With `whole` it neither crops nor rotates."""
    size = np.array(shape[1::-1])
    scale, angle = random.uniform(0.9, 1.25), random.uniform(-8, 8)
    if whole:
        scale, angle = min(1, random.uniform(0.85, 1.15)), 0
    warp = cv2.getRotationMatrix2D(tuple(size / 2), angle, scale)
    warp[:, 2] += random.uniform(-0.5, 0.5, 2) * size * abs(1 - scale)
    if random.uniform() < 0.5 and mirror:
        warp[0] = (0, 0, size[0]) - warp[0]
    return warp

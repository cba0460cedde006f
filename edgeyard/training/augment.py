"""One random warp for a frame and for everything that lies on it."""

import re
from dataclasses import replace

import cv2
import numpy as np

from edgeyard.data import radar
from edgeyard.data.samples import Sample
from edgeyard.tasks.segmentation import IGNORED

# A mirror would make these sentences false.
_SIDED = re.compile(r"left|right|port|starboard|clock", re.IGNORECASE)


def augmented(sample: Sample, random: np.random.RandomState) -> Sample:
    inputs, truth = dict(sample.inputs), dict(sample.truth or {})
    shape = inputs["image"].shape
    warp = _warp(random, shape, inputs.get("prompt"))

    def moved(plane: np.ndarray, method: int, border: int, fill: int = 0) -> np.ndarray:
        centred = warp.copy()  # OpenCV counts from a pixel's centre, and boxes from its corner
        centred[:, 2] += warp[:, :2].sum(1) / 2 - 0.5
        return cv2.warpAffine(plane, centred, shape[1::-1], None, method, border, fill)

    image = moved(inputs["image"], cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)
    # Hue stays, since a prompt or a class can name a colour.
    gain = random.uniform(0.8, 1.2) * random.uniform(0.95, 1.05, 3)
    inputs["image"] = cv2.transform(image, np.c_[np.diag(gain), [random.uniform(-15, 15)] * 3])
    if "imu" in inputs:
        horizon = cv2.resize(inputs["imu"], shape[1::-1], interpolation=cv2.INTER_NEAREST)
        inputs["imu"] = moved(horizon, cv2.INTER_NEAREST, cv2.BORDER_REPLICATE)
    if "radar" in inputs:
        points = radar.points_in_view(inputs["radar"], shape)
        inputs["radar"] = np.hstack([points[:, :2] @ warp[:, :2].T + warp[:, 2], points[:, 2:]])
    if "mask" in truth:
        outside = 0 if "prompt" in inputs else IGNORED
        truth["mask"] = moved(truth["mask"], cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, outside)
    if "boxes" in truth:
        corners = truth["boxes"].reshape(-1, 2, 2) @ warp[:, :2].T + warp[:, 2]
        truth["boxes"] = np.sort(corners, 1).reshape(-1, 4)
    return replace(sample, inputs=inputs, truth=truth)


def _warp(random: np.random.RandomState, shape: tuple[int, ...], prompt: str | None) -> np.ndarray:
    """With a prompt it only shrinks and shifts, so that all that the sentence needs stays seen."""
    size = np.array(shape[1::-1])
    scale, angle = random.uniform(0.9, 1.25), random.uniform(-8, 8)
    if prompt:
        scale, angle = min(1, random.uniform(0.85, 1.15)), 0
    warp = cv2.getRotationMatrix2D(tuple(size / 2), angle, scale)
    warp[:, 2] += random.uniform(-0.5, 0.5, 2) * size * abs(1 - scale)
    if random.uniform() < 0.5 and not _SIDED.search(prompt or ""):
        warp[0] = (0, 0, size[0]) - warp[0]
    return warp

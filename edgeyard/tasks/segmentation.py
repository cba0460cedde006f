"""A class for each pixel."""

import colorsys
from typing import Any

import cv2
import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.data import frames
from edgeyard.errors import InputError
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import Files, FrameTask, Inputs
from edgeyard.tasks.metrics.base import Scorer
from edgeyard.tasks.metrics.forecast import (
    Forecaster,
    MaskForecaster,
    is_softmax,
    sure_pixels,
    to_logits,
)
from edgeyard.tasks.metrics.masks import MaskScorer
from edgeyard.tasks.outputs import OutputFolder

MOST_CLASSES = 255
# The label of a pixel that is neither learnt from nor scored.
IGNORED = 255
# WaSR's colours for obstacle, water and sky, then hues spaced by the golden ratio.
PALETTE = np.array(
    [(247, 195, 37), (41, 167, 224), (90, 75, 164)]
    + [np.multiply(colorsys.hsv_to_rgb(n * 0.618 % 1, 0.7, 0.9), 255) for n in range(253)],
    np.uint8,
)


class Segmentation(FrameTask):
    def __init__(self, spec: TaskSpec, files: Files) -> None:
        super().__init__(spec, files)
        self.require_whole_frame()
        if len(spec.classes) > MOST_CLASSES:
            raise InputError(f"A mask holds up to {MOST_CLASSES} classes. Use fewer.")
        if spec.horizon:
            self.input_names = ("image", "imu")

    def _preprocess(self, inputs: Inputs) -> dict[str, np.ndarray]:
        feeds = super()._preprocess(inputs)
        if self.spec.horizon:
            feeds["imu"] = self._horizon(inputs["imu"], np.shape(inputs["image"]))[None, None]
        return feeds

    def _horizon(self, given: Any, frame_shape: tuple[int, ...]) -> np.ndarray:
        mask = np.squeeze(given)
        if mask.ndim != 2 or mask.dtype.kind not in "biuf":
            raise InputError(
                f"Expected imu as a mask of shape (H, W), non-zero below the horizon, and got "
                f"shape {np.shape(given)}. edgeyard.horizon_mask makes one from roll and pitch."
            )
        mask = (mask != 0).view(np.uint8)
        if self.spec.frame.fit != "stretch":
            mask = cv2.resize(mask, frame_shape[1::-1], interpolation=cv2.INTER_NEAREST)
        return np.ascontiguousarray(frames.fit(mask, self.spec.frame, "nearest"))

    def postprocess(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        shape = np.shape(inputs["image"])
        first, *others = self._planes(outputs)
        # A running maximum over each class's lead on the first: NumPy's argmax across planes is
        # several times slower, and enlarging is linear, so the first plane need not be enlarged.
        mask = np.zeros(shape[:2], np.uint8)
        best: Any = 0
        for index, plane in enumerate(others, 1):
            lead = frames.to_frame(plane - first, shape, self.spec.frame)
            np.maximum(mask, (lead > best).view(np.uint8) * np.uint8(index), out=mask)
            if index < len(others):
                best = np.maximum(lead, best, out=lead)
        return {"mask": mask}

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        folder.save_mask(name, answer["mask"])
        colours = cv2.applyColorMap(answer["mask"], PALETTE[:, None])
        folder.save_overlay(name, cv2.addWeighted(inputs["image"], 0.55, colours, 0.45, 0))

    def scorer(self, danger_zone: np.ndarray | None = None) -> Scorer:
        return MaskScorer(self.spec.classes, danger_zone)

    def forecaster(self) -> Forecaster:
        return MaskForecaster(self.spec.classes)

    def as_truth(self, outputs: Tensors, inputs: Inputs, weighed: bool) -> dict[str, Any]:
        truth = self.postprocess(outputs, inputs)
        if weighed:
            shape, logits = np.shape(inputs["image"]), self._planes(outputs)
            best = second = np.full(shape[:2], -np.inf, np.float32)
            for plane in logits:
                enlarged = frames.to_frame(plane, shape, self.spec.frame)
                second = np.maximum(second, np.minimum(best, enlarged))
                best = np.maximum(best, enlarged)
            if logits.min() >= 0 and logits.max() <= 1:
                best, second = to_logits(np.array([best, second]), is_softmax(logits))
            truth |= {"lead": best - second, "sure": sure_pixels(best - second)}
        return truth

    def example(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        sample = super().example(size)
        if self.spec.horizon:
            height, width = sample["image"].shape[:2]
            rows, columns = np.ogrid[:height, :width]
            sample["imu"] = (rows / height > 0.35 + 0.15 * columns / width).astype(np.uint8)
        return sample

    def _planes(self, outputs: Tensors) -> np.ndarray:
        """One for each class. A single plane is the second class's logit or probability."""
        scores = outputs["logits"][0]
        if len(scores) > 1:
            return scores
        return np.concatenate([1 - scores if self.spec.sigmoid else np.zeros_like(scores), scores])

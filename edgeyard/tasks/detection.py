"""Boxes and their classes, from a YOLO-style head."""

from typing import Any

import cv2
import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import Files, Inputs
from edgeyard.tasks.boxes import MOST_BOXES, BoxTask
from edgeyard.tasks.outputs import OutputFolder

SAME_OBJECT_IOU = 0.6
_MOST_CANDIDATES = 3000


class Detection(BoxTask):
    """Each candidate is a centre and a size in the input's pixels, then scores from 0 to 1."""

    output_names, headline = ("predictions",), "AP50-95"

    def __init__(self, spec: TaskSpec, files: Files) -> None:
        super().__init__(spec, files)
        self.require_whole_frame()

    def _answer(self, outputs: Tensors, shape: tuple[int, ...], least: float) -> dict[str, Any]:
        rows, first = outputs["predictions"][0], 4 + self.spec.objectness
        if len(rows) == first + len(self.spec.classes):
            rows = rows.T
        scores = rows[:, first:].max(1) * (rows[:, 4] if self.spec.objectness else 1)
        kept = np.flatnonzero(scores >= least)
        kept = kept[np.argsort(-scores[kept], kind="stable")[:_MOST_CANDIDATES]]
        rows, scores = rows[kept], scores[kept]
        classes, low = rows[:, first:].argmax(1), rows[:, :2] - rows[:, 2:4] / 2
        sized = np.hstack([low, rows[:, 2:4]]).tolist()
        best = cv2.dnn.NMSBoxesBatched(sized, scores.tolist(), classes.tolist(), 0, SAME_OBJECT_IOU)
        best = np.array(best, int).ravel()[:MOST_BOXES]
        corners = np.stack([low, low + rows[:, 2:4]], 1)[best]
        return self._on_frame(corners, shape, scores=scores[best], classes=classes[best])

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        names = [self.spec.classes[index] for index in answer["classes"]]
        self._save_boxes(folder, name, inputs["image"].copy(), answer, "class", names)

"""Boxes and their classes, from a YOLO-style head."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import Files, Inputs
from edgeyard.tasks.boxes import MOST_BOXES, BoxTask
from edgeyard.tasks.outputs import OutputFolder

SAME_OBJECT_IOU = 0.6
_MOST_CANDIDATES = 3000


@dataclass(frozen=True)
class Head:
    """The layout of a detector's output."""

    form: str
    # Whether each candidate is a row, and not a column.
    in_rows: bool
    # Whether an object's confidence comes before its classes'.
    objectness: bool = False


HEADS = {
    "yolov8": Head("1x(4+CLASSES)xN", in_rows=False),
    "yolov8-rows": Head("1xNx(4+CLASSES)", in_rows=True),
    "yolov5": Head("1xNx(5+CLASSES)", in_rows=True, objectness=True),
    "yolov5-columns": Head("1x(5+CLASSES)xN", in_rows=False, objectness=True),
    "end-to-end": Head("1xNx6 of corners, score and class", in_rows=True),
}


class Detection(BoxTask):
    """Each candidate is a centre and a size in the input's pixels, then scores from 0 to 1.

    An end-to-end head has chosen its boxes already, and gives corners, a score and a class.
    """

    output_names, headline = ("predictions",), "AP50-95"

    def __init__(self, spec: TaskSpec, files: Files) -> None:
        super().__init__(spec, files)
        self.require_whole_frame()

    def _answer(self, outputs: Tensors, shape: tuple[int, ...], least: float) -> dict[str, Any]:
        rows, first, head = outputs["predictions"][0], 4 + self.spec.objectness, self.spec.head
        if head == "end-to-end":
            return self._chosen_boxes(rows, shape, least)
        if not HEADS[head].in_rows if head else len(rows) == first + len(self.spec.classes):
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

    def _chosen_boxes(
        self, rows: np.ndarray, shape: tuple[int, ...], least: float
    ) -> dict[str, Any]:
        rows = rows[rows[:, 4] >= least]
        rows = rows[np.argsort(-rows[:, 4], kind="stable")[:MOST_BOXES]]
        classes = rows[:, 5].round().astype(np.int64)
        if (highest := classes.max(initial=0)) >= len(self.spec.classes):
            raise InputError(
                f"The model gives class {highest}, and the bundle names {len(self.spec.classes)}. "
                "Export it again with all of them in --classes."
            )
        corners = rows[:, :4].reshape(-1, 2, 2)
        return self._on_frame(corners, shape, scores=rows[:, 4], classes=classes)

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        names = [self.spec.classes[index] for index in answer["classes"]]
        self._save_boxes(folder, name, inputs["image"].copy(), answer, "class", names)

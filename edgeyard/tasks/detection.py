"""Detection: boxes and their classes, from a YOLO-style head."""

from dataclasses import replace
from typing import Any, ClassVar

import cv2
import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.data.labels import BoxLabels
from edgeyard.errors import InputError
from edgeyard.manifest import TaskSpec
from edgeyard.tasks.base import Inputs
from edgeyard.tasks.boxes import MOST_BOXES, BoxTask
from edgeyard.tasks.detection_head import HEADS, read_head
from edgeyard.tasks.model_output import ModelOutput
from edgeyard.tasks.outputs import OutputFolder
from edgeyard.tasks.settings import adjusted

SAME_OBJECT_IOU = 0.6
_MOST_CANDIDATES = 3000


class Detection(BoxTask):
    """Answers with `boxes`, `scores` and `classes`.

    Each of the model's candidates is a centre and a size in the input's pixels, then scores from
    0 to 1. An end-to-end head needs no NMS, and gives corners, a score and a class.
    """

    output_names, headline = ("predictions",), "AP50-95"
    label_type = BoxLabels
    mixes_scales = True
    export_options = ("min_score", "head")
    output_form, output_rank = "1x(4+CLASSES)xN, 1xNx(5+CLASSES) or 1xNx6", 3
    frame_defaults: ClassVar = {
        "fit": "letterbox",
        "interpolation": "linear",
        "bars": 114,
        "mean": (0, 0, 0),
        "std": (1, 1, 1),
    }

    def described_by(self, output: ModelOutput) -> TaskSpec:
        spec = super().described_by(replace(output, classes=None))
        head, count = read_head(output, spec.frame.size)
        spec = adjusted(spec, {}, head=head, objectness=HEADS[head].objectness)
        return output.name_classes(spec, [str(index) for index in range(count)])

    def _answer(self, outputs: Tensors, shape: tuple[int, ...], min_score: float) -> dict[str, Any]:
        rows, first, head = outputs["predictions"][0], 4 + self.spec.objectness, self.spec.head
        if head == "end-to-end":
            return self._chosen_boxes(rows, shape, min_score)
        if not HEADS[head].in_rows if head else len(rows) == first + len(self.spec.classes):
            rows = rows.T
        scores = rows[:, first:].max(1) * (rows[:, 4] if self.spec.objectness else 1)
        kept = np.flatnonzero(scores >= min_score)
        kept = kept[np.argsort(-scores[kept], kind="stable")[:_MOST_CANDIDATES]]
        rows, scores = rows[kept], scores[kept]
        classes, low = rows[:, first:].argmax(1), rows[:, :2] - rows[:, 2:4] / 2
        sized = np.hstack([low, rows[:, 2:4]]).tolist()
        best = cv2.dnn.NMSBoxesBatched(sized, scores.tolist(), classes.tolist(), 0, SAME_OBJECT_IOU)
        best = np.array(best, int).ravel()[:MOST_BOXES]
        corners = np.stack([low, low + rows[:, 2:4]], 1)[best]
        return self._on_frame(corners, shape, scores=scores[best], classes=classes[best])

    def _chosen_boxes(
        self, rows: np.ndarray, shape: tuple[int, ...], min_score: float
    ) -> dict[str, Any]:
        rows = rows[rows[:, 4] >= min_score]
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

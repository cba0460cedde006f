"""COCO's AP and AR, and for grounding the mean of each sample's mask IoU."""

import contextlib
import io
from typing import Any

import numpy as np
from pycocotools import mask as overlaps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth

_MATCH = 0.5


class BoxScorer(Scorer):
    guarded, fewest_frames, fewest_objects = ("AP50", "mIoU"), 20, 30

    def __init__(self, headline: str, min_score: float) -> None:
        super().__init__()
        self.headline, self.threshold = headline, min_score
        self._true: list[dict[str, Any]] = []
        self._predicted: list[dict[str, Any]] = []
        self._mask_ious: list[float] = []

    def _add(self, answer: Tensors, truth: Truth) -> None:
        boxes, true, scores = _sized(answer["boxes"]), _sized(truth["boxes"]), answer["scores"]
        classes = answer.get("classes", np.zeros(len(boxes), int))
        ignored = truth.get("ignored", np.zeros(len(true), bool))
        self._record(self._predicted, boxes, classes, np.zeros(len(boxes)), scores)
        self._record(self._true, true, truth["classes"], ignored, np.ones(len(true)))
        ious = np.reshape(overlaps.iou(boxes, true, [0] * len(true)), (len(boxes), len(true)))
        matches = (ious >= _MATCH) & (classes[:, None] == truth["classes"])
        self.seen += (matches * scores[:, None]).max(0, initial=0)[~ignored].tolist()
        if "mask" in truth and "mask" in answer:
            weights = truth.get("confidence", 1)
            both = ((answer["mask"] & truth["mask"]) * weights).sum()
            either = ((answer["mask"] | truth["mask"]) * weights).sum()
            # One pixel's worth on each side, so that a few doubtful pixels are not a whole mask.
            slack = 1 if "confidence" in truth or not either else 0
            self._mask_ious.append(float((both + slack) / (either + slack)))

    def _record(self, records: list[dict[str, Any]], *columns: np.ndarray) -> None:
        for box, category, crowd, score in zip(*(c.tolist() for c in columns), strict=True):
            place = {"id": len(records) + 1, "image_id": self.frames, "category_id": category}
            size = {"bbox": box, "area": box[2] * box[3]}
            records.append(place | size | {"iscrowd": int(crowd), "score": score})

    def scores(self) -> dict[str, float]:
        masks = {"mIoU": float(np.mean(self._mask_ious))} if self._mask_ious else {}
        if not self.seen:
            return masks
        with contextlib.redirect_stdout(io.StringIO()):  # it narrates each step
            judge = COCOeval(self._indexed(self._true), self._indexed(self._predicted), "bbox")
            judge.params.areaRng, judge.params.maxDets = judge.params.areaRng[:1], [100]
            judge.evaluate()
            judge.accumulate()
        precision, recall = judge.eval["precision"], judge.eval["recall"]
        tables = {"AP50": precision[0], "AP50-95": precision, "AR50-95": recall}
        return {name: float(table[table >= 0].mean()) for name, table in tables.items()} | masks

    def _indexed(self, records: list[dict[str, Any]]) -> COCO:
        index = COCO()
        index.dataset = {
            "images": [{"id": frame + 1} for frame in range(self.frames)],
            "categories": [{"id": key} for key in {true["category_id"] for true in self._true}],
            "annotations": records,
        }
        index.createIndex()
        return index


def _sized(corners: np.ndarray) -> np.ndarray:
    """Left, top, width and height."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(np.float64)

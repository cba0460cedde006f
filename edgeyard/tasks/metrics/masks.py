"""IoU, the water's edge, and obstacles counted one by one."""

import math
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth


class MaskScorer(Scorer):
    """An object is a connected patch of the obstacle class, or else of any class but the first."""

    headline, guarded, fewest_frames, fewest_objects = "mIoU", ("mIoU",), 20, 30

    def __init__(self, classes: Sequence[str], danger_zone: np.ndarray | None = None) -> None:
        super().__init__()
        self._classes, self._zone = classes, danger_zone
        maritime = "obstacle" in classes
        self._counted = [classes.index("obstacle")] if maritime else range(1, len(classes))
        self._noun = "obstacle" if maritime else "object"
        self._confusion = np.zeros((len(classes),) * 2)
        self._objects: Counter[tuple[str, str]] = Counter()
        self._edge_squares, self._edge_columns = 0.0, 0

    def _add(self, answer: Tensors, truth: Truth) -> None:
        mask, true, count = answer["mask"], truth["mask"], len(self._classes)
        known, weights = true < count, truth.get("confidence")
        pairs = true[known].astype(np.int32) * count + mask[known]
        tally = np.bincount(pairs, None if weights is None else weights[known], count**2)
        self._confusion += tally.reshape(count, count)
        zone = self._zone
        if zone is not None:
            zone = cv2.resize(zone, mask.shape[::-1], interpolation=cv2.INTER_NEAREST)
        for index in self._counted:
            self._count(mask == index, true == index, known, zone, weights)
        if "water" in self._classes:
            water = self._classes.index("water")
            self._add_edge(mask == water, np.where(known, true, mask) == water)

    def _count(
        self,
        predicted: np.ndarray,
        true: np.ndarray,
        known: np.ndarray,
        zone: np.ndarray | None,
        confidence: np.ndarray | None,
    ) -> None:
        """An object is found if half of it is marked. A mark is false if it touches no object."""
        zone = np.zeros_like(true) if zone is None else zone
        sure = true if confidence is None else confidence >= 0.5
        for covered, inside, clear in zip(*_shares(true, predicted, zone, sure), strict=True):
            if clear:
                self.seen.append(float(covered))
                self._tally("found" if covered >= self.threshold else "missed", inside)
        for excused, inside in zip(*_shares(predicted, true | ~known, zone), strict=True):
            if not excused:
                self._tally("false", inside)

    def _tally(self, outcome: str, inside: float) -> None:
        self._objects[self._noun, outcome] += 1
        self._objects["danger-zone", outcome] += bool(inside)

    def _add_edge(self, predicted: np.ndarray, true: np.ndarray) -> None:
        """Each column's first row of water. Where none is predicted, the frame's bottom."""
        columns = true.any(0)
        rows = np.where(predicted.any(0), predicted.argmax(0), len(predicted))
        self._edge_squares += float(np.square(rows - true.argmax(0))[columns].sum())
        self._edge_columns += int(columns.sum())

    def scores(self) -> dict[str, float]:
        both = self._confusion.diagonal()
        either = self._confusion.sum(0) + self._confusion.sum(1) - both
        present = zip(self._classes, both.tolist(), either.tolist(), strict=True)
        ious = {f"IoU {name}": shared / union for name, shared, union in present if union}
        scores = {"mIoU": sum(ious.values()) / len(ious), **ious} if ious else {}
        if self._edge_columns:
            scores["water edge (px)"] = math.sqrt(self._edge_squares / self._edge_columns)
        for where in (self._noun, "danger-zone"):
            found, missed, false = (self._objects[where, o] for o in ("found", "missed", "false"))
            wrong = {"precision": false, "recall": missed, "F1": (false + missed) / 2}
            scores |= {f"{where} {m}": found / (found + n) for m, n in wrong.items() if found + n}
        return scores


def _shares(patches: np.ndarray, *masks: np.ndarray) -> list[np.ndarray]:
    """For each mask, the share of every connected patch that it covers."""
    numbers = cv2.connectedComponents(patches.view(np.uint8))[1][patches] - 1
    areas = np.bincount(numbers)
    return [np.bincount(numbers, mask[patches]) / np.maximum(areas, 1) for mask in masks]

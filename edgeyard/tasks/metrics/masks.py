"""Scoring segmentation: IoU, the water's edge, and objects found or missed."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth, Weights, beats_chance, total

_EDGE, _RATES = "water edge (px)", ("precision", "recall", "F1")
# If renumbering the classes would correct this share of the pixels, the ids are mixed up.
_RENUMBERING_GAIN = 0.25


class MaskScorer(Scorer):
    """Scores masks. An object is a connected region of the class "obstacle".

    A model with no such class has objects of every class but the first.
    """

    headline, guarded, fewest_frames, fewest_objects = "mIoU", ("mIoU",), 20, 30

    def __init__(self, classes: Sequence[str], danger_zone: np.ndarray | None = None) -> None:
        super().__init__()
        self._classes, self._zone = classes, danger_zone
        maritime = "obstacle" in classes
        self._counted = [classes.index("obstacle")] if maritime else range(1, len(classes))
        self._places = ["obstacle" if maritime else "object"]
        self._places += ["danger-zone"] * (danger_zone is not None)
        rates = (f"{place} {rate}" for place in self._places for rate in _RATES)
        ious = (f"IoU {name}" for name in classes)
        self.names = ("mIoU", *ious, *[_EDGE] * ("water" in classes), *rates)
        self._confusion = np.zeros((len(classes),) * 2)
        # For each frame: each class's intersection and union; the objects found, missed and false,
        # anywhere and in the zone; and the edge's squared error, with its number of columns.
        self._overlaps: list[np.ndarray] = []
        self._objects: list[np.ndarray] = []
        self._edges: list[tuple[float, float]] = []

    def _add(self, answer: Tensors, truth: Truth) -> None:
        mask, true, count = answer["mask"], truth["mask"], len(self._classes)
        known = true < count
        tally = confusion(true[known], mask[known], count)
        self._confusion += tally
        self._overlaps.append(overlaps(tally))
        zone = np.zeros_like(known)
        if self._zone is not None:
            zone = cv2.resize(self._zone, mask.shape[::-1], interpolation=cv2.INTER_NEAREST)
        objects = np.zeros((2, 3))
        for index in self._counted:
            if tally[index].any() or tally[:, index].any():
                objects += self._count(mask == index, true == index, known, zone, truth.get("sure"))
        self._objects.append(objects)
        if "water" in self._classes:
            water = self._classes.index("water")
            self._add_edge(mask == water, np.where(known, true, mask) == water)

    def _count(
        self,
        predicted: np.ndarray,
        true: np.ndarray,
        known: np.ndarray,
        zone: np.ndarray,
        sure: np.ndarray | None,
    ) -> np.ndarray:
        """Count objects found (half covered), missed, and false (touching no labelled one)."""
        covered, inside, clear = _shares(true, predicted, zone, true if sure is None else sure)
        covered, inside = covered[clear > 0], inside[clear > 0]
        self.seen += covered.tolist()
        found = covered >= self.threshold
        excused, marked_inside = _shares(predicted, true | ~known, zone)
        outcomes = (inside[found], inside[~found], marked_inside[excused == 0])
        return np.transpose([(len(each), np.count_nonzero(each)) for each in outcomes])

    def _add_edge(self, predicted: np.ndarray, true: np.ndarray) -> None:
        """Compare each column's first row of water. A column with none has it at the bottom."""
        columns = true.any(0)
        rows = np.where(predicted.any(0), predicted.argmax(0), len(predicted))
        self._edges.append((np.square(rows - true.argmax(0))[columns].sum(), columns.sum()))

    def scores(self, weights: Weights = None) -> dict[str, float]:
        if not self.frames:
            return {}
        present = zip(self._classes, *total(self._overlaps, weights).tolist(), strict=True)
        ious = {f"IoU {name}": shared / union for name, shared, union in present if union}
        scores = {"mIoU": sum(ious.values()) / len(ious), **ious} if ious else {}
        squares, columns = total(self._edges, weights) if self._edges else (0, 0)
        if columns:
            scores[_EDGE] = math.sqrt(squares / columns)
        objects = total(self._objects, weights).tolist()
        for place, (found, missed, false) in zip(self._places, objects, strict=False):
            wrong = zip(_RATES, (false, missed, (false + missed) / 2), strict=True)
            scores |= {f"{place} {rate}": found / (found + n) for rate, n in wrong if found + n}
        return scores

    def fits_labels(self) -> bool:
        pixels = self._confusion
        gain = (pixels.max(0).sum() - pixels.trace()) / max(pixels.sum(), 1)
        return gain < _RENUMBERING_GAIN and beats_chance(pixels)


def confusion(
    true: np.ndarray, mask: np.ndarray, classes: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """The confusion matrix of two flat masks, with the true classes as rows."""
    pairs = true.astype(np.int32) * classes + mask
    return np.bincount(pairs, weights, classes**2).reshape(classes, classes)


def overlaps(pixels: np.ndarray) -> np.ndarray:
    """Each class's intersection and union, from a confusion matrix."""
    both = pixels.diagonal()
    return np.array([both, pixels.sum(0) + pixels.sum(1) - both], float)


def _shares(patches: np.ndarray, *masks: np.ndarray) -> list[np.ndarray]:
    """For each mask, the share that it covers of every connected region in `patches`."""
    numbers = cv2.connectedComponents(patches.view(np.uint8))[1][patches] - 1
    areas = np.bincount(numbers)
    return [np.bincount(numbers, mask[patches]) / np.maximum(areas, 1) for mask in masks]

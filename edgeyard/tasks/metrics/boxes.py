"""COCO's AP and AR, and for grounding the mean of each sample's mask IoU."""

import contextlib
import io
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools import mask as overlaps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth, Weights, total

MATCH = 0.5
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
# Any trained model scores more than this on labels of the classes that it learnt.
_LEAST_PLAUSIBLE = 0.05


class Ranking:
    """The boxes of all frames, sorted by class and then by falling score, as AP needs."""

    def __init__(self, frames: np.ndarray, classes: np.ndarray, scores: np.ndarray) -> None:
        self.order = np.lexsort((-scores, classes))
        self.frames, self.classes = frames[self.order], classes[self.order]
        self._first = np.searchsorted(self.classes, self.classes)

    def running_sum(self, values: np.ndarray) -> np.ndarray:
        """The cumulative sum along the last axis, restarting at each class."""
        sums = values.cumsum(-1)
        return sums - (sums - values)[..., self._first]

    def by_class(self, values: np.ndarray, count: int) -> np.ndarray:
        """Each row's sum over the boxes of each class."""
        return np.array([np.bincount(self.classes, row, count) for row in values], float)


class BoxScorer(Scorer):
    """COCO's scores. pycocotools matches the boxes, and this sums them with frame weights."""

    guarded, fewest_frames, fewest_objects = ("AP50", "AP50-95", "mIoU"), 20, 30

    def __init__(self, headline: str, min_score: float, masks: bool = True) -> None:
        super().__init__()
        self.headline, self.threshold = headline, min_score
        self.names = ("AP50", "AP50-95", "AR50-95", *["mIoU"] * masks)
        self._true: list[dict[str, Any]] = []
        self._predicted: list[dict[str, Any]] = []
        # For each frame, its mask's IoU and whether it has one.
        self._mask_ious: list[tuple[float, bool]] = []

    def _add(self, answer: Tensors, truth: Truth) -> None:
        self.__dict__.pop("_matches", None)
        boxes, true, scores = _sized(answer["boxes"]), _sized(truth["boxes"]), answer["scores"]
        classes = classes_of(answer)
        ignored = truth.get("ignored", np.zeros(len(true), bool))
        self._record(self._predicted, boxes, classes, np.zeros(len(boxes)), scores)
        self._record(self._true, true, truth["classes"], ignored, np.ones(len(true)))
        matches = (box_ious(answer, truth) >= MATCH) & (classes[:, None] == truth["classes"])
        self.seen += (matches * scores[:, None]).max(0, initial=0)[~ignored].tolist()
        if "mask" in truth and "mask" in answer:
            either = (answer["mask"] | truth["mask"]).sum()
            both = (answer["mask"] & truth["mask"]).sum()
            self._mask_ious.append((both / either if either else 1, True))
        else:
            self._mask_ious.append((0, False))

    def _record(self, records: list[dict[str, Any]], *columns: np.ndarray) -> None:
        for box, category, crowd, score in zip(*(c.tolist() for c in columns), strict=True):
            place = {"id": len(records) + 1, "image_id": self.frames, "category_id": category}
            size = {"bbox": box, "area": box[2] * box[3]}
            records.append(place | size | {"iscrowd": int(crowd), "score": score})

    @cached_property
    def _matches(self) -> tuple[Ranking, np.ndarray, np.ndarray, np.ndarray]:
        """The ranking, its correct and its counted boxes at each IoU, and the labelled boxes."""
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
            matcher = COCOeval(self._indexed(self._true), self._indexed(self._predicted), "bbox")
            matcher.params.areaRng, matcher.params.maxDets = matcher.params.areaRng[:1], [100]
            matcher.evaluate()
        cells = [cell for cell in matcher.evalImgs if cell]
        places = np.array([(cell["image_id"] - 1, cell["category_id"]) for cell in cells])
        scores, matched, ignored = (
            np.concatenate([cell[key] for cell in cells], -1)
            for key in ("dtScores", "dtMatches", "dtIgnore")
        )
        frames, classes = places.repeat([len(cell["dtScores"]) for cell in cells], 0).T
        ranking, counted = Ranking(frames, classes, scores), ignored == 0
        true = places.repeat([np.sum(cell["gtIgnore"] == 0) for cell in cells], 0).T
        return ranking, ((matched > 0) & counted)[:, ranking.order], counted[:, ranking.order], true

    def scores(self, weights: Weights = None) -> dict[str, float]:
        ious, masks = total(self._mask_ious, weights) if self.frames else (0, 0)
        boxes = self._box_scores(np.ones(self.frames) if weights is None else weights)
        return boxes | ({"mIoU": float(ious / masks)} if masks else {})

    def _box_scores(self, weights: np.ndarray) -> dict[str, float]:
        if not self.seen:
            return {}
        ranking, right, counted, (frames, classes) = self._matches
        objects = np.bincount(classes, weights[frames], ranking.classes.max(initial=0) + 1)
        if not objects.any():
            return {}
        times, possible = weights[ranking.frames], objects[ranking.classes].clip(1)
        hits = right * times
        found = ranking.running_sum(hits)
        # The best precision at this recall or any higher. The offset keeps the classes apart.
        precision = found / ranking.running_sum(counted * times).clip(1) - 2 * ranking.classes
        best = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1] + 2 * ranking.classes
        # COCO samples it at 101 recalls. Each correct box counts for those it is first to reach.
        steps, at = np.zeros(hits.shape), hits > 0
        before, after = (
            np.searchsorted(_RECALLS, (x / possible)[at], "right") * (x[at] > 0)
            for x in (found - hits, found)
        )
        steps[at] = (after - before) / len(_RECALLS)
        precisions, recalls = (
            ranking.by_class(x, len(objects))[:, objects > 0].mean(1)
            for x in (best * steps, hits / possible)
        )
        means = np.array([precisions[0], precisions.mean(), recalls.mean()])
        return dict(zip(self.names, means.round(12).tolist(), strict=False))

    def fits_labels(self) -> bool:
        scores = self.scores()
        return all(scores.get(name, 1) >= _LEAST_PLAUSIBLE for name in ("AP50", "mIoU"))

    def _indexed(self, records: list[dict[str, Any]]) -> COCO:
        index = COCO()
        index.dataset = {
            "images": [{"id": frame + 1} for frame in range(self.frames)],
            "categories": [{"id": key} for key in {true["category_id"] for true in self._true}],
            "annotations": records,
        }
        index.createIndex()
        return index


def classes_of(answer: Truth) -> np.ndarray:
    """Each box's class. Grounding has only one."""
    return np.asarray(answer.get("classes", np.zeros(len(answer["boxes"]))), int)


def box_ious(first: Truth, second: Truth) -> np.ndarray:
    """The IoU of each box in `first` with each box in `second`."""
    rows, columns = _sized(first["boxes"]), _sized(second["boxes"])
    return np.reshape(overlaps.iou(rows, columns, [0] * len(columns)), (len(rows), len(columns)))


def _sized(corners: np.ndarray) -> np.ndarray:
    """Convert corners to left, top, width and height."""
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).astype(np.float64)

"""Estimating a graph's drop in accuracy without labels, from how its outputs differ from FP32's.

A score against labels depends only on the few answers that change, and each of those becomes right
or wrong by chance. Here FP32's confidence replaces the labels, so every frame gives evidence.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Truth, Weights, total
from edgeyard.tasks.metrics.masks import confusion, overlaps

# A trained model's median margin between its two best classes, in logits. Scores are rescaled to
# this margin, so that the estimate does not depend on their own scale.
USUAL_MARGIN = 4.0
# A pixel is sure from the second margin up. Logits with a median over the first are rescaled.
_LARGEST_USUAL_MARGIN, _SURE_MARGIN = 16.0, 1.1
_LEADING_CLASSES = 10
# Top-5 falls by less than top-1, since few labels are near the fifth place.
_TOP_5_SHARE = 0.7
# Edges that all shift one way can raise or lower IoU, by about this share of the changed pixels.
_EDGE_LUCK = 0.2
# Added to each class's count of sure answers or pixels, so that a tiny class cannot fail alone.
_SLACK_ANSWERS, _SLACK_PIXELS, _LEAST_SURENESS = 0.5, 10.0, 0.1


@dataclass(frozen=True)
class Forecast:
    """The expected drop of each score, as a fraction."""

    drops: dict[str, float]
    # The share of answers that differ from FP32's, however doubtful those were.
    changed: float
    # Each class's own drop. A class that is not listed has no drop.
    by_class: dict[str, float] = field(default_factory=dict)
    # The part of the drops' standard error that more frames would not reduce.
    error: float = 0


class Forecaster(ABC):
    """Estimates drops from a graph's answers and FP32's. It keeps a few numbers for each sample."""

    # What `Forecast.changed` counts.
    answers: str

    @abstractmethod
    def add(self, answer: Tensors, reference: Truth) -> None:
        """Add one sample. `reference` is FP32's answer, from `Task.as_truth` with `weighed`."""

    @abstractmethod
    def forecast(self, weights: Weights = None) -> Forecast:
        """The estimate for the frames so far, each counted as often as its weight says."""


class ClassForecaster(Forecaster):
    """Top-1, from the distance d = Σ (p - q)² / 2(p + q) between the two models' probabilities.

    A frame's expected loss is d(1 + d) / 2. For close probabilities that is a quarter of their KL
    divergence, as measured on ImageNet. Where a sure answer is replaced, it is 1.
    """

    answers = "answers"

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        # For each frame, both models' scores of the classes that either ranks high.
        self._scores: list[np.ndarray] = []
        self._best: list[tuple[int, int]] = []
        self._bounded = self._normalised = True
        self._losses: tuple[np.ndarray, np.ndarray] | None = None

    def add(self, answer: Tensors, reference: Truth) -> None:
        both = np.array([reference["logits"], answer["logits"]], np.float64)
        ranks = np.argsort(np.argsort(-both, kind="stable"))
        self._scores.append(both[:, np.argsort(ranks.min(0))[:_LEADING_CLASSES]])
        self._best.append(tuple(both.argmax(1)))
        self._bounded &= bool(both[0].min() >= 0 and both[0].max() <= 1)
        self._normalised &= is_softmax(both[0])
        self._losses = None

    def _by_frame(self) -> tuple[np.ndarray, np.ndarray]:
        """Each frame's expected loss, and FP32's confidence in its answer."""
        scores = np.array(self._scores)
        logits = to_logits(scores, self._normalised) if self._bounded else scores
        ranked = np.sort(logits[:, 0])
        margins = ranked[:, -1] - ranked[:, -min(2, ranked.shape[1])]
        scale = USUAL_MARGIN / _median_margin(margins)
        odds = np.exp(scale * (logits - logits.max(2, keepdims=True)))
        p, q = (odds / odds.sum(2, keepdims=True)).swapaxes(0, 1)
        losses = (np.square(p - q) / (p + q + 1e-30)).sum(1) / 2
        return losses * (1 + losses) / 2, np.tanh(scale * margins / 2)

    def forecast(self, weights: Weights = None) -> Forecast:
        losses, sure = self._losses = self._losses or self._by_frame()
        weights = np.ones(len(losses)) if weights is None else weights
        theirs, ours = np.transpose(self._best)
        changed = theirs != ours
        had, lost = (np.bincount(theirs, weights * sure * x) for x in (1, changed))
        shares, drop = lost / (had + _SLACK_ANSWERS), float(np.average(losses, weights=weights))
        return Forecast(
            {"top-1": drop, "top-5": drop * _TOP_5_SHARE * (len(self._classes) > 5)},
            float(np.average(changed, weights=weights)),
            {f"recall {self._classes[n]}": float(shares[n]) for n in np.unique(theirs[changed])},
        )


class MaskForecaster(Forecaster):
    """IoU against FP32's mask, each pixel weighted by the margin of FP32's two best classes."""

    answers = "pixels"

    def __init__(self, classes: Sequence[str]) -> None:
        self._names = [f"IoU {name}" for name in classes]
        # For each frame: each class's intersection and union, weighted and plain; what changed.
        self._overlaps: list[np.ndarray] = []
        self._changed: list[float] = []

    def add(self, answer: Tensors, reference: Truth) -> None:
        true, mask = reference["mask"].ravel(), answer["mask"].ravel()
        both = confidence(reference["margin"]).ravel(), None
        pixels = (confusion(true, mask, len(self._names), weights) for weights in both)
        self._overlaps.append(np.array([overlaps(each) for each in pixels]))
        self._changed.append(np.count_nonzero(true != mask) / true.size)

    def forecast(self, weights: Weights = None) -> Forecast:
        (both, either), (_, pixels) = total(self._overlaps, weights)
        sureness = either / pixels.clip(1)
        lost = (either - both) / (either + _SLACK_PIXELS * sureness.clip(_LEAST_SURENESS))
        # A class that FP32 doubts has a low IoU against labels too, and so less to lose. But if
        # it vanishes, it counts in full against the limit for one class.
        drops, own = lost * np.square(sureness), lost * np.maximum(sureness, lost)
        present = np.flatnonzero(pixels)
        expected = {self._names[n]: float(drops[n]) for n in present}
        return Forecast(
            {"mIoU": float(drops[present].mean()), **expected},
            changed := float(np.average(self._changed, weights=weights)),
            {self._names[n]: float(own[n]) for n in present},
            _EDGE_LUCK * changed,
        )


def is_softmax(scores: np.ndarray) -> bool:
    """Whether the scores along the first axis are probabilities that add up to 1."""
    return bool(scores.min() >= 0 and np.allclose(scores.sum(0), 1, atol=0.02))


def to_logits(probabilities: np.ndarray, normalised: bool) -> np.ndarray:
    """Undo a softmax, or else a sigmoid, as far as FP16 can tell their outputs apart."""
    logs = np.log(probabilities.clip(1e-7))
    return logs if normalised else logs - np.log((1 - probabilities).clip(5e-4))


def _median_margin(margins: np.ndarray) -> float:
    """The median of the non-zero margins, from a few thousand of them."""
    sampled = margins.ravel()[:: margins.size // 4096 | 1]
    return float(np.median(sampled[sampled > 0])) if sampled.any() else 1.0


def confidence(margins: np.ndarray) -> np.ndarray:
    """How much likelier each pixel's best class is than its second, from 0 to 1."""
    return np.tanh(margins * (USUAL_MARGIN / _median_margin(margins) / 2))


def sure_pixels(margins: np.ndarray) -> np.ndarray:
    """The pixels whose margin is too large for rounding to change their class."""
    usual = _median_margin(margins)
    return margins >= _SURE_MARGIN * usual / np.clip(usual, USUAL_MARGIN, _LARGEST_USUAL_MARGIN)

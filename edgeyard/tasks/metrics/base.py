"""The base class of scorers, and helpers for reading scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors

Truth = Mapping[str, Any]
# Within this margin of the threshold, any rounding can decide whether an object is found.
NEAR_TIE = 0.1
# How many times each frame counts, as in a bootstrap resample. None counts each once.
Weights = np.ndarray | None
_LEAST_KAPPA = 0.1


def clear_of(threshold: float) -> float:
    """The threshold plus a safety margin."""
    return min(threshold + NEAR_TIE, (threshold + 1) / 2)


def is_fraction(score: str) -> bool:
    """Whether the score is a fraction. Any other score ends with its unit in brackets."""
    return not score.endswith(")")


def lower_is_better(score: str) -> bool:
    """Whether the score is an error or a distance."""
    return score.partition(" ")[0] == "error" or not is_fraction(score)


def total(rows: Sequence[Any], weights: Weights) -> np.ndarray:
    """The weighted sum of rows, one for each frame."""
    return np.tensordot(np.ones(len(rows)) if weights is None else weights, rows, 1)


def beats_chance(confusion: np.ndarray) -> bool:
    """Whether answers match labels clearly more often than shuffled ones would (Cohen's kappa)."""
    shares = confusion / max(confusion.sum(), 1)
    chance = shares.sum(0) @ shares.sum(1)
    return bool(shares.trace() - chance >= _LEAST_KAPPA * (1 - chance))


class Scorer(ABC):
    """Accumulates scores one sample at a time. It keeps a few numbers for each, and no frames."""

    # The names of the main score, of the scores that a budget limits, and of all scores.
    headline: str
    guarded: tuple[str, ...]
    names: tuple[str, ...]
    # The fewest frames and objects that can show a drop of about one point.
    fewest_frames: int
    fewest_objects = 0
    # The strength (a box's score, or a mask's coverage) at which an object counts as found.
    threshold = 0.5

    def __init__(self) -> None:
        self.frames = 0
        # The strength with which each labelled object was found, in order.
        self.seen: list[float] = []

    def add(self, answer: Tensors, truth: Truth) -> None:
        """Score one sample's answer against its labels."""
        self.frames += 1
        self._add(answer, truth)

    @abstractmethod
    def _add(self, answer: Tensors, truth: Truth) -> None: ...

    @abstractmethod
    def scores(self, weights: Weights = None) -> dict[str, float]:
        """The scores by name. One that has nothing to count is left out."""

    def fits_labels(self) -> bool:
        """False if the answers are so far from the labels that the labels are probably wrong."""
        return True

    def drops(self, reference: "Scorer") -> dict[str, float]:
        """How much worse each guarded score is than the reference's."""
        found = differences(self.scores(), reference.scores())
        return {name: found[name] for name in self.guarded if name in found}

    def lost(self, reference: "Scorer") -> int:
        """Count the objects that the reference clearly found, and these answers miss."""
        clear = clear_of(self.threshold)
        pairs = zip(self.seen, reference.seen, strict=True)
        return sum(ours < self.threshold and theirs >= clear for ours, theirs in pairs)


def differences(scores: Mapping[str, float], reference: Mapping[str, float]) -> dict[str, float]:
    """How much worse each score is than the reference's. Positive is worse, whatever the unit."""
    return {
        name: (scores.get(name, 0) - theirs) * (1 if lower_is_better(name) else -1)
        for name, theirs in reference.items()
    }

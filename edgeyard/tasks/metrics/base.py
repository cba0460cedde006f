"""What every task's scorer does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors

Truth = Mapping[str, Any]
# An object this close to being missed is a near-tie, which any rounding can flip.
NEAR_TIE = 0.1
# How often each frame counts, as in one resample of a bootstrap. None is once each.
Weights = np.ndarray | None
_LEAST_KAPPA = 0.1


def clear_of(threshold: float) -> float:
    """The least strength that is no near-tie."""
    return min(threshold + NEAR_TIE, (threshold + 1) / 2)


def is_fraction(score: str) -> bool:
    """The others name their unit in brackets."""
    return not score.endswith(")")


def lower_is_better(score: str) -> bool:
    """Whether the score is an error or a distance."""
    return score.partition(" ")[0] == "error" or not is_fraction(score)


def total(rows: Sequence[Any], weights: Weights) -> np.ndarray:
    """The sum of one row for each frame, each counted as often as its weight says."""
    return np.tensordot(np.ones(len(rows)) if weights is None else weights, rows, 1)


def beats_chance(confusion: np.ndarray) -> bool:
    """Whether answers match labels clearly more often than shuffled ones would (Cohen's kappa)."""
    shares = confusion / max(confusion.sum(), 1)
    chance = shares.sum(0) @ shares.sum(1)
    return bool(shares.trace() - chance >= _LEAST_KAPPA * (1 - chance))


class Scorer(ABC):
    """Takes one sample at a time. It keeps a few numbers for each, and no frames."""

    # The main score, those that a budget bounds, and all that it can give.
    headline: str
    guarded: tuple[str, ...]
    names: tuple[str, ...]
    # The least that can show a drop of a point or so.
    fewest_frames: int
    fewest_objects = 0
    # How strongly an object must be seen to count as found.
    threshold = 0.5

    def __init__(self) -> None:
        self.frames = 0
        # How strongly each true object was seen, in the order met.
        self.seen: list[float] = []

    def add(self, answer: Tensors, truth: Truth) -> None:
        self.frames += 1
        self._add(answer, truth)

    @abstractmethod
    def _add(self, answer: Tensors, truth: Truth) -> None: ...

    @abstractmethod
    def scores(self, weights: Weights = None) -> dict[str, float]:
        """Fractions, unless the name gives a unit. One with nothing to count is left out."""

    def fits_labels(self) -> bool:
        """False if the answers have so little to do with the labels that one of them is wrong."""
        return True

    def drops(self, reference: "Scorer") -> dict[str, float]:
        """How much worse each guarded score is than the reference's."""
        found = differences(self.scores(), reference.scores())
        return {name: found[name] for name in self.guarded if name in found}

    def lost(self, reference: "Scorer") -> int:
        """Objects that the reference clearly found, and that these answers miss."""
        clear = clear_of(self.threshold)
        pairs = zip(self.seen, reference.seen, strict=True)
        return sum(ours < self.threshold and theirs >= clear for ours, theirs in pairs)


def differences(scores: Mapping[str, float], reference: Mapping[str, float]) -> dict[str, float]:
    """How much worse each score is than the reference's. Positive is worse, whatever the unit."""
    return {
        name: (scores.get(name, 0) - theirs) * (1 if lower_is_better(name) else -1)
        for name, theirs in reference.items()
    }

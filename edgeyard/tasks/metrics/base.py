"""What every task's scorer does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from edgeyard.bundle import Tensors

Truth = Mapping[str, Any]
# An object this close to being missed is a near-tie, which any rounding can flip.
NEAR_TIE = 0.1


def clear_of(threshold: float) -> float:
    """The least strength that is no near-tie."""
    return min(threshold + NEAR_TIE, (threshold + 1) / 2)


def is_fraction(score: str) -> bool:
    """The others name their unit in brackets."""
    return not score.endswith(")")


class Scorer(ABC):
    """Takes one sample at a time, and keeps no frames."""

    # The main score, and those that a budget bounds.
    headline: str
    guarded: tuple[str, ...]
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
    def scores(self) -> dict[str, float]:
        """Fractions, unless the name gives a unit. One with nothing to count is left out."""

    def drops(self, reference: "Scorer") -> dict[str, float]:
        """How far each guarded score lies under the reference's."""
        ours, theirs = self.scores(), reference.scores()
        return {name: theirs[name] - ours.get(name, 0) for name in self.guarded if name in theirs}

    def lost(self, reference: "Scorer") -> int:
        """Objects that the reference clearly found, and that these answers miss."""
        clear = clear_of(self.threshold)
        pairs = zip(self.seen, reference.seen, strict=True)
        return sum(ours < self.threshold and theirs >= clear for ours, theirs in pairs)

"""Scoring classification."""

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth, Weights, beats_chance, total

# This top-1 passes without Cohen's kappa, which is low whenever one class dominates.
_PLAINLY_RIGHT = 0.7


class ClassScorer(Scorer):
    """Top-1 and top-5 accuracy."""

    headline, guarded, names, fewest_frames = "top-1", ("top-1",), ("top-1", "top-5"), 50

    def __init__(self) -> None:
        super().__init__()
        self._hits: list[tuple[bool, bool]] = []
        self._pairs: list[tuple[int, int]] = []

    def _add(self, answer: Tensors, truth: Truth) -> None:
        best = np.argsort(-answer["logits"], kind="stable")[:5]
        self._hits.append((best[0] == truth["label"], truth["label"] in best))
        self._pairs.append((truth["label"], best[0]))

    def scores(self, weights: Weights = None) -> dict[str, float]:
        shares = total(self._hits, weights) / self.frames
        return dict(zip(self.names, shares.tolist(), strict=True))

    def fits_labels(self) -> bool:
        met, numbers = np.unique(self._pairs, return_inverse=True)
        confusion = np.zeros((len(met),) * 2)
        np.add.at(confusion, tuple(numbers.reshape(-1, 2).T), 1)
        right = self.scores()["top-1"]
        return right >= _PLAINLY_RIGHT or (right > 0 and beats_chance(confusion))

"""Top-1 and top-5."""

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth


class ClassScorer(Scorer):
    headline, guarded, fewest_frames = "top-1", ("top-1",), 50

    def __init__(self) -> None:
        super().__init__()
        self._credit = np.zeros(2)

    def _add(self, answer: Tensors, truth: Truth) -> None:
        best = np.argsort(-answer["logits"], kind="stable")[:5]
        # Against FP32's probabilities, a changed answer costs what it loses of them.
        odds = truth.get("probabilities")
        first = best[0] == truth["label"] if odds is None else 1 - odds.max() + odds[best[0]]
        self._credit += (first, truth["label"] in best)

    def scores(self) -> dict[str, float]:
        return dict(zip(("top-1", "top-5"), (self._credit / self.frames).tolist(), strict=True))

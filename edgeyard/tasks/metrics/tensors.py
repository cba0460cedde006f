"""For a model with no task: each output's relative error against FP32's."""

from collections.abc import Iterable

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.agreement import Rules, part_errors
from edgeyard.tasks.metrics.base import Scorer, Truth, Weights, total

# Replaces an infinite error in weighted sums, since infinity times a weight of 0 is NaN.
_HUGE = 1e100


class TensorScorer(Scorer):
    """The RMS over the samples of each output part's relative error. The worst part counts."""

    headline, guarded, fewest_frames = "error", ("error",), 8

    def __init__(self, rules: Rules | None = None) -> None:
        super().__init__()
        self._rules = rules or {}
        self.names = ("error", *_named(self._rules))
        # By output, each sample's squared error of each part.
        self._squares: dict[str, list[np.ndarray]] = {}

    def _add(self, answer: Tensors, truth: Truth) -> None:
        for name, errors in part_errors(answer, truth, self._rules).items():
            self._squares.setdefault(name, []).append(np.square(errors.clip(max=_HUGE)))

    def scores(self, weights: Weights = None) -> dict[str, float]:
        means = (total(rows, weights).max() / self.frames for rows in self._squares.values())
        errors = [float(np.sqrt(mean)) if mean < _HUGE else np.inf for mean in means]
        return {
            "error": max(errors, default=0),
            **dict(zip(_named(self._squares), errors, strict=False)),
        }


def _named(outputs: Iterable[str]) -> list[str]:
    """The name of each output's own score. A single output needs none."""
    names = [f"error of {name}" for name in outputs]
    return names if len(names) > 1 else []

"""For a model with no task: each output's relative error against FP32's."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.tasks.metrics.base import Scorer, Truth

# Channels whose scale is this many powers of ten under the largest are taken for zero.
_DECADES = 6


class TensorScorer(Scorer):
    """Along every axis, channels of like scale are judged together, and the worst group counts.

    So box corners in the hundreds cannot hide the loss of the scores that stand beside them.
    """

    headline, guarded, fewest_frames = "error", ("error",), 8

    def __init__(self) -> None:
        super().__init__()
        # By output and axis: each channel's squared error, and its squared size.
        self._sums: dict[tuple[str, int, int, str], Any] = defaultdict(float)

    def _add(self, answer: Tensors, truth: Truth) -> None:
        for name, expected in truth.items():
            actual = answer[name]
            if actual.shape != expected.shape:
                squares = np.ones((2, 1))
            elif expected.dtype.kind == "f":
                squares = np.square([actual - expected.astype(np.float64), expected])
            else:
                squares = np.array([actual != expected, np.ones(expected.shape)])
            squares = squares.reshape(2, 1) if squares.ndim == 1 else squares
            for axis in range(1, squares.ndim):
                by_channel = np.moveaxis(squares, axis, 1).reshape(2, squares.shape[axis], -1)
                self._sums[name, axis, squares.shape[axis], expected.dtype.kind] += by_channel.sum(
                    2
                )

    def scores(self) -> dict[str, float]:
        errors: dict[str, float] = defaultdict(float)
        for (name, *_, kind), (wrong, size) in self._sums.items():
            error = _worst_group(wrong, size) if kind == "f" else wrong.sum() / size.sum()
            errors[f"error of {name}"] = max(errors[f"error of {name}"], float(error))
        return {"error": max(errors.values(), default=0), **(errors if len(errors) > 1 else {})}

    def drops(self, reference: Scorer) -> dict[str, float]:
        return {"error": self.scores()["error"]}


def _worst_group(wrong: np.ndarray, size: np.ndarray) -> float:
    if not np.isfinite(wrong).all() or (wrong.any() and not size.any()):
        return math.inf
    if not size.any():
        return 0
    with np.errstate(divide="ignore"):
        decades = np.floor(np.log10(size.max() / size) / 2)
    groups = [decades == decade for decade in range(_DECADES)] + [np.ones(len(size), bool)]
    return max(math.sqrt(wrong[g].sum() / size[g].sum()) for g in groups if g.any())

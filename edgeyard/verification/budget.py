"""How much accuracy a reduced precision may cost, and measuring what it does cost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError
from edgeyard.manifest import Accuracy
from edgeyard.tasks.base import Inputs, Task
from edgeyard.tasks.metrics.base import Scorer
from edgeyard.verification.shares import parse_share
from edgeyard.verification.splits import Part

# From a sample to the graph's outputs.
Model = Callable[[Inputs], Tensors]
DEFAULT_DROP, DEFAULT_ERROR, DEFAULT_LOST = 0.01, 0.05, 0.01


@dataclass(frozen=True)
class Budget:
    """Fractions. A `drop` of None takes the default for the task's measure."""

    drop: float | None = None
    lost: float = DEFAULT_LOST
    lifted: bool = False
    guard: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls, max_drop: float | str | None, max_lost: float | str | None, guard: Sequence[str] = ()
    ) -> "Budget":
        if str(max_drop).lower() == "none" and max_drop is not None:
            return cls(lifted=True)
        drop = None if max_drop is None else percent(max_drop, "--max-drop")
        return cls(
            drop,
            DEFAULT_LOST if max_lost is None else parse_share(max_lost, "--max-lost"),
            guard=tuple(guard),
        )


def percent(given: float | str, option: str) -> float:
    try:
        value = float(str(given).removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise InputError(f"{option} takes points or percent from 0 to 100, like 1, not '{given}'.")
    return value / 100


class Examiner:
    """Scores graphs on the held-out samples. FP32's outputs wait in `scratch`, not in memory."""

    def __init__(self, task: Task, part: Part, exact: Model, budget: Budget, scratch: Path) -> None:
        self._task, self._part, self._exact = task, part, exact
        self._budget, self._scratch = budget, scratch

    @cached_property
    def _reference(self) -> Scorer:
        return self._score(self._exact, remember=True)

    def _score(self, model: Model, remember: bool = False) -> Scorer:
        task, scorer = self._task, self._task.scorer()
        for number, sample in enumerate(self._part.read(truth=True)):
            outputs, truth = model(sample.inputs), sample.truth
            if truth is None:
                path = self._scratch / f"{number}.npz"
                if remember:
                    arrays: dict[str, Any] = dict(outputs)
                    np.savez(path, *(arrays[name] for name in task.output_names))
                with np.load(path) as stored:
                    exact = dict(zip(task.output_names, stored.values(), strict=True))
                truth = task.as_truth(exact, sample.inputs, weighed=True)
            scorer.add(task.to_score(outputs, sample.inputs), truth)
        return scorer

    def shortfall(self) -> str | None:
        """Why these samples are too few to show a loss as small as the budget."""
        found = self._reference
        if found.frames >= found.fewest_frames and len(found.seen) >= found.fewest_objects:
            return None
        had, needed = f"{found.frames} samples", f"{found.fewest_frames} samples"
        if found.fewest_objects:
            had += f" with {len(found.seen)} objects"
            needed += f" with {found.fewest_objects} objects"
        return f"it could be tested on only {had}, and that takes {needed}"

    def examine(self, model: Model) -> Accuracy:
        reference, scorer, budget = self._reference, self._score(model), self._budget
        default = DEFAULT_ERROR if scorer.headline == "error" else DEFAULT_DROP
        return Accuracy(
            data=self._part.samples.description,
            against="labels" if self._part.samples.labelled else "FP32",
            frames=scorer.frames,
            objects=len(scorer.seen),
            drops={name: min(drop, 1e6) for name, drop in scorer.drops(reference).items()},
            objects_lost=scorer.lost(reference),
            max_drop=None if budget.lifted else default if budget.drop is None else budget.drop,
            max_lost=None if budget.lifted else budget.lost,
        )


def excess(accuracy: Accuracy) -> str | None:
    """How it breaks its budget."""
    if accuracy.max_drop is None or accuracy.max_lost is None:
        return None
    for name, drop in accuracy.drops.items():
        if drop > accuracy.max_drop + 1e-9:
            return f"{describe_drop(name, drop)} (limit {100 * accuracy.max_drop:g})"
    if accuracy.objects_lost > accuracy.max_lost * accuracy.objects:
        lost = f"{accuracy.objects_lost} of {accuracy.objects} objects lost"
        return f"{lost} (limit {100 * accuracy.max_lost:g}%)"
    return None


def describe_drop(name: str, drop: float) -> str:
    return (
        f"error {drop:.2%}"
        if name == "error"
        else f"{name} {round(-100 * drop, 2) + 0:+.2f} points"
    )

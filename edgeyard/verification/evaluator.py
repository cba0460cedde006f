"""Measuring how much accuracy a graph loses against FP32, on the held-out samples.

Each figure's noise comes from a paired bootstrap: both models are scored on the same resamples.
"""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.data.samples import Sample
from edgeyard.errors import InputError, VerificationError, format_list
from edgeyard.manifest import Accuracy, ClassDrop, LabelledScore
from edgeyard.tasks.base import Inputs, Task
from edgeyard.tasks.metrics.base import Scorer, differences
from edgeyard.tasks.metrics.forecast import Forecast
from edgeyard.verification.budget import Budget
from edgeyard.verification.compare import is_finite
from edgeyard.verification.scoring import ScoredModel, score_models
from edgeyard.verification.splits import Part

# From a sample to the graph's outputs.
Model = Callable[[Inputs], Tensors]
_RESAMPLES = 100
# The chance that the first graph's drop lies above its interval. The nth graph gets 1/n of it.
_RISK = 0.05
# The forecast's own standard error, as a share of the forecast. Sampling noise comes on top.
_FORECAST_ERROR = 0.15
# The standard errors by which labels must contradict a forecast to overrule it.
_SIGNIFICANT = 2.5
# A class in fewer than three frames is missing from more of the resamples than this.
_CLASS_QUANTILE = 0.1
_FEWEST_TO_DOUBT_LABELS = 20
# JSON has no infinity.
_LARGEST = 1e6


class NotFinite(VerificationError):
    """A graph gave NaN or infinity on a held-out sample."""


class Evaluator:
    """Scores graphs on the held-out samples. FP32's outputs are kept in `scratch`, on disk.

    Labels that FP32 plainly fails are an error, unless `excuse` gives a reason to expect that.
    Without `needs_objects`, as for an untrained model, a result needs only enough frames.
    """

    def __init__(
        self,
        task: Task,
        part: Part,
        exact: Model,
        budget: Budget,
        scratch: Path,
        excuse: str | None = None,
        needs_objects: bool = True,
    ) -> None:
        self._needs_objects = needs_objects
        self._task, self._part, self._budget, self._scratch = task, part, budget, scratch
        self._labelled, self._labels_ignored, self._tried = part.samples.labelled, None, 0
        for number, sample in enumerate(part.read()):
            if problem := _not_finite(outputs := exact(sample.inputs), sample):
                raise VerificationError(f"In FP32 itself, {problem}. Check the model's weights.")
            np.savez(scratch / f"{number}.npz", *(outputs[name] for name in task.output_names))
        self._reference = found = self._score_fp32()
        if self._labelled and found.frames >= _FEWEST_TO_DOUBT_LABELS and not found.fits_labels():
            scores = f"{found.headline} {100 * found.scores().get(found.headline, 0):.1f}"
            if not excuse:
                raise InputError(
                    f"FP32 itself fails the labels of {part.samples.description} ({scores} on "
                    f"{found.frames} samples), so they cannot show what a precision costs. Check "
                    "the labels' numbering against the model's classes, and its --mean, --std and "
                    "--colour. Or give frames without labels."
                )
            self._labelled, self._labels_ignored = False, f"FP32 scores {scores}, and {excuse}"
            self._reference = self._score_fp32()

    def for_budget(self, budget: Budget) -> "Evaluator":
        """A copy for another export, which shares FP32's outputs and has tried no graph yet."""
        twin = copy.copy(self)
        twin._budget, twin._tried = budget, 0
        return twin

    def _score(self, fp32_scorer: Scorer | None, *graphs: ScoredModel) -> None:
        """Score the graphs, with FP32's stored outputs as the reference."""
        files = (self._scratch / f"{number}.npz" for number in itertools.count())

        def stored_outputs(_: Sample) -> Tensors:
            with np.load(next(files)) as stored:
                return dict(zip(self._task.output_names, stored.values(), strict=True))

        read = self._part.read(truth=self._labelled)
        samples = read if self._labelled else (replace(sample, truth=None) for sample in read)
        fp32 = ScoredModel(self._task, stored_outputs, fp32_scorer)
        score_models(samples, [fp32, *graphs], fp32, weighed=True)

    def _score_fp32(self) -> Scorer:
        self._score(scorer := self._task.scorer())
        return scorer

    @cached_property
    def _resamples(self) -> np.ndarray:
        """How often each frame is drawn. The first row is the sample itself."""
        count = self._reference.frames
        drawn = np.random.RandomState(0).multinomial(count, np.ones(count) / count, _RESAMPLES)
        return np.vstack([np.ones(count), drawn])

    @cached_property
    def _fp32_scores(self) -> list[dict[str, float]]:
        return [self._reference.scores(weights) for weights in self._resamples]

    def shortfall(self) -> str | None:
        """Why the samples are too few to measure a loss as small as the budget, if they are."""
        found = self._reference
        objects = found.fewest_objects * self._needs_objects
        if found.frames >= found.fewest_frames and len(found.seen) >= objects:
            return None
        had, needed = f"{found.frames} samples", f"{found.fewest_frames} samples"
        if objects:
            had += f" with {len(found.seen)} objects"
            needed += f" with {objects} objects"
        return f"it could be tested on only {had}, and that takes {needed}"

    def evaluate(self, model: Model) -> Accuracy:
        """What the model is expected to lose on new frames. Each call widens the intervals."""

        def infer(sample: Sample) -> Tensors:
            if problem := _not_finite(outputs := model(sample.inputs), sample):
                raise NotFinite(problem)
            return outputs

        scorer, forecaster = self._task.scorer(), self._task.forecaster()
        self._score(None, ScoredModel(self._task, infer, scorer, forecaster))
        self._tried += 1
        forecasts = [forecaster.forecast(each) for each in self._resamples] if forecaster else []
        return Accuracy(
            data=self._part.samples.description,
            against="labels" if self._labelled else "FP32",
            labels_ignored=self._labels_ignored,
            frames=scorer.frames,
            conclusive=not self.shortfall(),
            objects=len(scorer.seen),
            objects_lost=scorer.lost(self._reference),
            **self._budget.limits(scorer.headline),
            **self._estimates(scorer, forecasts),
            **(_agreement(forecaster.answers, forecasts) if forecaster else {}),
        )

    def _estimates(self, scorer: Scorer, forecasts: Sequence[Forecast]) -> dict[str, Any]:
        """Each guarded score's expected drop and its interval, and what the labels show."""
        pairs = zip(self._resamples, self._fp32_scores, strict=True)
        scored = [differences(scorer.scores(weights), fp32) for weights, fp32 in pairs]
        foreseen = [each.drops for each in forecasts] or [{}]
        reach = NormalDist().inv_cdf(1 - _RISK / self._tried)
        drops, intervals, labelled = {}, {}, {}
        for name in dict.fromkeys([*scorer.guarded, *self._budget.guard]):
            found = []
            if name in foreseen[0]:
                drop, error = _with_error(foreseen, name)
                found.append((drop, math.hypot(error, _FORECAST_ERROR * drop, forecasts[0].error)))
            if name in scored[0] and (self._labelled or not found):
                found.append(_with_error(scored, name))
            if not found:
                continue
            (drop, error), (shown, noise) = found[0], found[-1]
            if self._labelled and name in scored[0]:
                fp32 = self._fp32_scores[0][name]
                labelled[name] = LabelledScore(fp32=fp32, drop=shown, standard_error=noise)
            # Labels can show that a forecast is too low. A lucky score on them must not lower it.
            if shown - _SIGNIFICANT * noise > drop:
                drop, error = shown, math.hypot(error, noise)
            least = min(drop - reach * error, shown + _SIGNIFICANT * noise)
            drops[name], intervals[name] = drop, (least, drop + reach * error)
        if missing := set(self._budget.guard) - drops.keys():
            raise InputError(
                "--guard: the held-out samples have nothing to count for "
                f"{format_list(sorted(missing))}. Give frames that show it."
            )
        return {"drops": drops, "intervals": intervals, "labelled": labelled}


def _not_finite(outputs: Tensors, sample: Sample) -> str | None:
    wrong = [name for name, array in outputs.items() if not is_finite(array)]
    return f"'{wrong[0]}' is not finite on {sample.name}" if wrong else None


def _with_error(resampled: Sequence[Mapping[str, float]], name: str) -> tuple[float, float]:
    """The figure on the sample itself, and its standard error."""
    values = np.clip([each[name] for each in resampled if name in each], -_LARGEST, _LARGEST)
    return float(values[0]), float(values.std())


def _agreement(answers: str, forecasts: Sequence[Forecast]) -> dict[str, Any]:
    """The share of answers that changed, and the class that most surely lost the most."""
    classes = [
        ClassDrop(
            score=name,
            drop=drop,
            at_least=np.quantile(
                [each.by_class.get(name, 0) for each in forecasts], _CLASS_QUANTILE
            ),
        )
        for name, drop in forecasts[0].by_class.items()
    ]
    return {
        "answers": answers,
        "changed": forecasts[0].changed,
        "changed_at_least": np.quantile([each.changed for each in forecasts], _CLASS_QUANTILE),
        "worst_class": max(classes, key=lambda each: (each.at_least, each.drop), default=None),
    }

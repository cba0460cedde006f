"""The scoring loop that `eval` and export's accuracy check share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from edgeyard.bundle import Tensors
from edgeyard.data.samples import Sample
from edgeyard.tasks.base import Task
from edgeyard.tasks.metrics.base import Scorer
from edgeyard.tasks.metrics.forecast import Forecaster


@dataclass(eq=False)
class ScoredModel:
    """A model, and what adds up its scores. One that only serves as the reference has neither."""

    task: Task
    infer: Callable[[Sample], Tensors]
    scorer: Scorer | None = None
    # Always compares with the reference, even where there are labels.
    forecaster: Forecaster | None = None


def score_models(
    samples: Iterable[Sample],
    models: Sequence[ScoredModel],
    reference: ScoredModel | None,
    weighed: bool,
) -> None:
    """Run each model once on each sample, and add its answer to its scorer and forecaster.

    The answers of `reference`, one of the models, stand in for missing labels. `weighed` is passed
    to `Task.as_truth`.
    """
    forecasting = any(model.forecaster for model in models)
    for sample in samples:
        outputs = {model: model.infer(sample) for model in models}
        expected = {}
        if reference and (sample.truth is None or forecasting):
            expected = reference.task.as_truth(outputs[reference], sample.inputs, weighed)
        for model in models:
            if model.scorer:
                answer = model.task.to_score(outputs[model], sample.inputs)
                model.scorer.add(answer, expected if sample.truth is None else sample.truth)
                if model.forecaster:
                    model.forecaster.add(answer, expected)

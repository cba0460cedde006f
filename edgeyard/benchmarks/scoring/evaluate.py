"""`edgeyard eval`: scoring bundles and checkpoints on the same samples."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from edgeyard.benchmarks.result_files import PathLike, ResultFile
from edgeyard.bundle import GRAPH, Tensors
from edgeyard.data import images
from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Sample, Samples
from edgeyard.errors import InputError, needs_extra
from edgeyard.manifest import Origin, Record
from edgeyard.runtimes.runner import load, require_finite
from edgeyard.storage import printable
from edgeyard.tasks.base import FrameTask, Inputs, Task

LABELS = "labels"


class ModelScores(Record):
    name: str
    model: Origin
    # Both are None for a checkpoint.
    bundle_id: str | None = None
    graph_sha256: str | None
    precision: str
    runtime: str
    emulated: bool
    frames: int = 0
    objects: int = 0
    # Of those that the FP32 model clearly finds. None where none was scored beside it.
    objects_lost: int | None = None
    headline: str = ""
    scores: dict[str, float] = Field(default_factory=dict)


class Evaluation(ResultFile):
    format: str = "edgeyard-eval"
    data: str
    # "labels", or the name of the FP32 model whose answers stood in for them.
    against: str
    results: tuple[ModelScores, ...]


@dataclass(frozen=True)
class _Contender:
    facts: ModelScores
    task: Task
    outputs: Callable[[Inputs], Tensors]


def evaluate(
    *models: PathLike,
    data: PathLike,
    threads: int | None = None,
    emulate: bool = False,
    danger_zone: PathLike | None = None,
    split: str | None = None,
    prompt: str | None = None,
    radar: PathLike | None = None,
    horizon: PathLike | None = None,
    intrinsics: Sequence[float] | None = None,
    bit_depth: int | None = None,
    progress: Callable[[Iterable[Sample], int], Iterable[Sample]] = lambda samples, _: samples,
) -> Evaluation:
    """Score each bundle or checkpoint: against labels, or else against the first in FP32."""
    zone = images.read_mask(Path(danger_zone)) if danger_zone else None
    with ExitStack() as stack:
        contenders = [_open(stack, os.fspath(model), threads, emulate) for model in models]
        kinds = {_question(each.task) for each in contenders}
        if len(kinds) != 1:
            raise InputError("Give one or more models, all of the same task and classes.")
        _require_one_order(contenders)
        if zone is not None and kinds.pop()[0] != "segmentation":
            raise InputError("--danger-zone is for segmentation. Leave it out.")
        reader = max((each.task for each in contenders), key=lambda task: len(task.input_names))
        extras = DataOptions.parse(
            horizon=horizon,
            intrinsics=intrinsics,
            radar=radar,
            prompt=prompt,
            split=split,
            bit_depth=bit_depth,
        )
        samples = Samples(Path(data), reader, extras)
        exact = next((n for n, c in enumerate(contenders) if c.facts.precision == "fp32"), None)
        if not samples.labelled and (exact is None or len(contenders) == 1):
            raise InputError(
                f"{data} has no labels for this model. Add them, or name an FP32 bundle or the "
                "checkpoint beside the bundle, to measure their agreement."
            )
        scorers = [each.task.scorer(zone) for each in contenders]
        for sample in progress(samples.read(truth=True), samples.count):
            given = [{n: sample.inputs[n] for n in each.task.input_names} for each in contenders]
            outputs = [
                require_finite(each.task, each.outputs(x), f"{sample.name}, in {each.facts.name}")
                for each, x in zip(contenders, given, strict=True)
            ]
            truth = sample.truth
            if truth is None and exact is not None:
                truth = contenders[exact].task.as_truth(outputs[exact], given[exact], weighed=False)
            for each, scorer, y, x in zip(contenders, scorers, outputs, given, strict=True):
                scorer.add(each.task.to_score(y, x), truth or {})
    results = []
    for each, scorer in zip(contenders, scorers, strict=True):
        found: dict[str, Any] = {"scores": scorer.scores(), "headline": scorer.headline}
        found |= {"frames": scorer.frames, "objects": len(scorer.seen)}
        if exact is not None and scorer.seen and scorer is not scorers[exact]:
            found["objects_lost"] = scorer.lost(scorers[exact])
        results.append(each.facts.model_copy(update=found))
    against = LABELS if samples.labelled or exact is None else results[exact].name
    return Evaluation(data=samples.description, against=against, results=tuple(results))


def _question(task: Task) -> tuple[object, ...]:
    if isinstance(task, FrameTask):
        return task.spec.kind, len(task.spec.classes)
    return "tensors", task.input_names, task.output_names


def _require_one_order(contenders: Sequence[_Contender]) -> None:
    """Labels are read once, so a class must have the same index in every model that names it."""
    indices: dict[str, int] = {}
    for each in contenders:
        classes = each.task.spec.classes if isinstance(each.task, FrameTask) else ()
        for name in classes:
            if indices.setdefault(name, classes.index(name)) != classes.index(name):
                raise InputError(
                    f"{each.facts.name} has the class '{name}' in another place than an earlier "
                    "model has. Score each by itself."
                )


def _open(stack: ExitStack, name: str, threads: int | None, emulate: bool) -> _Contender:
    path = Path(name)
    if path.is_file() or (name.startswith("timm/") and not path.exists()):
        with needs_extra("export"):
            from edgeyard.models.inference import Eager
        eager = Eager(name, threads)
        facts = ModelScores(
            name=printable(name),
            model=eager.origin,
            graph_sha256=None,
            precision="fp32",
            runtime=eager.description,
            emulated=False,
        )
        return _Contender(facts, eager.task, eager.outputs)
    runner = stack.enter_context(load(path, threads, emulate=emulate))
    facts = ModelScores(
        name=runner.bundle.name,
        bundle_id=runner.manifest.id,
        model=runner.manifest.model,
        graph_sha256=runner.manifest.files[GRAPH],
        precision=runner.manifest.precision,
        runtime=runner.backend.description,
        emulated=emulate,
    )
    return _Contender(facts, runner.task, lambda x: runner.backend.infer(runner.preprocess(x)))

"""`--task`: making a user's own model take frames and give answers."""

import ast
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError, format_list
from edgeyard.exporters.sources.detection_head import DetectorOutput, read_head
from edgeyard.exporters.sources.output_structure import is_probability
from edgeyard.exporters.sources.source import Request, Source
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.fold.constants import fold_constants
from edgeyard.tasks import frame_task
from edgeyard.tasks.detection_head import HEADS
from edgeyard.tasks.settings import adjusted, numbered_classes

# What each kind of model is most often trained with: ImageNet's normalisation, or YOLO's.
_USUAL: dict[str, dict[str, Any]] = {
    "segmentation": {},
    "classification": {},
    "detection": {
        "fit": "letterbox",
        "interpolation": "linear",
        "bars": 114,
        "mean": (0, 0, 0),
        "std": (1, 1, 1),
    },
}
_FORMS = {
    "segmentation": (4, "logits of 1xCLASSESxHxW"),
    "classification": (2, "logits of 1xCLASSES"),
    "detection": (3, "1x(4+CLASSES)xN, 1xNx(5+CLASSES) or 1xNx6"),
}


def with_task(source: Source, request: Request) -> Source:
    """The source with its input named `image`, and its first output as the task's."""
    if request.task not in _USUAL:
        raise InputError(f"--task is one of {format_list(_USUAL)}, not '{request.task}'.")
    (name, example), *others = source.examples.items()
    takes_floats = example.dtype in (np.float32, np.float16)
    if others or not takes_floats or example.ndim != 4 or example.shape[:2] != (1, 3):
        takes = format_list(f"{key} {x.dtype} {x.shape}" for key, x in source.examples.items())
        raise InputError(f"--task needs one float input of 1x3xHxW. The model takes {takes}.")
    if tuple(request.frame.get("size", example.shape[2:])) != example.shape[2:]:
        raise InputError(f"The model's input is {example.shape}. Leave out --size.")
    usual = FrameSpec(size=(1, 1), layout=request.layout, **_USUAL[request.task])
    spec = TaskSpec.model_validate({"kind": request.task, "frame": usual})
    spec = adjusted(spec, {**request.frame, "size": example.shape[2:]}, min_score=request.min_score)
    task = frame_task(spec, Path)
    image = task.source_inputs(task.example())["image"].astype(example.dtype)
    # Rounding to INT8 can flatten the scores that tell one layout from another.
    output, result = next(iter((source.unrounded or source.evaluate)({name: image}).items()))
    (renamed,) = task.output_names

    @cache
    def capture() -> ir.Model:
        model = source.capture()
        graph = model.graph
        graph.outputs[:] = [value for value in graph.outputs if value.name == output]
        values = ir.convenience.create_value_mapping(graph)
        for taken in {"image", renamed} & values.keys():
            values[taken].name = f"{taken}.own"
        graph.inputs[0].name, graph.outputs[0].name = "image", renamed
        return model

    @cache
    def value() -> ir.Value:
        PassManager(capture()).apply(fold_constants)
        return capture().graph.outputs[0]

    def adapted(evaluate: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
        def on_image(inputs: Tensors) -> Tensors:
            given = inputs["image"].astype(example.dtype, copy=False)
            return {renamed: evaluate({name: given})[output].astype(np.float32, copy=False)}

        return on_image

    spec = _described(spec, request, source.metadata, output, result, value)
    return replace(
        source,
        task=frame_task(spec, Path),
        capture=capture,
        evaluate=adapted(source.evaluate),
        unrounded=source.unrounded and adapted(source.unrounded),
        examples={"image": example.astype(np.float32)},
        examples_are_real=False,
        returned_as={},
    )


def _described(
    spec: TaskSpec,
    request: Request,
    metadata: Mapping[str, str],
    name: str,
    result: np.ndarray,
    value: Callable[[], ir.Value],
) -> TaskSpec:
    """The task, with the classes and the layout that the model's output has."""
    rank, form = _FORMS[spec.kind]
    span = f", from {result.min():.3g} to {result.max():.3g}" if result.size else ""
    wrong = InputError(
        f"For {spec.kind} the model must give {form}. Its '{name}' is {result.dtype} "
        f"{result.shape}{span}. Change it, or pick another with --output."
    )
    if result.ndim != rank or len(result) != 1 or result.dtype.kind != "f":
        raise wrong
    recorded = _recorded_classes(metadata)
    if spec.kind == "detection":
        named, sample = len(recorded or request.classes or ()), result[0].astype(np.float32)
        output = DetectorOutput(name, sample, spec.frame.size, named, metadata, value)
        head, count = read_head(output, request.head)
        classes = [str(index) for index in range(count)]
        spec = adjusted(spec, {}, head=head, objectness=HEADS[head].objectness)
    else:
        classes, single = numbered_classes(result.shape[1]), result.shape[1] == 1
        spec = adjusted(spec, {}, sigmoid=single and is_probability(value()))
        in_unit_range = result.min() >= 0 and result.max() <= 1
        if single and spec.kind == "segmentation" and in_unit_range and not spec.sigmoid:
            raise wrong  # it may be a probability that the graph does not show as one
    spec = adjusted(spec, {}, classes=recorded if len(recorded) == len(classes) else classes)
    return adjusted(spec, {}, classes=request.classes)


def _recorded_classes(metadata: Mapping[str, str]) -> list[str]:
    """The names that Ultralytics writes into its files, as in {0: 'boat', 1: 'buoy'}."""
    with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata["names"])
        if isinstance(names, dict | list):
            return [str(names[index]) for index in range(len(names))]
    return []

"""`--task`: making a user's own model take frames and give answers."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError, some
from edgeyard.exporters.source import Request, Source
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.tasks import frame_task, frames
from edgeyard.tasks.settings import adjusted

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


def with_task(source: Source, request: Request) -> Source:
    """The source with its input named `image`, and its first output as the task's."""
    if request.task not in _USUAL:
        raise InputError(f"--task is one of {some(_USUAL)}, not '{request.task}'.")
    (name, example), *others = source.examples.items()
    takes_floats = example.dtype in (np.float32, np.float16)
    if others or not takes_floats or example.ndim != 4 or example.shape[:2] != (1, 3):
        takes = some(f"{key} {x.dtype} {x.shape}" for key, x in source.examples.items())
        raise InputError(f"--task needs one float input of 1x3xHxW. The model takes {takes}.")
    if tuple(request.frame.get("size", example.shape[2:])) != example.shape[2:]:
        raise InputError(f"The model's input is {example.shape}. Leave out --size.")
    usual = FrameSpec(size=(1, 1), layout=request.layout, **_USUAL[request.task])
    spec = TaskSpec.model_validate({"kind": request.task, "frame": usual})
    spec = adjusted(spec, {**request.frame, "size": example.shape[2:]}, min_score=request.min_score)
    image = (frames.generated(spec.frame.size) / 255 - spec.frame.mean) / spec.frame.std
    feeds = {name: image.transpose(2, 0, 1)[None].astype(example.dtype, "C")}
    output, result = next(iter(source.evaluate(feeds).items()))
    count, objectness = _read_head(spec.kind, output, result, len(request.classes or ()))
    spec = adjusted(spec, {}, classes=[str(n) for n in range(count)], objectness=objectness)
    task = frame_task(adjusted(spec, {}, classes=request.classes), Path)
    (renamed,) = task.output_names

    def capture() -> ir.Model:
        model = source.capture()
        graph = model.graph
        graph.outputs[:] = [value for value in graph.outputs if value.name == output]
        values = ir.convenience.create_value_mapping(graph)
        for taken in {"image", renamed} & values.keys():
            values[taken].name = f"{taken}.own"
        graph.inputs[0].name, graph.outputs[0].name = "image", renamed
        return model

    def adapted(evaluate: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
        def on_image(inputs: Tensors) -> Tensors:
            given = inputs["image"].astype(example.dtype, copy=False)
            return {renamed: evaluate({name: given})[output].astype(np.float32, copy=False)}

        return on_image

    return replace(
        source,
        task=task,
        capture=capture,
        evaluate=adapted(source.evaluate),
        unrounded=source.unrounded and adapted(source.unrounded),
        examples={"image": example.astype(np.float32)},
        examples_are_real=False,
        returned_as={},
    )


def _read_head(kind: str, name: str, result: np.ndarray, named: int) -> tuple[int, bool]:
    """The number of classes, and whether a detector's rows hold an objectness."""
    rank, form = {
        "segmentation": (4, "logits of 1xCLASSESxHxW"),
        "classification": (2, "logits of 1xCLASSES"),
        "detection": (3, "1x(4+CLASSES)xN or 1xNx(5+CLASSES), with scores from 0 to 1"),
    }[kind]
    wrong = InputError(
        f"For {kind} the model must give {form}. Its '{name}' is {result.dtype} {result.shape}, "
        f"from {result.min():.3g} to {result.max():.3g}. Change it, or pick another with --output."
    )
    if result.ndim != rank or len(result) != 1 or result.dtype.kind != "f":
        raise wrong
    if kind != "detection":
        one_plane = kind == "segmentation" and result.shape[1] == 1
        if one_plane and result.min() >= 0 and result.max() <= 1:  # already through a sigmoid
            raise wrong
        return result.shape[1] + one_plane, False
    rows_last = result.shape[1] in (named + 4, named + 5) if named else np.less(*result.shape[1:])
    rows = result[0].T if rows_last else result[0]
    objectness = rows.shape[1] == named + 5 if named else not rows_last and rows.shape[1] > 5
    if rows.shape[1] < 5 or rows[:, 4:].min() < 0 or rows[:, 4:].max() > 1:
        raise wrong
    return rows.shape[1] - 4 - objectness, objectness

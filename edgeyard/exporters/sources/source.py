"""The model that an export starts from, in whatever form it was given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError
from edgeyard.manifest import FrameSpec, ImageLayout, Origin, TaskSpec, TensorSpec
from edgeyard.runtimes.target import Int8Rules
from edgeyard.tasks.base import FrameTask
from edgeyard.tasks.settings import adjusted

_ANY_TASK = TaskSpec(kind="classification", frame=FrameSpec(size=(1, 1)))


@dataclass(frozen=True)
class Request:
    """What the user said about the model."""

    layout: ImageLayout
    example_inputs: Any = None
    inputs: Sequence[TensorSpec] = ()
    weights: str | None = None
    weights_key: str | None = None
    ema: bool = True
    untrained: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    # Fields of FrameSpec that override the model's own.
    frame: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: Path | None = None
    min_score: float | None = None
    task: str | None = None
    head: str | None = None
    # How the target takes INT8, if a quantised source is to stay so.
    int8: Int8Rules | None = None

    def adjust(self, task: TaskSpec | None) -> TaskSpec | None:
        """The model's own task, as the user changed it. None for a model that has none."""
        kind = task.kind if task else self.task
        if self.task not in (None, kind):
            raise InputError(f"This model's task is {kind}. Leave out --task.")
        if self.tokenizer and kind != "grounding":
            raise InputError("--tokenizer is for grounding. Leave it out.")
        if self.min_score is not None and kind not in ("grounding", "detection"):
            raise InputError("--min-score is for grounding and detection. Leave it out.")
        if self.head and (task or kind != "detection"):
            raise InputError("--head is for --task detection. Leave it out.")
        if kind is None and (self.frame or self.classes):
            raise InputError(
                "This model keeps its own inputs and outputs, so --size, --mean, --std, --colour, "
                "--fit, --interpolation and --classes do not apply. Leave them out, or add --task."
            )
        if task is None:
            return None
        given = {**self.frame, "layout": self.layout}
        for spec in self.inputs:
            if spec.name == "image" and len(spec.shape) == 4 and spec.shape[:2] == (1, 3):
                given.setdefault("size", spec.shape[2:])
            elif spec.name == "image" or ("size" not in given and len(self.inputs) == 1):
                raise InputError("This model takes one camera frame. Set its size with --size HxW.")
        return adjusted(task, given, classes=self.classes, min_score=self.min_score)

    def image_shape(self) -> tuple[int, ...]:
        if "size" not in self.frame:
            raise InputError("Give the size of the model's image, as in --size 384x512.")
        return (1, 3, *adjusted(_ANY_TASK, self.frame).frame.size)


@dataclass(frozen=True)
class Source:
    origin: Origin
    task: FrameTask | None
    # Slow, so it waits until the cheap checks have passed.
    capture: Callable[[], ir.Model]
    # The model itself, never our graph of it.
    evaluate: Callable[[Tensors], Tensors]
    # Inputs of the right shapes and types, and whether their values are the user's.
    examples: Tensors
    examples_are_real: bool
    # From the graph's name for an output to the module's, where they differ.
    returned_as: Mapping[str, str] = field(default_factory=dict)
    # What the task needs in the bundle, by its name there.
    files: Mapping[str, Path] = field(default_factory=dict)
    # What the source itself computes in: "fp32", or "fp16" or "int8" for an ONNX file.
    precision: str = "fp32"
    # Whether the captured graph holds the source's own Q/DQ, in the form that the target takes.
    keeps_int8: bool = False
    # An INT8 source with its activations left unrounded, which shows how much that rounding does.
    unrounded: Callable[[Tensors], Tensors] | None = None
    # What an ONNX file says about itself.
    metadata: Mapping[str, str] = field(default_factory=dict)


def blank(spec: TensorSpec) -> np.ndarray:
    """A stand-in for an input known only by shape. Ones are valid as ids and as masks."""
    try:
        return np.ones([size or 0 for size in spec.shape], spec.dtype)
    except (TypeError, ValueError, MemoryError) as error:
        raise InputError(f"An input cannot be {spec}: {error}. Check --input.") from None

"""The model that an export starts from, in whatever form it was given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import ValidationError

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError
from edgeyard.manifest import ImageLayout, Origin, TaskSpec, TensorSpec
from edgeyard.tasks.base import FrameTask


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

    def adjust(self, task: TaskSpec | None) -> TaskSpec | None:
        if (self.tokenizer or self.min_score) and not (task and task.tokens):
            raise InputError("--tokenizer and --min-score are for grounding. Leave them out.")
        if task is None:
            if self.frame or self.classes:
                raise InputError(
                    "This model keeps its own inputs and outputs, so --size, --mean, --std, "
                    "--fit, --interpolation and --classes do not apply. Leave them out."
                )
            return None
        given = {**self.frame, "layout": self.layout}
        if given.get("fit", task.frame.fit) != task.frame.fit:
            given["crop_fraction"] = 1.0
        for spec in self.inputs:
            if spec.name == "image" and len(spec.shape) == 4 and spec.shape[:2] == (1, 3):
                given.setdefault("size", spec.shape[2:])
            elif spec.name == "image" or ("size" not in given and len(self.inputs) == 1):
                raise InputError("This model takes one camera frame. Set its size with --size HxW.")
        fields = task.model_dump()
        fields |= {"frame": fields["frame"] | given, "classes": self.classes or task.classes}
        fields |= {} if self.min_score is None else {"min_score": self.min_score}
        try:
            return TaskSpec.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            option = next(str(part) for part in first["loc"] if part != "frame").replace("_", "-")
            raise InputError(f"--{option} is not valid: {first['msg']}.") from None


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


def blank(spec: TensorSpec) -> np.ndarray:
    """A stand-in for an input known only by shape. Ones are valid as ids and as masks."""
    try:
        return np.ones([size or 0 for size in spec.shape], spec.dtype)
    except (TypeError, ValueError, MemoryError) as error:
        raise InputError(f"An input cannot be {spec}: {error}. Check --input.") from None

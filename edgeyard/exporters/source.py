"""The model that an export starts from, in whatever form it was given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import ValidationError

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError
from edgeyard.manifest import FrameSpec, ImageLayout, Origin, TaskSpec, TensorSpec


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

    def adjust(self, task: TaskSpec | None) -> TaskSpec | None:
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
        try:
            frame = FrameSpec.model_validate(task.frame.model_dump() | given)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"--{first['loc'][0]} is not valid: {first['msg']}.") from None
        if max(frame.size) > LARGEST_SIDE:
            raise InputError(f"An input may be up to {LARGEST_SIDE} pixels a side. Lower --size.")
        return task.model_copy(
            update={"frame": frame, "classes": tuple(self.classes or task.classes)}
        )


LARGEST_SIDE = 4096


@dataclass(frozen=True)
class Source:
    origin: Origin
    task: TaskSpec | None
    # Slow, so it waits until the cheap checks have passed.
    capture: Callable[[], ir.Model]
    # The model itself, never our graph of it.
    evaluate: Callable[[Tensors], Tensors]
    # Inputs of the right shapes and types, and whether their values are the user's.
    examples: Tensors
    examples_are_real: bool
    # From the graph's name for an output to the module's, where they differ.
    returned_as: Mapping[str, str] = field(default_factory=dict)


def blank(spec: TensorSpec) -> np.ndarray:
    """A stand-in for an input known only by shape. Ones are valid as ids and as masks."""
    try:
        return np.ones([size or 0 for size in spec.shape], spec.dtype)
    except (TypeError, ValueError, MemoryError) as error:
        raise InputError(f"An input cannot be {spec}: {error}. Check --input.") from None

"""The contract between a caller's inputs and a graph's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.data import frames
from edgeyard.errors import InputError, format_list
from edgeyard.manifest import TaskSpec, TensorSpec
from edgeyard.tasks.metrics.agreement import rules_of
from edgeyard.tasks.metrics.base import Scorer
from edgeyard.tasks.metrics.forecast import Forecaster
from edgeyard.tasks.metrics.tensors import TensorScorer
from edgeyard.tasks.outputs import OutputFolder

Inputs = Mapping[str, Any]
# From the name of one of the bundle's files to its path.
Files = Callable[[str], Path]


class Task(ABC):
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    def preprocess(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Check what the caller gave, and turn it into the graph's inputs."""
        if len(inputs) != len(self.input_names) or any(
            inputs.get(name) is None for name in self.input_names
        ):
            given = [name for name, value in inputs.items() if value is not None]
            raise InputError(
                f"This model takes {format_list(self.input_names, 9)}, and got "
                f"{format_list(given, 9)}. "
                "Pass each by name."
            )
        return self._preprocess(inputs)

    @abstractmethod
    def _preprocess(self, inputs: Inputs) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def postprocess(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        """Turn the graph's outputs into the answer."""

    @abstractmethod
    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None: ...

    def source_inputs(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """The same sample as the source model takes it."""
        return self.preprocess(inputs)

    @abstractmethod
    def scorer(self, danger_zone: np.ndarray | None = None) -> Scorer: ...

    def forecaster(self) -> Forecaster | None:
        """What predicts the fall in its scores. None where they compare with FP32 already."""
        return None

    def to_score(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        """The answer as its scorer takes it."""
        return self.postprocess(outputs, inputs)

    def as_truth(self, outputs: Tensors, inputs: Inputs, weighed: bool) -> dict[str, Any]:
        """FP32's outputs in the place of labels. If `weighed`, with how sure it is of them."""
        return self.postprocess(outputs, inputs)


class TensorTask(Task):
    """A model with no task, which keeps its own inputs and outputs."""

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        self.input_names = tuple(spec.name for spec in inputs)
        self._inputs = [(spec, np.dtype(spec.dtype)) for spec in inputs]
        self._outputs = [(spec.returned_as or spec.name, spec.name) for spec in outputs]
        self.output_names = tuple(spec.name for spec in outputs)
        self._rules = rules_of(outputs)

    def _preprocess(self, inputs: Inputs) -> dict[str, np.ndarray]:
        feeds = {}
        for spec, dtype in self._inputs:
            given = np.asarray(inputs[spec.name])
            if given.shape != spec.shape or (given.dtype != dtype and not _converts(given, dtype)):
                came = TensorSpec(name=spec.name, shape=given.shape, dtype=str(given.dtype))
                raise InputError(f"Expected {spec}, and got {came}. Convert it first.")
            feeds[spec.name] = np.asarray(given, dtype, order="C")
        return feeds

    def postprocess(self, outputs: Tensors, inputs: Inputs) -> dict[str, np.ndarray]:
        return {returned: outputs[name] for returned, name in self._outputs}

    def save(self, folder: OutputFolder, name: str, inputs: Inputs, answer: Tensors) -> None:
        folder.save_arrays(name, answer)

    def scorer(self, danger_zone: np.ndarray | None = None) -> Scorer:
        return TensorScorer({returned: self._rules[name] for returned, name in self._outputs})


def _converts(given: np.ndarray, dtype: np.dtype) -> bool:
    # Integers for floats are refused: that is how a frame gets in without its normalisation.
    if dtype.kind in "iu" and given.dtype.kind in "iu":
        return np.array_equal(given, given.astype(dtype))
    return given.dtype.kind == dtype.kind


class FrameTask(Task):
    """A model that takes a camera's frame, at any size."""

    output_names: tuple[str, ...] = ("logits",)
    # The graph's inputs that change far less often than the frame.
    static_inputs: tuple[str, ...] = ()

    def __init__(self, spec: TaskSpec, files: Files) -> None:
        self.spec = spec
        self.input_names = ("image",)

    def require_whole_frame(self) -> None:
        if self.spec.frame.fit == "crop" or self.spec.frame.crop_fraction != 1:
            raise InputError("A crop would hide the frame's edges. Use --fit stretch or letterbox.")

    def _preprocess(self, inputs: Inputs) -> dict[str, np.ndarray]:
        return {"image": frames.to_layout(self._fitted(inputs), self.spec.frame.layout)}

    def source_inputs(self, inputs: Inputs) -> dict[str, np.ndarray]:
        # Normalised here and not by the graph's own nodes, so that verification covers those.
        frame = self.spec.frame
        fitted = self._fitted(inputs)[..., :: 1 if frame.colour == "rgb" else -1]
        planes = np.ascontiguousarray(fitted.transpose(2, 0, 1), np.float32)
        mean, std = 255 * np.array([frame.mean, frame.std], np.float32)[..., None, None]
        feeds = self.preprocess(inputs)
        floats = {name: x.astype(np.float32) for name, x in feeds.items() if x.dtype == np.uint8}
        return feeds | floats | {"image": ((planes - mean) / std)[None]}

    def example(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """A generated sample, with a frame of that size."""
        return {"image": frames.generated(size or self.spec.frame.size)}

    def _fitted(self, inputs: Inputs) -> np.ndarray:
        frame = self.spec.frame
        return frames.fit(frames.checked(inputs["image"]), frame, fill=frame.bars)

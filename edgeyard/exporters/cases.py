"""The samples that an export is verified on."""

from pathlib import Path

import numpy as np

from edgeyard.bundle import Tensors
from edgeyard.exporters.source import Source
from edgeyard.manifest import TensorSpec
from edgeyard.tasks.base import FrameTask, Inputs, Task, TensorTask
from edgeyard.tasks.samples import Extras, Samples, spread
from edgeyard.verification.compare import Case, is_finite

PROBE_NAME = "the generated probe"


def gather_cases(source: Source, data: Path | None, extras: Extras, most: int) -> list[Case]:
    """The probe first, then the user's example inputs and data."""
    task: Task
    if source.task:
        task = source.task
    else:
        specs = [
            TensorSpec(name=name, shape=array.shape, dtype=array.dtype.name)
            for name, array in source.examples.items()
        ]
        task = TensorTask(specs, ())

    def case(name: str, inputs: Inputs) -> Case:
        return Case(name, task.prepare(inputs), source.evaluate(task.source_inputs(inputs)))

    samples = Samples(data, task, extras, "calibrate") if data else None
    picked = samples.read(spread(range(samples.count), most)) if samples else ()
    users = [case(f"'{sample.name}'", sample.inputs) for sample in picked]
    if source.examples_are_real:
        users.insert(0, case("the example inputs", source.examples))
    if isinstance(task, FrameTask):
        return [case(PROBE_NAME, task.example()), *users]
    like = users[-1].feeds if users else None
    probe = _generated(source.examples, like, signed=True)
    if not all(map(is_finite, source.evaluate(probe).values())):
        probe = _generated(source.examples, like, signed=False)  # it takes a root or a logarithm
    return [case(PROBE_NAME, probe), *users]


def _generated(examples: Tensors, like: Tensors | None, signed: bool) -> dict[str, np.ndarray]:
    """Random inputs in the range of the user's. The bundle stores them, so none are the user's."""
    random, probe = np.random.RandomState(0), {}
    for name, example in examples.items():
        seen = (like or examples)[name]
        low, high = (float(seen.min()), float(seen.max())) if seen.size else (0, 0)
        if example.dtype == np.uint8 and like is None:
            low, high = 0, 255
        values: np.ndarray
        if example.dtype.kind != "f":
            values = random.randint(int(low), int(high) + 1, example.shape, np.int64)
        elif low < high and np.isfinite(high - low):
            values = random.uniform(low, high, example.shape)
        else:
            values = (
                random.standard_normal(example.shape)
                if signed
                else random.uniform(0.1, 0.9, example.shape)
            )
        probe[name] = np.asarray(values, example.dtype)
    return probe

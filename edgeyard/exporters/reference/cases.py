"""The samples that an export is verified on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeyard.data import frames
from edgeyard.data.options import DataOptions
from edgeyard.data.samples import Samples, spread
from edgeyard.exporters.reference import probe
from edgeyard.exporters.reference.output_rules import output_rules
from edgeyard.exporters.sources.source import Source
from edgeyard.manifest import TaskSpec, TensorSpec
from edgeyard.passes.core import cost
from edgeyard.tasks.base import Inputs, Task, TensorTask
from edgeyard.tasks.metrics.agreement import LIMITS, part_errors
from edgeyard.verification.compare import Case, is_finite
from edgeyard.verification.tolerances import allowing

PROBE_NAME = "the generated probe"
# The MACs to spend on drawing candidates for the probe, and on raising the best one's scores.
_DRAWING_EFFORT, _MOST_DRAWS = 1e10, 6
_CLIMBING_EFFORT, _FEWEST_STEPS, _MOST_STEPS = 6e10, 16, 400
_NOISIEST_SOURCE = 0.2


def users_cases(
    source: Source, data: Path | None, data_options: DataOptions, most: int
) -> list[Case]:
    """The user's example inputs, and `most` samples spread through their data."""
    samples = Samples(data, _task(source), data_options, "calibrate") if data else None
    picked = samples.read(spread(range(samples.count), most)) if samples else ()
    cases = [_case(source, f"'{sample.name}'", sample.inputs) for sample in picked]
    if source.examples_are_real:
        cases.insert(0, _case(source, "the example inputs", source.examples))
    return cases


def with_probe(source: Source, model: ir.Model, users: Sequence[Case]) -> list[Case]:
    """The probe and then the user's cases, each with the rules for comparing `model`'s outputs."""
    task, macs = _task(source), max(1, cost.measure(model.graph).macs)

    def outputs(inputs: Inputs) -> dict[str, np.ndarray]:
        return dict(source.evaluate(task.source_inputs(inputs)))

    generator: probe.FrameGenerator | probe.TensorGenerator
    if source.task:
        generator = probe.FrameGenerator(source.task)
    else:
        like = users[-1].feeds if users else None
        generator = probe.tensor_generator(
            source.examples, like, model, lambda x: all(map(is_finite, outputs(x).values()))
        )
    random = np.random.RandomState(0)
    drawn = [
        generator.draw(random) for _ in range(int(np.clip(_DRAWING_EFFORT / macs, 1, _MOST_DRAWS)))
    ]
    generated = [_case(source, PROBE_NAME, generator.inputs(sample)) for sample in drawn]
    logits = source.task is not None and source.task.class_logits
    rules = output_rules(model.graph, [case.expected for case in (*generated, *users)], logits)
    responses = [probe.response(case.expected, rules) for case in generated]
    first = generated.pop(best := int(np.argmax(responses)))
    if responses[best] < 0:
        steps = int(np.clip(_CLIMBING_EFFORT / macs, _FEWEST_STEPS, _MOST_STEPS))

        def respond(sample: probe.GeneratedInput) -> float:
            return probe.response(outputs(generator.inputs(sample)), rules)

        raised = probe.raise_response(drawn[best], generator, respond, steps)
        first = _case(source, PROBE_NAME, generator.inputs(raised))
    first = replace(first, similar=tuple(generated))
    cases = [replace(case, rules=rules) for case in (first, *users)]
    return cases if source.precision == "fp32" else _at_own_precision(source, cases)


def in_layout(case: Case, task: TaskSpec | None) -> Case:
    """The case with its frame, which is interleaved RGB, in the layout that `task` has."""
    if task is None:
        return case
    image = frames.to_layout(case.feeds["image"][0], task.frame.layout)
    similar = tuple(in_layout(each, task) for each in case.similar)
    return replace(case, feeds={**case.feeds, "image": image}, similar=similar)


def _at_own_precision(source: Source, cases: Sequence[Case]) -> list[Case]:
    """Widen the tolerances for a file in FP16 or INT8, by the error that its own rounding adds."""
    floor = LIMITS[source.precision]
    if source.unrounded is None:
        return [replace(case, floor=floor) for case in cases]
    samples = (*cases, *cases[0].similar)
    rules = cases[0].rules
    errors = [part_errors(source.unrounded(x.source_feeds), x.expected, rules) for x in samples]
    noise = {name: np.max([each[name] for each in errors], 0) for name in rules}
    noise = {name: errors.clip(max=_NOISIEST_SOURCE) for name, errors in noise.items()}
    if source.keeps_int8:
        return [allowing(case, noise, floor) for case in cases]
    floor = max(floor, 2 * max(each.max() for each in noise.values()))
    return [replace(case, floor=floor) for case in cases]


def _task(source: Source) -> Task:
    specs = [
        TensorSpec(name=name, shape=array.shape, dtype=array.dtype.name)
        for name, array in source.examples.items()
    ]
    return source.task or TensorTask(specs, ())


def _case(source: Source, name: str, inputs: Inputs) -> Case:
    task = _task(source)
    given = task.source_inputs(inputs)
    kept = given if source.unrounded else {}
    return Case(name, task.preprocess(inputs), source.evaluate(given), source_feeds=kept)

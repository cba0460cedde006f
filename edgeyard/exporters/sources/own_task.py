"""`--task`: making a user's own model take frames and give answers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeyard.bundle import Tensors
from edgeyard.errors import InputError, format_list
from edgeyard.exporters.config import SourceOptions
from edgeyard.exporters.sources import output_structure
from edgeyard.exporters.sources.source import Source
from edgeyard.manifest import FrameSpec, TaskSpec
from edgeyard.passes.core.manager import PassManager
from edgeyard.passes.fold.constants import fold_constants
from edgeyard.tasks import frame_task, own_model_task
from edgeyard.tasks.model_output import ModelOutput
from edgeyard.tasks.settings import adjusted


def with_task(source: Source, options: SourceOptions) -> Source:
    """The source with its input named `image`, and its first output as the task's."""
    kind = options.task or ""
    usual = FrameSpec(size=(1, 1), **own_model_task(kind).frame_defaults)
    (name, example), *others = source.examples.items()
    takes_floats = example.dtype in (np.float32, np.float16)
    if others or not takes_floats or example.ndim != 4 or example.shape[:2] != (1, 3):
        takes = format_list(f"{key} {x.dtype} {x.shape}" for key, x in source.examples.items())
        raise InputError(f"--task needs one float input of 1x3xHxW. The model takes {takes}.")
    if options.size not in (None, example.shape[2:]):
        raise InputError(f"The model's input is {example.shape}. Leave out --size.")
    frame = options.frame | {"size": example.shape[2:]}
    spec = adjusted(TaskSpec(kind=kind, frame=usual), frame, min_score=options.min_score)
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

    seen = ModelOutput(
        output,
        result,
        source.metadata,
        options.classes,
        options.head,
        is_probability=lambda: output_structure.is_probability(value()),
        selects_rows=lambda: output_structure.selects_rows(value()),
        joined_widths=lambda: output_structure.joined_widths(value()),
        class_count=lambda: output_structure.class_count(value()),
    )
    return replace(
        source,
        task=frame_task(task.described_by(seen), Path),
        capture=capture,
        evaluate=adapted(source.evaluate),
        unrounded=source.unrounded and adapted(source.unrounded),
        examples={"image": example.astype(np.float32)},
        examples_are_real=False,
        returned_as={},
    )

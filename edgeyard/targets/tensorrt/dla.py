"""The DLA's form of an INT8 graph: no Q/DQ nodes, and a cache with a scale for every tensor."""

import logging
import struct
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgeyard.calibration.converters import Int8Converter
from edgeyard.calibration.layers import new_constant
from edgeyard.exporters.compiling import Compiled, VariantJob
from edgeyard.exporters.writing import save_graph
from edgeyard.manifest import Attempt
from edgeyard.runtimes import emulator
from edgeyard.runtimes.probe import dithered, mean_of
from edgeyard.targets.tensorrt import CALIBRATION_CACHE, DLA_GRAPH
from edgeyard.tasks.metrics.agreement import disagreement, part_errors, rules_of
from edgeyard.verification.tolerances import allowing, excluding_dead

_CACHE_HEADER = "TRT-8602-EntropyCalibration2"


def add_dla_graph(job: VariantJob) -> Compiled:
    """Write the DLA's form of an INT8 graph, unless it misses the budget or the probe."""
    converter, manifest, probe, folder = job.converter, job.manifest, job.probe, job.folder
    if not isinstance(converter, Int8Converter):
        return Compiled()
    logging.getLogger("edgeyard").info("Testing the DLA's form")
    model, scales = converter.without_nodes(job.kept)
    with closing(emulator.session(quantised_everywhere(model, scales))) as session:
        accuracy, problem = job.evaluate(session.infer) if job.evaluate else (None, None)
        outputs = mean_of([*map(session.infer, dithered(probe.feeds, probe.runs))])
    noise = part_errors(outputs, probe.expected, rules := rules_of(manifest.outputs))
    widened = allowing(replace(probe, rules=rules), noise, manifest.tolerance)
    rules = dict(excluding_dead(widened, manifest.tolerance, "int8")[0].rules)
    if not problem and (wrong := disagreement(outputs, probe.expected, manifest.tolerance, rules)):
        problem = f"on the probe, {wrong}"
    attempt = Attempt(
        precision="int8",
        kept=len(job.kept),
        reduced_share=job.reduced_share,
        accuracy=accuracy,
        outcome=problem or "holds",
    )
    if problem:
        return Compiled(manifest_fields={"dla": attempt})
    save_graph(model, folder / DLA_GRAPH, manifest.model.untrained)
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    (folder / CALIBRATION_CACHE).write_text("\n".join([_CACHE_HEADER, *lines, ""]), "utf-8")
    if accuracy:
        return Compiled(manifest_fields={"dla": attempt, "dla_rules": rules})
    unchecked = ("the budget on a DLA, which quantises every tensor",)
    return Compiled(not_checked=unchecked, manifest_fields={"dla_rules": rules})


def quantised_everywhere(model: ir.Model, scales: Mapping[str, float]) -> ir.Model:
    """A copy in which each float tensor that has a scale is rounded to INT8, outputs included."""
    model = model.clone()
    graph = model.graph
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        name, producer = value.name or "", value.producer()
        if value.dtype != emulator.FLOAT or name not in scales:
            continue
        scale, zero = (
            new_constant(producer or graph[0], "dla", array)
            for array in (np.array(scales[name], np.float32), np.array(0, np.int8))
        )
        whole, back = ir.val(f"{name}.q"), ir.val(f"{name}.dq", value.dtype, value.shape)
        value.replace_all_uses_with(back, replace_graph_outputs=True)
        if back.is_graph_output():
            value.name, back.name = f"{name}.unrounded", name
        pair = [
            ir.node("QuantizeLinear", [value, scale, zero], outputs=[whole]),
            ir.node("DequantizeLinear", [whole, scale, zero], outputs=[back]),
        ]
        if producer:
            graph.insert_after(producer, pair)
        else:
            graph.insert_before(graph[0], pair)
    return model

"""The DLA's form of an INT8 graph: no Q/DQ nodes, and a cache with a scale for every tensor."""

import logging
import struct
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from edgeyard.calibration.converters import Int8Converter
from edgeyard.calibration.layers import find_layers
from edgeyard.exporters.compiling import VariantJob
from edgeyard.exporters.writing import save_graph
from edgeyard.manifest import Attempt
from edgeyard.passes.core.building import add_constant, qdq_pair
from edgeyard.passes.core.nodes import op_type, operand, private_producer
from edgeyard.runtimes import emulator
from edgeyard.runtimes.operators import WEIGHTED
from edgeyard.runtimes.probe import dithered, mean_of
from edgeyard.runtimes.target import Compiled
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
    model, scales = implicit_int8(converter, job.kept)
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


def implicit_int8(
    converter: Int8Converter, kept: Collection[str]
) -> tuple[ir.Model, dict[str, float]]:
    """The graph with rounded weights and no Q/DQ nodes, and a scale for each tensor."""
    quantiser = converter.quantiser
    model = quantiser.model.clone()
    scales = {name: (peak or 1) / 127 for name, peak in converter.peaks.values.items()}
    scales |= {name: params.scale for name, params in quantiser.params.items()}
    for node in model.graph:  # a ReLU's input needs no range for what the ReLU cuts off
        if op_type(node) == "Relu" and private_producer(operand(node, 0), "Add", *WEIGHTED):
            scales[operand(node, 0).name or ""] = scales[node.outputs[0].name or ""]
    for layer in find_layers(model.graph):
        if layer.name in kept:  # TensorRT leaves a layer with no range in float
            scales.pop(layer.input.name or "", None)
            continue
        rounded = quantiser.weights[layer.name]
        if layer.takes_bias:
            layer.set_constant(2, layer.bias() + rounded.shift)
        layer.set_constant(1, layer.as_weight(rounded.whole * rounded.scales))
    RemoveUnusedNodesPass()(model)
    return model, scales


def quantised_everywhere(model: ir.Model, scales: Mapping[str, float]) -> ir.Model:
    """A copy in which each float tensor that has a scale is rounded to INT8, outputs included."""
    model = model.clone()
    graph = model.graph
    zero = add_constant(graph, "dla.zero", np.int8(0))
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        name, producer = value.name or "", value.producer()
        if value.dtype != emulator.FLOAT or name not in scales:
            continue
        scale = add_constant(graph, f"{name}.scale", np.float32(scales[name]))
        pair = qdq_pair(value, scale, zero, name)
        value.replace_all_uses_with(rounded := pair[1].outputs[0], replace_graph_outputs=True)
        pair[0].replace_input_with(0, value)
        if rounded.is_graph_output():
            value.name, rounded.name = f"{name}.unrounded", name
        if producer:
            graph.insert_after(producer, pair)
        else:
            graph.insert_before(graph[0], pair)
    return model

"""Converting a graph to FP16. Its inputs and outputs keep their types."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.contract import Outcome, Pass
from edgeyard.passes.nodes import constant, kind
from edgeyard.runtimes.emulator import cast_node, retype, retype_attributes
from edgeyard.targets import Target

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
SMALLEST_HALF, LARGEST_HALF = 2.0**-24, 65504.0
# Inputs that ONNX fixes as float32.
_STAY_FLOAT = {("Resize", 1), ("Resize", 2), *(("NonMaxSuppression", index) for index in range(5))}


def to_half(target: Target) -> Pass:
    def run(model: ir.Model) -> Outcome:
        top = model.graph
        float_outputs = [value for value in top.outputs if value.dtype == FLOAT]
        for graph in (top, *top.subgraphs()):
            for value in list(graph.initializers.values()):
                if value.dtype == FLOAT:
                    _convert_constant(graph, value, target.smallest_guard)
            for node in list(graph):
                retype_attributes(node, FLOAT, HALF)
                _cast_fixed_inputs(graph, node)
                for value in node.outputs:
                    retype(value, FLOAT, HALF)
            for value in graph.inputs if graph is not top else ():
                retype(value, FLOAT, HALF)
        for value in top.inputs:
            if value.dtype == FLOAT and (uses := value.uses()):
                cast = cast_node(value, HALF, f"{value.name}.half")
                top.insert_before(top[0], cast)
                for node, index in uses:
                    node.replace_input_with(index, cast.outputs[0])
        for index, value in enumerate(top.outputs):
            if value in float_outputs and value.dtype == HALF:
                name, value.name = value.name or "", f"{value.name}.half"
                top.append(cast := cast_node(value, FLOAT, name))
                top.outputs[index] = cast.outputs[0]
        return Outcome(1)

    return Pass("convert to FP16", run)


def _convert_constant(graph: ir.Graph, value: ir.Value, smallest: float) -> None:
    array = np.asarray(constant(value))
    uses = [(node, index) for node, index in value.uses() if (kind(node), index) not in _STAY_FLOAT]
    if not uses and not value.is_graph_output():
        return
    if array.size == 1 and all(kind(node) in ("Add", "Clip", "Max") for node, _ in uses):
        # A guard against dividing by zero must not itself become zero.
        array = np.sign(array) * smallest if abs(array.item()) < SMALLEST_HALF else array
    if all(kind(node) in ("Add", "Clip", "Max", "Min", "Where") for node, _ in uses):
        # A mask of -1e12 means "very low", and stays finite.
        array = np.where(np.isinf(array), array, array.clip(-LARGEST_HALF, LARGEST_HALF))
    with np.errstate(over="ignore"):  # verification names the layer
        tensor = ir.tensor(np.asarray(array, np.float16, order="C"))
    if len(uses) == len(value.uses()):
        value.const_value = tensor
        retype(value, FLOAT, HALF)
        return
    half = ir.val(f"{value.name}.half", HALF, value.shape, const_value=tensor)
    graph.register_initializer(half)
    for node, index in uses:
        node.replace_input_with(index, half)


def _cast_fixed_inputs(graph: ir.Graph, node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if (kind(node), index) in _STAY_FLOAT and value is not None and value.dtype == HALF:
            graph.insert_before(
                node, cast := cast_node(value, FLOAT, f"{node.name}.in{index}.float")
            )
            node.replace_input_with(index, cast.outputs[0])

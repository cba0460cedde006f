"""Converting a graph to FP16. Its inputs and outputs keep their types."""

from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from edgeyard.passes.core.building import add_constant
from edgeyard.passes.core.manager import Changes, Pass
from edgeyard.passes.core.nodes import constant, op_type, operand, operands
from edgeyard.runtimes.emulator import FLOAT, HALF, cast_node, retype, retype_attributes
from edgeyard.runtimes.target import Target

SMALLEST_HALF, LARGEST_HALF = 2.0**-24, 65504.0
_HALF_TYPE = "tensor(float16)"
_GRID_ARITHMETIC = frozenset({"Add", "Concat", "Div", "Mul", "Reshape", "Sub", "Transpose"})


def to_fp16(target: Target, in_fp32: Collection[str] = ()) -> Pass:
    """Make a pass that converts all nodes to FP16, except `in_fp32` and those that need FP32."""

    def run(model: ir.Model) -> Changes:
        graph = model.graph
        kept = _needing_fp32(graph) if "fp32" in target.precisions else set()
        kept |= {node for node in graph if node.name in in_fp32}
        floats = {value for value in graph.outputs if value.dtype == FLOAT}
        converter = _Fp16Rewriter(graph, target.smallest_guard)
        for node in list(graph):
            converter.convert(node, FLOAT if node in kept else HALF)
        for index, value in enumerate(graph.outputs):
            if value in floats and value.dtype == HALF:
                name, value.name = value.name or "", f"{value.name}.half"
                graph.append(cast := cast_node(value, FLOAT, name))
                graph.outputs[index] = cast.outputs[0]
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]
        return Changes(1)

    return Pass("convert to FP16", run)


def fp32_nodes(graph: ir.Graph) -> list[str]:
    """The nodes of a converted graph that still compute in FP32."""
    return [n.name or "" for n in graph if n.outputs[0].dtype == FLOAT and op_type(n) != "Cast"]


def _needing_fp32(graph: ir.Graph) -> set[ir.Node]:
    """Control flow, and GridSample with its grid, which FP16 moves by hundredths of a pixel."""
    kept = {node for node in graph if _nested(node) or op_type(node) == "GridSample"}
    grids = [operand(node, 1) for node in kept if op_type(node) == "GridSample"]
    while grids:
        node = grids.pop().producer()
        if node is not None and op_type(node) in _GRID_ARITHMETIC and node not in kept:
            kept.add(node)
            grids += operands(node)
    return kept


def _nested(node: ir.Node) -> list[ir.Node]:
    bodies = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return [inner for body in bodies for inner in body.all_nodes()]


def _takes_half(node: ir.Node, index: int, opset: int) -> bool:
    """Whether this input may be FP16. ONNX fixes some as FP32, such as Resize's scales."""
    formals = onnx.defs.get_schema(node.op_type, opset).inputs
    return _HALF_TYPE in formals[min(index, len(formals) - 1)].types


def _gives_half(node: ir.Node, opset: int) -> bool:
    formal = onnx.defs.get_schema(node.op_type, opset).outputs[0]
    return node.outputs[0].dtype != FLOAT or _HALF_TYPE in formal.types


class _Fp16Rewriter:
    def __init__(self, graph: ir.Graph, smallest_guard: float) -> None:
        self._graph, self._smallest_guard = graph, smallest_guard
        values = ir.convenience.create_value_mapping(graph).values()
        self._floats = {value for value in values if value.dtype == FLOAT}
        self._opset = graph.opset_imports[""]
        self._copies: dict[tuple[ir.Value, str], ir.Value] = {}

    def convert(self, node: ir.Node, dtype: ir.DataType) -> None:
        dtype = dtype if _gives_half(node, self._opset) else FLOAT
        for reader in (node, *_nested(node)):
            for index, value in enumerate(reader.inputs):
                wanted = dtype if _takes_half(reader, index, self._opset) else FLOAT
                own = value and value in self._floats and value.graph is self._graph
                if value and own and value.dtype != wanted:
                    reader.replace_input_with(index, self._copy_as(value, wanted, node))
        retype_attributes(node, FLOAT, dtype)
        for value in node.outputs:
            retype(value, FLOAT, dtype)

    def _copy_as(self, value: ir.Value, dtype: ir.DataType, reader: ir.Node) -> ir.Value:
        """The value in the other type, as a Cast or a converted constant that readers share."""
        array = constant(value)
        role = dtype.name.lower()
        if array is not None and op_type(reader) in ("Add", "Clip", "Max", "Min", "Where"):
            array, role = self._in_range(array), "bound"
        if (value, role) in self._copies:
            return self._copies[value, role]
        name = f"{value.name}.{role}"
        if array is None:
            self._graph.insert_before(reader, cast := cast_node(value, dtype, name))
            copy = cast.outputs[0]
        else:
            with np.errstate(over="ignore"):  # verification reports the layer that overflows
                copy = add_constant(self._graph, name, np.asarray(array, dtype.numpy()))
        return self._copies.setdefault((value, role), copy)

    def _in_range(self, array: np.ndarray) -> np.ndarray:
        """Keep an epsilon above zero, and a mask such as -1e12 finite."""
        if array.size == 1 and abs(array.item()) < SMALLEST_HALF:
            return np.sign(array) * self._smallest_guard
        return np.where(np.isinf(array), array, array.clip(-LARGEST_HALF, LARGEST_HALF))

"""Converting a quantised graph to the QDQ format: float operators between Q and DQ nodes.

onnxruntime's quantisers also write integer operators (the QOperator format, and dynamic
quantisation). Each is defined as its float operator between a DQ and a Q, which every target takes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as common

from edgeyard.passes.core.building import add_constant
from edgeyard.passes.core.manager import Changes, Pass
from edgeyard.passes.core.nodes import attribute, constant, dims, op_type, operand, optional
from edgeyard.runtimes.operators import DATA_MOVEMENT, DQ, QDQ, Q
from edgeyard.runtimes.target import operator_set

DYNAMIC_Q = "DynamicQuantizeLinear"
# For each operator, the indices of its quantised inputs and of its output's scale. A scale and a
# zero point follow each quantised input.
_LAYOUTS: dict[str, tuple[tuple[int, ...], int]] = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), ((0, 3), 6)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), ((0,), 3)),
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), ((0,), 3)),
    "QGemm": ((0, 3), 7),
    "QLinearConcat": ((), 0),
    "QLinearWhere": ((1, 4), 7),
}
_BIAS_INDEX = {"QLinearConv": 8, "QGemm": 6}
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
# These run on the integers themselves, and their results keep the input's scale.
_MOVES = DATA_MOVEMENT | operator_set("DepthToSpace Expand MaxPool Pad Resize SpaceToDepth Tile")
_ON_INTEGERS = _MOVES | {"ArgMax", "Shape"}
_QUANTISED = frozenset({Q, DQ, DYNAMIC_Q, *_LAYOUTS, *_INTEGER_PRODUCTS})


def is_quantised(graph: ir.Graph) -> bool:
    """Whether any operator produces or reads quantised tensors."""
    return any(node.op_type in _QUANTISED for node in graph)


def _run(model: ir.Model) -> Changes:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    before = len(model.graph)
    for node in list(model.graph):
        if node.op_type in QDQ:
            node.domain = ""
        elif node.op_type in _LAYOUTS and not attribute(node, "channels_last"):
            _expand(node)
        elif op_type(node) in _INTEGER_PRODUCTS:
            _expand_integer_product(node)
        elif op_type(node) in _ON_INTEGERS and op_type(operand(node, 0).producer()) == Q:
            _move_in_float(node)
    common.NameFixPass()(model)
    return Changes(len(model.graph) - before)


qdq_form = Pass("write quantised operators as Q/DQ", _run)


def remove_qdq_after_concat(graph: ir.Graph) -> None:
    """Remove Q/DQ after an output's Concat. A scale that fits the boxes would erase the scores."""
    for output in graph.outputs:
        node, rounding = output.producer(), []
        while node is not None and op_type(node) in {Q, DQ, *_MOVES}:
            earlier = operand(node, 0).producer()
            if earlier is not None and (op_type(earlier), op_type(node)) == (Q, DQ):
                rounding.append((node, operand(earlier, 0)))
            node = earlier
        for restore, floats in rounding if op_type(node) == "Concat" else ():
            restore.op_type = "Identity"
            restore.attributes.clear()
            _set_inputs(restore, [floats])


def _expand(node: ir.Node) -> None:
    name, given = node.op_type, [*node.inputs, None, None, None]
    starts, result = _LAYOUTS[name]
    node.domain, node.op_type = "", name.removeprefix("QLinear").removeprefix("Q")
    inputs = [
        _insert(node, DQ, *given[start : start + 3], axis=_weight_axis(node, given[start]))
        for start in starts or range(2, len(node.inputs), 3)
    ]
    if name == "QLinearWhere":
        inputs.insert(0, operand(node, 0))
    if name in _BIAS_INDEX and (bias := given[_BIAS_INDEX[name]]) is not None:
        scale = np.asarray(constant(given[1])) * constant(given[4]) * attribute(node, "alpha", 1)
        inputs.append(_insert(node, DQ, bias, np.squeeze(scale), axis=-1))
    for extra in ("channels_last", "opset"):
        node.attributes.pop(extra, None)
    _set_inputs(node, inputs)
    if given[result] is not None:
        _follow(node, node.outputs[0], Q, *given[result : result + 2])


def _expand_integer_product(node: ir.Node) -> None:
    given = [*node.inputs, None, None]
    node.op_type = node.op_type.removesuffix("Integer")
    inputs = []
    for x, zero in zip(given[:2], given[2:4], strict=True):
        ones = np.ones(np.shape(constant(zero)), np.float32)  # type: ignore[arg-type]
        inputs.append(_insert(node, DQ, x, ones, zero, axis=_weight_axis(node, x)))
    _set_inputs(node, inputs)
    y = node.outputs[0]
    if y.is_graph_output() or any(op_type(reader) != "Cast" for reader in y.consumers()):
        _follow(node, y, "Cast", to=ir.DataType.INT32)
    y.type = ir.TensorType(ir.DataType.FLOAT)


def _move_in_float(node: ir.Node) -> None:
    quantise = operand(node, 0).producer()
    assert quantise is not None
    for index in (0, 2) if op_type(node) == "Pad" else (0,):  # a Pad's fill value is quantised too
        if (x := optional(node, index)) is not None:
            node.replace_input_with(index, _insert(node, DQ, x, *quantise.inputs[1:]))
    if op_type(node) in _MOVES:
        for y in list(node.outputs if op_type(node) == "Split" else node.outputs[:1]):
            _follow(node, y, Q, *quantise.inputs[1:])


def _weight_axis(node: ir.Node, weight: ir.Value | None) -> int:
    """The axis of the output channels, along which a weight may have a scale for each."""
    first = node.op_type == "Conv" or attribute(node, "transB")
    return 0 if first or weight is None else max(len(dims(weight)) - 1, 0)


def _set_inputs(node: ir.Node, inputs: Sequence[ir.Value]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _insert(reader: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Add a node before `reader`. The Editor cannot, since shapes are not yet known."""
    graph = reader.graph
    assert graph is not None
    values = [
        add_constant(graph, f"qdq.scale{len(graph.initializers)}", x)
        if isinstance(x, np.ndarray | np.generic)
        else x
        for x in inputs
    ]
    node = ir.node(op_type, values, attributes, name=f"{reader.name or ''}.{op_type}")
    graph.insert_before(reader, node)
    return node.outputs[0]


def _follow(node: ir.Node, y: ir.Value, op_type: str, *others: Any, **attributes: Any) -> None:
    """Make `y` a float, and give its name and its readers to a new node that converts it."""
    assert node.graph is not None
    converted = ir.Value(name=y.name, type=y.type, shape=y.shape)
    y.name, y.type = f"{y.name}.float", ir.TensorType(ir.DataType.FLOAT)
    y.replace_all_uses_with(converted, replace_graph_outputs=True)
    name = f"{node.name or ''}.{op_type}"
    convert = ir.node(op_type, [y, *others], attributes, outputs=[converted], name=name)
    node.graph.insert_after(node, convert)

"""Decomposing activations and other element-wise operators into simpler ones."""

import math
from collections.abc import Callable

import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import attribute, is_float, op_type, operand
from edgeyard.passes.core.support import lowering


def _hard_sigmoid(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    line = edit("Add", edit("Mul", x, attribute(node, "alpha", 0.2)), attribute(node, "beta", 0.5))
    return edit("Clip", line, 0.0, 1.0)


def _gelu(edit: Editor, node: ir.Node, x: ir.Value) -> ir.Value:
    if attribute(node, "approximate", "none") == "none":
        curve = edit("Erf", edit("Div", x, math.sqrt(2)))
    else:
        # The curve is flat past ±10, and the cube of a larger value would overflow in FP16.
        near = edit("Clip", x, -10.0, 10.0)
        cubic = edit("Mul", near, edit("Add", edit("Mul", edit("Mul", near, near), 0.044715), 1.0))
        curve = edit("Tanh", edit("Mul", cubic, math.sqrt(2 / math.pi)))
    return edit("Mul", x, edit("Mul", edit("Add", curve, 1.0), 0.5))


_DECOMPOSITIONS: dict[str, Callable[[Editor, ir.Node, ir.Value], ir.Value]] = {
    "Abs": lambda edit, node, x: edit("Max", x, edit("Mul", x, -1.0)),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda edit, node, x: edit(
        "Mul", x, edit("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    ),
    "IsNaN": lambda edit, node, x: edit("Not", edit("Equal", x, x)),
    "Mish": lambda edit, node, x: edit("Mul", x, edit("Tanh", edit("Softplus", x))),
    "Softsign": lambda edit, node, x: edit("Div", x, edit("Add", edit("Abs", x), 1.0)),
}


_LOGIC: dict[str, Callable[[Editor, ir.Value, ir.Value], ir.Value]] = {
    "GreaterOrEqual": lambda edit, a, b: edit("Not", edit("Less", a, b)),
    "LessOrEqual": lambda edit, a, b: edit("Not", edit("Greater", a, b)),
    "Or": lambda edit, a, b: edit("Not", edit("And", edit("Not", a), edit("Not", b))),
}


@lowering("decompose element-wise operators", {*_DECOMPOSITIONS, *_LOGIC})
def lower_elementwise(edit: Editor, node: ir.Node) -> None:
    """Replace the operator with its definition, such as Mish(x) = x·tanh(softplus(x))."""
    x = operand(node, 0)
    if op_type(node) in _LOGIC:
        edit.replace({node.outputs[0]: _LOGIC[op_type(node)](edit, x, operand(node, 1))})
    elif is_float(x):
        edit.replace({node.outputs[0]: _DECOMPOSITIONS[op_type(node)](edit, node, x)})

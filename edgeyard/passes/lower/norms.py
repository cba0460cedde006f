"""Decomposing normalisations and norm reductions into means and sums."""

import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import attribute, dims, op_type, operand, optional, reduced_axes
from edgeyard.passes.core.support import lowering

_NORMALISATIONS = ("LayerNormalization", "LogSoftmax", "RMSNormalization")


@lowering("decompose norms", {*_NORMALISATIONS, "ReduceL1", "ReduceL2", "ReduceSumSquare"})
def lower_norms(edit: Editor, node: ir.Node) -> None:
    """Replace the operator with its definition.

    LayerNormalization(x) = scale·(x - mean) / √(variance + ε) + bias
    LogSoftmax(x) = z - log Σ exp(z), where z = x - max(x)
    """
    x = operand(node, 0)
    if not dims(x) or any(extra.uses() for extra in node.outputs[1:]):
        return
    first_axis = attribute(node, "axis", -1) % len(dims(x))
    if op_type(node) == "LogSoftmax":
        x = edit("Sub", x, edit.reduce("ReduceMax", x, [first_axis]))
        y = edit("Sub", x, edit("Log", edit.reduce("ReduceSum", edit("Exp", x), [first_axis])))
    elif op_type(node).endswith("Normalization"):
        y = _normalised(edit, node, x, list(range(first_axis, len(dims(x)))))
    elif axes := reduced_axes(node):
        terms = edit("Abs", x) if op_type(node) == "ReduceL1" else edit("Mul", x, x)
        y = edit.reduce("ReduceSum", terms, axes, attribute(node, "keepdims", 1))
        y = edit("Sqrt", y) if op_type(node) == "ReduceL2" else y
    else:
        return
    edit.replace({node.outputs[0]: y})


def _normalised(edit: Editor, node: ir.Node, x: ir.Value, axes: list[int]) -> ir.Value:
    if op_type(node) == "LayerNormalization":
        x = edit("Sub", x, edit.reduce("ReduceMean", x, axes))
    variance = edit.reduce("ReduceMean", edit("Pow", x, 2.0), axes)
    deviation = edit("Sqrt", edit("Add", variance, attribute(node, "epsilon", 1e-5)))
    y = edit("Mul", edit("Div", x, deviation), operand(node, 1))
    return edit("Add", y, node.inputs[2]) if optional(node, 2) else y

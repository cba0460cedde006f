"""Moving arithmetic from a gated feature map onto its much smaller gate, as in an SE block."""

import onnx_ir as ir

from edgeyard.passes.core.cost import elements
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.core.nodes import is_float, op_type, operands, private_producer


@node_pass("move arithmetic onto gates", {"Add", "Mul"})
def gates(edit: Editor, node: ir.Node) -> None:
    """(x·g)·s = x·(g·s), and x + x·g = x·(1 + g)."""
    if not is_float(node.outputs[0]) or node.inputs[0] is node.inputs[1]:
        return
    for gated, other in (operands(node), operands(node)[::-1]):
        product = private_producer(gated, "Mul")
        if product is None:
            continue
        gate, x = sorted(operands(product), key=elements)
        if op_type(node) == "Mul":
            smaller = edit("Mul", gate, other)
        elif other is x:
            smaller = edit("Add", gate, 1.0)
        else:
            continue
        if edit.replace_if_cheaper({node.outputs[0]: edit("Mul", x, smaller)}):
            return

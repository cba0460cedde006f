"""Reordering a chain of matrix products to minimise its cost."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Refusal, node_pass
from edgeyard.passes.core.nodes import dims, is_float, op_type, operand, operands, private_producer


def _product_behind(value: ir.Value) -> tuple[ir.Node | None, float]:
    """The MatMul that produces `value`, and any scalar that its output is multiplied by."""
    scaling = private_producer(value, "Mul", "Div")
    x, scalar = (scaling and nodes.split_constant(scaling)) or (value, np.ones(1))
    divides = x is not value and op_type(scaling) == "Div"
    if scalar.size != 1 or not scalar.all() or dims(x) != dims(value):
        return None, 1
    if scaling and divides and x is not scaling.inputs[0]:
        return None, 1
    return private_producer(x, "MatMul"), 1 / scalar.item() if divides else scalar.item()


@node_pass("reorder matrix products", {"MatMul"})
def matrix_chains(edit: Editor, node: ir.Node) -> None:
    """(A·B)·C = A·(B·C). Use whichever costs less."""
    tried = False
    for side in (0, 1):
        inner, scalar = _product_behind(operand(node, side))
        if inner is None or not is_float(node.outputs[0]):
            continue
        other = operand(node, 1 - side)
        a, b, c = [other, *operands(inner)] if side else [*operands(inner), other]
        if min(len(dims(matrix)) for matrix in (a, b, c)) < 2:
            continue
        first = edit("MatMul", a, b) if side else edit("MatMul", b, c)
        if scalar != 1:
            first = edit("Mul", first, float(scalar))
        product = edit("MatMul", first, c) if side else edit("MatMul", a, first)
        if edit.replace_if_cheaper({node.outputs[0]: product}):
            return
        tried = True
    if tried:
        raise Refusal("the matrix products are already in the cheaper order")

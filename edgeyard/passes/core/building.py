"""Adding constants and nodes under given names, for code that does not use the `Editor`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeyard.runtimes.operators import DQ, Q


def add_constant(graph: ir.Graph, name: str, array: np.ndarray | np.generic) -> ir.Value:
    """Add an initializer. Underscores are appended to `name` until it is unique."""
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(np.asarray(array, order="C"))
    value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def named_node(
    op_type: str, inputs: Sequence[ir.Value], name: str, dtype: ir.DataType | None, **given: Any
) -> ir.Node:
    """Make a node with the attributes `given`, and one output shaped like its first input."""
    output = ir.val(name, dtype, inputs[0].shape)
    return ir.node(op_type, inputs, given, outputs=[output], name=name)


def qdq_pair(x: ir.Value, scale: ir.Value, zero: ir.Value, name: str) -> list[ir.Node]:
    """Make the Q and DQ nodes that round `x`. Their outputs are NAME.q and NAME.dq."""
    quantise = named_node(Q, [x, scale, zero], f"{name}.q", zero.dtype)
    return [quantise, named_node(DQ, [quantise.outputs[0], scale, zero], f"{name}.dq", x.dtype)]

"""Rewrites that save layout conversions in runtimes whose INT8 kernels use NHWC."""

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.core.nodes import attribute, op_type, operand, private_producer, static_dims

_TO_FIRST = [0, 3, 1, 2]


@node_pass("move Add before Transpose", {"Add"})
def shift_before_transpose(edit: Editor, node: ir.Node) -> None:
    """transpose(x) + c = transpose(x + c'), for an NHWC frame.

    The Transpose then feeds the first layer directly, and the runtime can remove it.
    """
    x, shift = nodes.split_constant(node) or (None, None)
    reorder = x and private_producer(x, "Transpose")
    if not reorder or shift is None or list(attribute(reorder, "perm", [])) != _TO_FIRST:
        return
    shape = static_dims(frame := operand(reorder, 0))
    if shape and shift.shape[-3:] == (shape[3], 1, 1) and shift.size == shape[3]:
        # Add along whole rows, since three channels would leave most SIMD lanes unused.
        rows = edit("Reshape", frame, [-1, shape[2] * shape[3]])
        shifted = edit("Reshape", edit("Add", rows, np.tile(shift.ravel(), shape[2])), list(shape))
        edit.replace({node.outputs[0]: edit("Transpose", shifted, perm=_TO_FIRST)})


@node_pass("turn MatMul into 1×1 Conv", {"Reshape"})
def matmul_to_conv(edit: Editor, node: ir.Node) -> None:
    """reshape(M · flatten(x)) = conv1×1(x, M), where `flatten` merges the height and width."""
    x, shape, matrices = operand(node, 0), static_dims(node.outputs[0]), list[ir.Value]()
    while product := private_producer(x, "MatMul"):
        if len(static_dims(operand(product, 0)) or ()) < 2:
            break
        matrices.insert(0, operand(product, 0))
        x = operand(product, 1)
    flatten = x.producer()
    if not matrices or not shape or len(shape) != 4 or not flatten or op_type(flatten) != "Reshape":
        return
    before = static_dims(operand(flatten, 0)) or ()
    same_map = before[:1] + before[2:] == shape[:1] + shape[2:]
    if shape[0] != 1 or not same_map or static_dims(x) != (*before[:2], shape[2] * shape[3]):
        return
    y = operand(flatten, 0)
    for matrix in matrices:
        weight = edit("Reshape", matrix, [*nodes.dims(matrix)[-2:], 1, 1])
        y = edit("Conv", y, weight, kernel_shape=[1, 1])
    edit.replace({node.outputs[0]: y})

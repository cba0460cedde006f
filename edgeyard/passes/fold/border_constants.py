"""Rewriting constants that are assigned into zero padding as an addition.

Diverse Branch Blocks and edge-oriented blocks pad, then assign their bias to the padding. PyTorch
captures each assignment as a ScatterND, which hides that the block is linear.
"""

import math

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import node_pass
from edgeyard.passes.core.nodes import attribute, constant, op_type, operand, optional, static_dims

_MOST_STEPS = 24


def _is_step(node: ir.Node) -> bool:
    if op_type(node) != "ScatterND":
        return op_type(node) == "Transpose"
    fixed = all(constant(value) is not None for value in node.inputs[1:])
    return fixed and attribute(node, "reduction", "none") == "none"


@node_pass("turn border writes into Add", {"Pad"})
def border_constants(edit: Editor, pad: ir.Node) -> None:
    """scatter(pad(x), c) = pad(x) + C, where C holds c on the border and zeros inside."""
    y, steps = pad.outputs[0], list[ir.Node]()
    while len(steps) < _MOST_STEPS and len(y.consumers()) == 1 and _is_step(y.consumers()[0]):
        steps.append(y.consumers()[0])
        y = steps[-1].outputs[0]
    shape, pads = static_dims(operand(pad, 0)), constant(operand(pad, 1))
    if not shape or pads is None or pads.min() < 0 or "ScatterND" not in map(op_type, steps):
        return
    if attribute(pad, "mode", "constant") != "constant" or any(pad.inputs[3:]):
        return
    if optional(pad, 2) and not np.array_equal(constant(operand(pad, 2)), 0):  # type: ignore[arg-type]
        return
    # Number the input's elements, to check that none is moved or overwritten.
    numbered = np.pad(np.arange(1.0, math.prod(shape) + 1).reshape(shape), pads.reshape(2, -1).T)
    border, result = _follow(steps, np.zeros_like(numbered)), _follow(steps, numbered.copy())
    if border.shape != numbered.shape or border[numbered > 0].any():
        return
    if np.array_equal(result, numbered + border):
        border = border[:1] if (border == border[:1]).all() else border
        edit.anchor = steps[-1]
        edit.replace({y: edit("Add", pad.outputs[0], border)})


def _follow(steps: list[ir.Node], array: np.ndarray) -> np.ndarray:
    for step in steps:
        if op_type(step) == "Transpose":
            array = array.transpose(attribute(step, "perm"))
        else:
            indices = np.moveaxis(np.asarray(constant(operand(step, 1))), -1, 0)
            array[tuple(indices)] = constant(operand(step, 2))
    return array

"""Approximating DeformConv by rounding its offsets to a fraction of a pixel.

The input is interpolated once at each such fraction, into a table. Each tap then copies one row of
the table in place of blending four pixels, and the weights become a 1×1 Conv that can run in INT8.
"""

import itertools

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core import nodes
from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.manager import Pass, node_pass
from edgeyard.passes.core.nodes import attribute, constant, operand, optional, static_dims
from edgeyard.passes.lower.deform_conv import tap_positions

# Some runtimes compute integers in float32, which is exact only up to this.
_MOST_ROWS = 2**24


def round_offsets(steps: int) -> Pass:
    """sample(x, p + offset) ≈ table[p + round(offset · steps) / steps]."""

    @node_pass(f"round offsets to 1/{steps} pixel", {"DeformConv"})
    def rule(edit: Editor, node: ir.Node) -> None:
        x, weight, offsets = operand(node, 0), constant(node.inputs[1]), operand(node, 2)
        shape, shifts = static_dims(x), static_dims(offsets)
        plain = attribute(node, "group", 1) == attribute(node, "offset_group", 1) == 1
        if weight is None or not shape or not shifts or not plain or optional(node, 4):
            return
        cells = [side + 1 for side in shape[2:]]
        if shape[0] != 1 or len(cells) != 2 or np.prod(cells) * steps**2 > _MOST_ROWS:
            return
        origins = tap_positions(node, weight.shape[2:], shifts[2:])
        rows = _rows(edit, offsets, origins, cells, steps)
        taps = edit("Gather", _table(edit, x, shape[1], steps), rows)
        columns = edit("Transpose", edit("Reshape", taps, [1, *shifts[2:], -1]), perm=[0, 3, 1, 2])
        by_tap = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1, 1, 1)
        y = edit("Conv", columns, by_tap, optional(node, 3), kernel_shape=[1, 1])
        edit.replace({node.outputs[0]: y}, module=nodes.module_of(node))

    return rule


def _table(edit: Editor, x: ir.Value, channels: int, steps: int) -> ir.Value:
    """Draft the table, indexed by row fraction, column fraction and pixel, counted from -1."""
    parts = []
    for down, across in itertools.product(np.arange(steps) / steps, repeat=2):
        blend = np.tile(np.outer([1 - down, down], [1 - across, across]), (channels, 1, 1, 1))
        part = edit("Conv", x, blend, group=channels, kernel_shape=[2, 2], pads=[1] * 4)
        parts.append(edit("Reshape", edit("Transpose", part, perm=[0, 2, 3, 1]), [-1, channels]))
    return edit("Concat", *parts, axis=0)


def _rows(
    edit: Editor, offsets: ir.Value, origins: np.ndarray, cells: list[int], steps: int
) -> ir.Value:
    """Draft the table index of each tap at each pixel. It uses integers, to be exact in bf16."""
    taps, area = (nodes.dims(offsets)[1] or 0) // 2, cells[0] * cells[1]
    # One lookup table for both axes maps a position, in steps, to its term of the row index.
    # Position 0 lies outside the map and reads zeros. So does the position past the end.
    down, across = (np.arange(count * steps + 1) % (count * steps) for count in cells)
    down = down % steps * steps * area + down // steps * cells[1]
    parts = np.concatenate([down, across % steps * area + across // steps]).astype(np.int32)
    first = np.array([[0], [len(down)]], np.int32)
    last = np.array([[len(down) - 1], [len(parts) - 1]], np.int32)
    start = (origins.reshape(2, taps, -1).swapaxes(0, 1) + 1) * steps + first
    scaled = edit("Reshape", edit("Round", edit("Mul", offsets, float(steps))), [taps, 2, -1])
    places = edit("Add", edit("Cast", scaled, to=ir.DataType.INT32), start.astype(np.int32))
    found = edit("Gather", parts, edit("Min", edit("Max", places, first), last))
    return edit("Transpose", edit.reduce("ReduceSum", found, [1], 0), perm=[1, 0])

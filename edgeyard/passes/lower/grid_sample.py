"""Lowering GridSample to gathers."""

import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import attribute, operand, static_dims
from edgeyard.passes.core.support import lowering
from edgeyard.passes.lower.sampling import Coordinate, sample


@lowering("lower GridSample", {"GridSample"})
def lower_grid_sample(edit: Editor, node: ir.Node) -> None:
    """Convert the grid from [-1, 1] to pixels, then gather and blend the neighbouring pixels."""
    x, shape, result = operand(node, 0), static_dims(operand(node, 0)), static_dims(node.outputs[0])
    mode, padding = attribute(node, "mode", "linear"), attribute(node, "padding_mode", "zeros")
    if not shape or not result or len(shape) != 4 or "cubic" in mode or padding == "reflection":
        return
    grid = edit("Reshape", operand(node, 1), [shape[0], result[2] * result[3], 2])
    coordinates, units = [], edit.several(2, "Split", grid, [1, 1], axis=2)
    for unit, size in zip(units, shape[:1:-1], strict=True):
        span = size - 1 if attribute(node, "align_corners") else size
        position = edit("Add", edit("Mul", unit, span / 2), (size - 1) / 2)
        if padding == "border":
            position = edit("Clip", position, 0.0, size - 1.0)
        if mode == "nearest":
            coordinates.append(Coordinate(rounded := edit("Round", position), rounded))
        else:
            coordinates.append(Coordinate.of(edit, position))
    columns, rows = coordinates
    sampled = sample(edit, x, rows, columns, nearest=mode == "nearest")
    edit.replace({node.outputs[0]: edit("Reshape", sampled, result)})

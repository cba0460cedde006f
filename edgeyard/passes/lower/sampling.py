"""Bilinear sampling by gathers, for targets with no GridSample."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import static_dims


class Coordinate(NamedTuple):
    """Positions along one axis, as an integer part and a fraction, each (batch, points, 1).

    They are kept apart for FP16, which holds integers exactly up to 2,048 but has steps of an
    eighth of a pixel at 160.
    """

    whole: ir.Value
    fraction: ir.Value

    @classmethod
    def of(cls, edit: Editor, position: ir.Value, origin: np.ndarray | None = None) -> "Coordinate":
        """Split `origin + position`, where `origin` is a constant in whole pixels."""
        floor = edit("Floor", position)
        whole = floor if origin is None else edit("Add", floor, origin.astype(np.float64))
        return cls(whole, edit("Sub", position, floor))


def sample(
    edit: Editor, x: ir.Value, rows: Coordinate, columns: Coordinate, nearest: bool = False
) -> ir.Value:
    """Sample x (batch, channels, H, W) into (batch, channels, points), with zeros outside it.

    Rows and columns stay separate indices, since a flat index would exceed FP16's exact range.
    """
    batch, _, height, width = static_dims(x) or ()
    padded = edit("Transpose", edit("Pad", x, [0, 0, 1, 1] * 2), perm=[0, 2, 3, 1])

    def neighbours(along: Coordinate, size: int) -> list[tuple[ir.Value, ir.Value | None]]:
        """Each neighbour's index in the padded map, clipped to the padding, and its weight."""
        fraction = along.fraction
        weights = [None] if nearest else [edit("Add", edit("Mul", fraction, -1.0), 1.0), fraction]
        return [
            (edit("Clip", edit("Add", along.whole, step + 1.0), 0.0, size + 1.0), weight)
            for step, weight in enumerate(weights)
        ]

    total, across = None, neighbours(columns, width)
    for row, row_weight in neighbours(rows, height):
        for column, column_weight in across:
            points = static_dims(row) or ()
            images = np.broadcast_to(np.arange(batch, dtype=np.float64)[:, None, None], points)
            indices = edit("Concat", images, row, column, axis=2)
            term = edit("GatherND", padded, edit("Cast", indices, to=ir.DataType.INT64))
            if row_weight is not None:
                term = edit("Mul", term, edit("Mul", row_weight, column_weight))
            total = term if total is None else edit("Add", total, term)
    return edit("Transpose", total, perm=[0, 2, 1])

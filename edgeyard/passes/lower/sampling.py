"""Bilinear sampling by gathers, for targets with no GridSample."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from edgeyard.passes.core.editor import Editor
from edgeyard.passes.core.nodes import static_dims


class Coordinate(NamedTuple):
    """Positions along one axis, each (batch, points, 1), as a whole pixel and a fraction.

    FP16 holds whole numbers exactly up to 2,048, but at 160 its steps are an eighth of a pixel.
    """

    whole: ir.Value
    fraction: ir.Value

    @classmethod
    def of(cls, edit: Editor, position: ir.Value, origin: np.ndarray | None = None) -> "Coordinate":
        floor = edit("Floor", position)
        whole = floor if origin is None else edit("Add", floor, origin.astype(np.float64))
        return cls(whole, edit("Sub", position, floor))


def sample(
    edit: Editor, x: ir.Value, rows: Coordinate, columns: Coordinate, nearest: bool = False
) -> ir.Value:
    """Values of x (batch, channels, H, W) as (batch, channels, points), and zero outside it.

    Rows and columns stay separate indices: a flat index would pass 2,048 on any real map.
    """
    batch, _, height, width = static_dims(x) or ()
    ringed = edit("Transpose", edit("Pad", x, [0, 0, 1, 1] * 2), perm=[0, 2, 3, 1])

    def neighbours(along: Coordinate, size: int) -> list[tuple[ir.Value, ir.Value | None]]:
        """Indices in the ringed map, where all that is outside lands on the ring, with weights."""
        weights = (
            [None]
            if nearest
            else [edit("Add", edit("Mul", along.fraction, -1.0), 1.0), along.fraction]
        )
        return [
            (edit("Clip", edit("Add", along.whole, step + 1.0), 0.0, size + 1.0), weight)
            for step, weight in enumerate(weights)
        ]

    total, across = None, neighbours(columns, width)
    for row, row_weight in neighbours(rows, height):
        for column, column_weight in across:
            points = static_dims(row) or ()
            images = np.broadcast_to(np.arange(batch, dtype=np.float64)[:, None, None], points)
            indices = edit(
                "Cast", edit("Concat", images, row, column, axis=2), to=ir.DataType.INT64
            )
            term = edit("GatherND", ringed, indices)
            if row_weight is not None:
                term = edit("Mul", term, edit("Mul", row_weight, column_weight))
            total = term if total is None else edit("Add", total, term)
    return edit("Transpose", total, perm=[0, 2, 1])

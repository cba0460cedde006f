"""Radar returns: from a CSV file, an array of points or a map, to the model's input."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from edgeyard.errors import InputError, gist
from edgeyard.manifest import FrameSpec
from edgeyard.tasks import frames
from edgeyard.tasks.tables import read_table

COLUMNS = ("u", "v", "range", "doppler", "power")
SUFFIXES = (".csv", ".npy")


def read_radar(path: Path) -> np.ndarray:
    """Points from a CSV file as WaterScenes writes them, or the points or map in a `.npy` file."""
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is not an array ({gist(error)}). Save it again.") from error
    rows = read_table(path, COLUMNS, aliases={"rcs": "power"})
    return np.array([[row.number(name) for name in COLUMNS] for row in rows]).reshape(-1, 5)


def points_in_view(radar: Any, shape: tuple[int, ...]) -> np.ndarray:
    points = _points(
        read_radar(Path(radar)) if isinstance(radar, str | os.PathLike) else radar, shape
    )
    if not np.isfinite(points).all():
        raise InputError("The radar holds NaN or infinity. Drop those returns.")
    u, v = points[:, 0], points[:, 1]
    return points[(u >= 0) & (u < shape[1]) & (v >= 0) & (v < shape[0])]


def radar_map(radar: Any, shape: tuple[int, ...], spec: FrameSpec) -> np.ndarray:
    """Range, velocity and power as (3, H, W), placed as a frame of that shape is."""
    points, place = points_in_view(radar, shape), frames.placement(shape, spec)
    columns = (points[:, 0] * place.width / shape[1]).astype(int) + place.left
    rows = (points[:, 1] * place.height / shape[0]).astype(int) + place.top
    # Where returns share a pixel the nearest is kept, whatever their order in the file.
    by_range = np.lexsort((points[:, 3], -points[:, 4], points[:, 2]))
    kept = by_range[np.unique((rows * spec.size[1] + columns)[by_range], return_index=True)[1]]
    planes = np.zeros((3, *spec.size), np.float32)
    planes[:, rows[kept], columns[kept]] = points[kept, 2:].T
    return planes


def _points(radar: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(radar)
    if array.size == 0:
        return np.zeros((0, len(COLUMNS)))
    if array.dtype.kind in "fiu" and array.shape[1:] == (len(COLUMNS),):
        return array.astype(np.float64)
    if array.dtype.kind not in "fiu" or array.ndim != 3 or 3 not in array.shape[::2]:
        raise InputError(
            f"Expected radar as (N, 5) points of {', '.join(COLUMNS)}, or as a (3, H, W) map over "
            f"the frame, and got {array.dtype} of shape {array.shape}."
        )
    # Resizing a map as an image would blur or drop its few pixels.
    planes = array if array.shape[0] == 3 else array.transpose(2, 0, 1)
    rows, columns = np.nonzero(planes.any(0))
    u, v = (columns + 0.5) * shape[1] / planes.shape[2], (rows + 0.5) * shape[0] / planes.shape[1]
    return np.column_stack([u, v, *planes[:, rows, columns]])

"""Radar returns: from a CSV file, an array of points or a map, to the model's input."""

import functools
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

import numpy as np

from edgeyard.data import frames, images
from edgeyard.data.auxiliary import AuxiliaryInput
from edgeyard.data.images import FrameReader
from edgeyard.data.options import DataOptions
from edgeyard.data.tables import FRAME_ALIASES, read_table
from edgeyard.errors import InputError, first_line, format_list
from edgeyard.manifest import FrameSpec

COLUMNS = ("u", "v", "range", "doppler", "power")
SUFFIXES = (".csv", ".npy")
_NO_RETURNS = np.zeros((0, len(COLUMNS)))


def read_radar(path: Path) -> np.ndarray:
    """Points from a CSV file as WaterScenes writes them, or the points or map in a `.npy` file."""
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path)
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{path} is not an array ({first_line(error)}). Save it again."
            ) from error
    points, *others = _read_by_frame(path).values()
    if others:
        raise InputError(f"{path} holds the returns of {len(others) + 1} frames. Give one frame's.")
    return points


class Radar(AuxiliaryInput):
    """From a folder of files named after the frames, a CSV with a frame column, or one file."""

    name = option = "radar"
    beside = ("radar",)
    missing = (
        "This model needs radar for each frame. Give --radar a CSV file or a folder of "
        "them, or keep them in radar/ beside image/."
    )

    def reader(self, source: Any, options: DataOptions, names: Iterable[str] | None) -> FrameReader:
        if source.is_dir() or source.suffix.lower() == ".npy":
            return images.by_frame(source, SUFFIXES, read_radar, "radar")
        returns = _read_by_frame(source)
        if None in returns:
            return lambda name, shape: returns[None]
        if names is not None:
            _check_coverage(source, returns.keys(), {images.frame_key(name) for name in names})
        return lambda name, shape: returns.get(images.frame_key(name), _NO_RETURNS)

    def feeds(self, value: Any, shape: tuple[int, ...], frame: FrameSpec) -> dict[str, np.ndarray]:
        return {self.name: radar_map(value, shape, frame)[None]}

    def example(self, height: int, width: int) -> np.ndarray:
        low, high = (0, 0, 2, -5, 2), (width, height, 150, 5, 30)
        return np.random.RandomState(0).uniform(low, high, (200, 5))

    def warp(self, value: Any, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        points = _points_in_view(value, shape)
        return np.hstack([points[:, :2] @ matrix[:, :2].T + matrix[:, 2], points[:, 2:]])


def _read_by_frame(path: Path) -> dict[str | None, np.ndarray]:
    """A table's points for each frame, or under None if it names no frames."""
    values: dict[str | None, list[float]] = defaultdict(list)
    key_of = functools.cache(images.frame_key)
    for row in read_table(path, COLUMNS, FRAME_ALIASES | {"rcs": "power"}):
        frame = row.cells.get("frame")
        if frame == "":
            raise InputError(f"{path}, line {row.line} names no frame. Fill in every row's.")
        values[frame and key_of(frame)].extend(row.number(name) for name in COLUMNS)
    points = {key: np.array(flat).reshape(-1, len(COLUMNS)) for key, flat in values.items()}
    return points or {None: _NO_RETURNS}


def _check_coverage(path: Path, listed: Set[str | None], keys: set[str]) -> None:
    """Warn of frames with no returns, and refuse a table that matches no frame at all."""
    if keys.isdisjoint(listed):
        raise InputError(
            f"{path} is for the frames {format_list(listed)}, and these are "
            f"{format_list(sorted(keys))}. Name "
            "each by its file, or by its number from 0 in a video."
        )
    if without := sorted(keys - listed):
        logging.getLogger("edgeyard").warning(
            f"{path} has no returns for {len(without)} of {len(keys)} frames: "
            f"{format_list(without)}."
        )


def _points_in_view(radar: Any, shape: tuple[int, ...]) -> np.ndarray:
    points = _points(
        read_radar(Path(radar)) if isinstance(radar, str | os.PathLike) else radar, shape
    )
    if not np.isfinite(points).all():
        raise InputError("The radar holds NaN or infinity. Drop those returns.")
    u, v = points[:, 0], points[:, 1]
    return points[(u >= 0) & (u < shape[1]) & (v >= 0) & (v < shape[0])]


def radar_map(radar: Any, shape: tuple[int, ...], spec: FrameSpec) -> np.ndarray:
    """Range, velocity and power as (3, H, W), fitted to the model's input like the frame."""
    points, place = _points_in_view(radar, shape), frames.placement(shape, spec)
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
        return _NO_RETURNS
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

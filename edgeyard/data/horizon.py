"""The horizon mask, from mask files or from the camera's attitude."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edgeyard.data import frames, images
from edgeyard.data.auxiliary import AuxiliaryInput
from edgeyard.data.images import FrameReader
from edgeyard.data.options import DataOptions
from edgeyard.data.tables import FRAME_ALIASES, Row, read_table, read_text
from edgeyard.errors import InputError
from edgeyard.manifest import FrameSpec

# In the MODS data set, each line of this file pairs a frame with its horizon mask.
_MODS_LISTING = "imu_mapping.txt"
_INTRINSICS = ("fx", "fy", "cx", "cy")


def horizon_mask(
    shape: tuple[int, ...], roll: float, pitch: float, intrinsics: Sequence[float]
) -> np.ndarray:
    """A uint8 mask of (height, width) `shape` that is 1 below the horizon.

    `intrinsics` is (fx, fy, cx, cy), in pixels of the frame.

    Angles are the camera's, in degrees. Positive pitch looks up, which lowers the horizon in the
    frame. Positive roll dips the camera's right side, which raises the horizon on the right.
    """
    fx, fy, cx, cy = intrinsics
    if not (all(map(math.isfinite, (roll, pitch, *intrinsics))) and fx > 0 and fy > 0):
        raise InputError("Give finite angles, and focal lengths above zero.")
    roll, pitch = math.radians(roll), math.radians(pitch)
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    # A pixel is below the horizon when its ray has a component along gravity.
    down = (rows - cy) / fy * math.cos(roll) * math.cos(pitch)
    across = (columns - cx) / fx * math.sin(roll) * math.cos(pitch)
    return (down > math.sin(pitch) - across).view(np.uint8)


class Horizon(AuxiliaryInput):
    """From a folder of masks named after the frames, one mask for all, or a CSV of angles."""

    name, option = "imu", "horizon"
    beside, data_set_key = (_MODS_LISTING, "imus"), "imu_dir"
    missing = (
        "This model needs the horizon for each frame. Give --horizon a folder of masks, "
        "one mask, or a CSV of roll and pitch; or keep masks in imus/ beside images/."
    )
    is_uint8 = True

    def reader(self, source: Any, options: DataOptions, names: Iterable[str] | None) -> FrameReader:
        path: Path = source
        if not path.exists():
            raise InputError(
                f"{path} does not exist. Give --horizon a folder, a mask or a CSV file."
            )
        if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
            return _upright(images.by_frame(path, images.SUFFIXES, _read_mask, "horizon mask"))
        if path.name == _MODS_LISTING:
            return _upright(_from_listing(path))
        return _from_attitudes(path, options.intrinsics)

    def listed_files(self, path: Path) -> Iterable[Path]:
        return _listed_masks(path).values() if path.name == _MODS_LISTING else ()

    def feeds(self, value: Any, shape: tuple[int, ...], frame: FrameSpec) -> dict[str, np.ndarray]:
        mask = np.squeeze(value)
        if mask.ndim != 2 or mask.dtype.kind not in "biuf":
            raise InputError(
                f"Expected imu as a mask of shape (H, W), non-zero below the horizon, and got "
                f"shape {np.shape(value)}. edgeyard.horizon_mask makes one from roll and pitch."
            )
        mask = (mask != 0).view(np.uint8)
        if frame.fit != "stretch":
            mask = cv2.resize(mask, shape[1::-1], interpolation=cv2.INTER_NEAREST)
        return {self.name: np.ascontiguousarray(frames.fit(mask, frame, "nearest"))[None, None]}

    def example(self, height: int, width: int) -> np.ndarray:
        rows, columns = np.ogrid[:height, :width]
        return (rows / height > 0.35 + 0.15 * columns / width).astype(np.uint8)

    def warp(self, value: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        mask = cv2.resize(value, shape[1::-1], interpolation=cv2.INTER_NEAREST)
        return frames.warp(mask, matrix, cv2.INTER_NEAREST, cv2.BORDER_REPLICATE)


def _read_mask(path: Path) -> np.ndarray:
    mask = images.read_mask(path)
    # A correct mask has no such column unless the camera rolls past 90 degrees.
    if (mask[0] > mask[-1]).mean() > 0.5:
        raise InputError(
            f"{path} is upside down: it marks the top of the frame and not the bottom. Save "
            "horizon masks as 0 above the horizon, and 1 or 255 below it."
        )
    return mask


def _upright(read: FrameReader) -> FrameReader:
    """Refuse a mask that is rotated against its frame. Stretching it to size would hide that."""

    def checked(name: str, shape: tuple[int, ...]) -> np.ndarray:
        mask = read(name, shape)
        images.require_same_way_up(mask, shape, f"The horizon mask for '{name}'")
        return mask

    return checked


def _listed_masks(path: Path) -> dict[str, Path]:
    """The mask that each line of a MODS listing gives a frame, by `images.frame_key`."""
    masks: dict[str, Path] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        words = [word.strip('"') for word in re.findall(r'"[^"]*"|\S+', line.replace("\\", "/"))]
        if not words or words[0].startswith("#"):
            continue
        if len(words) != 2:
            raise InputError(
                f"{path}, line {number} is not a frame and its mask. Write two paths, in quotes "
                "if they hold spaces."
            )
        mask = path.parent / words[1]
        if masks.setdefault(images.frame_key(words[0]), mask) != mask:
            raise InputError(f"{path}, line {number} gives a frame a second mask. Keep one.")
    return masks


def _from_listing(path: Path) -> FrameReader:
    masks = _listed_masks(path)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (mask := masks.get(images.frame_key(name))) is None:
            raise InputError(f"{path} has no line for frame '{name}'. Add one.")
        if not mask.is_file():
            raise InputError(f"{path} names {mask}, which does not exist. Correct the path.")
        return _read_mask(mask)

    return read


def _from_attitudes(path: Path, intrinsics: Sequence[float] | None) -> FrameReader:
    aliases = FRAME_ALIASES | {"name": "frame", "roll_deg": "roll", "pitch_deg": "pitch"}
    rows: dict[str, Row] = {}
    for row in read_table(path, ("frame", "roll", "pitch"), aliases):
        if rows.setdefault(images.frame_key(row.cells["frame"]), row) is not row:
            raise InputError(f"{path}, line {row.line} repeats a frame. Keep one row for each.")

    def compute(name: str, shape: tuple[int, ...]) -> np.ndarray:
        row = rows.get(images.frame_key(name))
        if row is None:
            raise InputError(f"{path} has no row for frame '{name}'. Add one.")
        if intrinsics is None and not set(_INTRINSICS) <= row.cells.keys():
            raise InputError(f"Give --intrinsics FX,FY,CX,CY, or add those columns to {path}.")
        camera = intrinsics or [row.number(column) for column in _INTRINSICS]
        return horizon_mask(shape, row.number("roll"), row.number("pitch"), camera)

    return compute

"""The horizon mask, from mask files or from the camera's attitude."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgeyard.data import images
from edgeyard.data.tables import FRAME_ALIASES, Row, read_table, read_text
from edgeyard.errors import InputError

# Each line of it pairs a frame with its horizon mask.
MODS_LISTING = "imu_mapping.txt"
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


def horizon_source(path: Path, intrinsics: Sequence[float] | None) -> images.AuxiliaryReader:
    """A folder of masks named as the frames, one mask for all frames, or a CSV of angles."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Give --horizon a folder, a mask or a CSV file.")
    if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
        return _as_frames(images.by_frame(path, images.SUFFIXES, _read_mask, "horizon mask"))
    if path.name == MODS_LISTING:
        return _as_frames(_from_listing(path))
    return _from_attitudes(path, intrinsics)


def _read_mask(path: Path) -> np.ndarray:
    mask = images.read_mask(path)
    # No column is this way up until the camera rolls past 90 degrees.
    if (mask[0] > mask[-1]).mean() > 0.5:
        raise InputError(
            f"{path} is upside down: it marks the top of the frame and not the bottom. Save "
            "horizon masks as 0 above the horizon, and 1 or 255 below it."
        )
    return mask


def _as_frames(read: images.AuxiliaryReader) -> images.AuxiliaryReader:
    """Masks are stretched to any size, which would hide one that lies on its side."""

    def checked(name: str, shape: tuple[int, ...]) -> np.ndarray:
        mask = read(name, shape)
        images.require_same_way_up(mask, shape, f"The horizon mask for '{name}'")
        return mask

    return checked


def listed_masks(path: Path) -> dict[str, Path]:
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


def _from_listing(path: Path) -> images.AuxiliaryReader:
    masks = listed_masks(path)

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (mask := masks.get(images.frame_key(name))) is None:
            raise InputError(f"{path} has no line for frame '{name}'. Add one.")
        if not mask.is_file():
            raise InputError(f"{path} names {mask}, which does not exist. Correct the path.")
        return _read_mask(mask)

    return read


def _from_attitudes(path: Path, intrinsics: Sequence[float] | None) -> images.AuxiliaryReader:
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

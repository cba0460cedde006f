"""Bringing frames of more than 8 bits to the 8 that a bundle takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from edgeyard.errors import InputError

# Sensors give 10, 12 or 14 bits, so only a level above this shows that all 16 are in use.
_MOST_IN_14_BITS = 2**14 - 1


@dataclass
class BitDepth:
    """Scales all the frames of a data set by one factor, never by a frame's own brightness.

    `bits` is the user's --bit-depth. `survey` gives frames from all over the set, to tell a dark
    16-bit frame from one that uses fewer bits.
    """

    bits: int | None = None
    survey: Callable[[], Iterable[np.ndarray]] = tuple

    def __post_init__(self) -> None:
        if self.bits is not None and not 8 <= self.bits <= 16:
            raise InputError(f"--bit-depth is from 8 to 16, not {self.bits}.")

    def to_uint8(self, levels: np.ndarray, path: Path, white: int | None = None) -> np.ndarray:
        """Scale a frame to 8 bits. `white` is its white level, if the file states one."""
        if levels.dtype == np.uint8 and white in (None, 255):
            return levels
        low, high = levels.min(), levels.max()
        stated = white is not None
        if white is None:
            white = 2**self.bits - 1 if self.bits else self._usual_white(levels, high, path)
        if not 0 <= low <= high <= white:  # NaN fails too
            step = "Save it again" if stated else "Give its --bit-depth, or save it with 8 bits"
            raise InputError(
                f"{path} holds levels from {low:g} to {high:g}, where black is 0 and white is "
                f"{white}. {step}."
            )
        return cv2.convertScaleAbs(levels, alpha=255 / white)

    def _usual_white(self, levels: np.ndarray, high: float, path: Path) -> int:
        if levels.dtype.kind == "f":
            return 1
        if 0 < high <= _MOST_IN_14_BITS and not self._uses_16_bits:
            likely = next(bits for bits in (8, 10, 12, 14) if high < 2**bits)
            raise InputError(
                f"{path} has room for 16 bits, reaches only {high}, and does not say which level "
                f"is white. Give the camera's --bit-depth: {likely} perhaps, or 16 if it is dark."
            )
        return 2**16 - 1

    @cached_property
    def _uses_16_bits(self) -> bool:
        return any(levels.max() > _MOST_IN_14_BITS for levels in self.survey())
